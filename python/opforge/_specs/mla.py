"""Multi-head latent attention, which is attention on one head of keys that are values too."""

from typing import Any

import torch
from torch import Tensor

from opforge._checks.compare import Results
from opforge._checks.samples import Arguments, Samples
from opforge._checks.spec import Call, Case, Row, Spec, size_of
from opforge._specs.attention import count_operations, paged_attention, paged_attention_inputs


def _inputs(
    s: Samples, num_seqs: int, num_heads: int, kv_len: int, width: int = 576, **options: Any
) -> Arguments:
    arguments = paged_attention_inputs(s, num_seqs, num_heads, 1, width, kv_len, **options)
    cache, is_scaled = arguments.pop("key_cache")[:, :, 0], "k_scale" in arguments
    for name in ("value_cache", "k_scale", "v_scale"):
        arguments.pop(name, None)
    return {**arguments, "cache": cache, "scale": width**-0.5 / (20 if is_scaled else 1)}


def mla_attention(q: Tensor, cache: Tensor, value_dim: int = 512, **options: Any) -> Results:
    keys = cache[:, :, None]
    if cache.stride(0) == 0:  # Every block is the same one.
        options["copies"] = options["block_table"].shape[1]
    return paged_attention(q, keys, keys[..., :value_dim], value_dim=value_dim, **options)


def _matmuls(
    q: Tensor, cache: Tensor, block_table: Tensor, scale: float, value_dim: int = 512, **_: Any
) -> Call:
    """On unpaged sequences of one length that fills its blocks, with no mask."""
    keys = cache[block_table.long()].flatten(1, 2)
    rows = q.reshape(len(keys), -1, q.shape[2])

    def call() -> Tensor:
        weights = torch.softmax(rows @ keys.mT * scale, -1)
        return (weights @ keys[..., :value_dim]).view(len(q), -1, value_dim)

    return call


def _row(num_heads: int, num_seqs: int, length: int, queries: int = 1) -> Row:
    case = Case(num_seqs, num_heads, length, q_len=queries, block_size=64)
    return Row(f"mla/{num_heads}/{num_seqs}/{length}/{queries}", "mla_attention", case)


SPECS = [
    Spec(
        "mla_attention",
        inputs=_inputs,
        reference=mla_attention,
        cases=[
            Case(6, 4, 40, 72, value_dim=64, q_len=12, ragged=True, return_lse=True),
            Case(3, 16, 700, block_size=64),
            Case(5, 5, 300, ragged=True, block_size=5, return_lse=True),
            Case(2, 40, 600, q_len=2, e4m3=True),
            Case(3, 3, 200, q_len=50, ragged=True, causal=False),
            Case(70, 16, 90, ragged=True),
            Case(1, 2, 150, 328, value_dim=200, q_len=150),
            Case(2, 3, 70, 21, value_dim=13, q_len=9),
            Case(2, 4, 300, 64, value_dim=64),
            Case(1, 4, 300, 128, value_dim=128, q_len=150),
        ],
        peers=lambda *_: {"eager": _matmuls},
        cpu_rows=[_row(16, 1, 1024)],
        gpu_rows=[_row(16, 1, 4096), _row(16, 64, 4096), _row(128, 64, 4096, 2)],
        bytes_moved=lambda a, outputs: (
            int(a["seq_lens"].sum()) * size_of(a["cache"][0, 0]) + size_of([a["q"], outputs])
        ),
        operations=count_operations,
    )
]
