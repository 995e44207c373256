"""Which of a step's latents are expanded into keys and values, as the host plans it.

For each query and key, absorbed attention takes 3.4 times the operations of the expanded form,
which instead multiplies every latent by `kv_b_proj`. That pays for a sequence with many queries.
Its latents are expanded in rounds, so that memory does not grow with its length.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

LEAST_QUERIES = 256

_Piece = dict[int, range]
"""Some keys of some sequences, each from the start of a block."""


class Round(NamedTuple):
    """Whole blocks, end to end. After each sequence comes one without queries, whose keys are the
    rest of its last block."""

    blocks: Tensor
    cu_seqlens_k: Tensor


class Others(NamedTuple):
    """The sequences of few queries, as a batch of their own."""

    tokens: Tensor
    sequences: Tensor
    cu_seqlens: Tensor


class Prompts(NamedTuple):
    cu_seqlens_q: Tensor
    rounds: list[Round]  # The first has the queries' own keys, and is causal.
    others: Others | None


def _earlier_pieces(own: _Piece, most_keys: int) -> Iterator[_Piece]:
    piece: _Piece = {}
    room = most_keys
    for sequence, keys in own.items():
        left = range(keys.start)
        while left:
            piece[sequence], left = left[:room], left[room:]
            room -= len(piece[sequence])
            if room == 0:
                yield piece
                piece, room = {}, most_keys
    if piece:
        yield piece


def plan_prompts(
    counts: Sequence[int], lengths: Sequence[int], table: Tensor, block_size: int, most_keys: int
) -> Prompts | None:
    """From each sequence's queries and its length with them, which must be exact where they are
    many. A round has up to `most_keys` from before the queries. None where nothing is expanded."""
    own = {
        sequence: range((length - count) // block_size * block_size, length)
        for sequence, (count, length) in enumerate(zip(counts, lengths, strict=True))
        if count >= LEAST_QUERIES
    }
    if not own:
        return None

    def upload(numbers: Sequence[int]) -> Tensor:
        staged = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        return staged.to(table.device, non_blocking=True)

    def round_of(piece: _Piece) -> Round:
        starts = [(sequence, key) for sequence in piece for key in piece[sequence][::block_size]]
        rows, columns = upload([s for s, _ in starts]), upload([k // block_size for _, k in starts])
        sizes = [len(piece.get(sequence, ())) for sequence in range(len(counts))]
        padded = (n for size in sizes for n in (size, -size % block_size))
        return Round(table[rows, columns], upload([0, *accumulate(padded)]))

    firsts = [0, *accumulate(counts)]
    others = None
    if few := [s for s, count in enumerate(counts) if count and s not in own]:
        tokens = [token for s in few for token in range(firsts[s], firsts[s + 1])]
        others = Others(*map(upload, (tokens, few, [0, *accumulate(counts[s] for s in few)])))
    pieces = [own, *_earlier_pieces(own, max(most_keys // block_size, 1) * block_size)]
    cu_seqlens_q = upload([0, *(end for end in firsts[1:] for _ in range(2))])
    return Prompts(cu_seqlens_q, [round_of(piece) for piece in pieces], others)
