"""How the memory that a model leaves is shared out among its caches."""

from collections import abc
from itertools import accumulate
from typing import NamedTuple

from opforge._models.layers import BLOCK_SIZE, Pool
from opforge._models.model import Model
from opforge._runner.memory import size_text
from opforge._runner.pools import most_held
from opforge._runner.sequence import Sequence, blocks_for

KEPT_TOKENS, KEPT_STATES = 2**18, 32
"""The room for prefixes that stay between calls, where there is the memory."""
_LEAST_FASTER_SLOTS = 2  # A lone sequence's state moves faster through the plain kernel.


class Capacity(NamedTuple):
    sequences: int  # At once.
    slots: int  # For their states, and for those of prefixes.
    blocks: tuple[int, ...]  # For each of the model's windows.
    longest: int  # The blocks of one sequence.
    top: int = 0  # The likeliest tokens to report of a draw.
    penalizes: bool = False

    def holds(self, other: "Capacity") -> bool:
        return all(a >= b for a, b in zip(self.numbers(), other.numbers(), strict=True))

    def numbers(self) -> list[int]:
        return [self.sequences, self.slots, self.longest, self.top, self.penalizes, *self.blocks]


def least_capacity(model: Model, longest: int) -> Capacity:
    return Capacity(1, 1, tuple(most_held(longest, window) for window in model.windows), longest)


def pools_of(model: Model, slots: int) -> list[abc.Sequence[Pool]]:
    """For each block: its faster ones for several sequences, but their kernel is not
    batch-invariant."""
    is_faster = slots >= _LEAST_FASTER_SLOTS and not model.is_batch_invariant
    return [(is_faster and block.faster_pools) or block.pools for block in model.blocks]


def cache_bytes(model: Model, capacity: Capacity) -> int:
    blocks = dict(zip(model.windows, capacity.blocks, strict=True))
    pools = sum(
        pool.bytes * (blocks[block.window] if pool.is_paged else capacity.slots)
        for block, own in zip(model.blocks, pools_of(model, capacity.slots), strict=True)
        for pool in own
    )
    rotary_table = model.arch.rope.table_size(capacity.longest * BLOCK_SIZE)
    # A slot's block tables, and its counts, its bias and the logits after them.
    per_slot = len(blocks) * capacity.longest + 3 * model.vocab_size * capacity.penalizes
    # What it drafts from.
    per_slot += {None: 0, "mtp": model.hidden_size, "ngram": 2 * capacity.longest * BLOCK_SIZE}[
        model.caching.drafter
    ]
    return int(pools + 4 * (rotary_table + capacity.slots * per_slot))


def _branches(sequences: list[Sequence]) -> int:
    """About the number of prefixes after which prompts part."""
    if len(sequences) < 2:
        return 0
    followers: dict[object, set[object]] = {}
    for s in (s for s in sequences if s.sample_index == 0):
        for prefix in s.prefixes[1:]:
            followers.setdefault(prefix.parent, set()).add(prefix)
    return sum(len(others) > 1 for others in followers.values())


def plan_capacity(
    model: Model,
    sequences: list[Sequence],
    max_sequences: int,
    chunk_tokens: int,
    budget: int,
    keeps_prefixes: bool,
) -> Capacity:
    """All that the sequences can come to need, or else as much of it as the budget allows."""
    needs = sorted((s.most_blocks for s in sequences), reverse=True)[:max_sequences]
    least = least_capacity(model, needs[0])._replace(
        top=max(s.logprobs or 0 for s in sequences), penalizes=any(s.penalties for s in sequences)
    )
    if (size := cache_bytes(model, least)) > budget:
        raise ValueError(
            f"too little memory: a sequence of up to {needs[0] * BLOCK_SIZE:,} tokens needs "
            f"{size_text(size)} of cache, and there is room for {size_text(max(budget, 0))}"
        )
    whole = list(accumulate(needs))
    held = [list(accumulate(most_held(n, window) for n in needs)) for window in model.windows]
    saved = _branches(sequences) + (
        len(sequences) > max_sequences and sequences[-1].sample_index > 0
    )
    saved = (
        KEPT_STATES if keeps_prefixes else min(saved, max_sequences // 4 + 1)
    ) * model.has_states
    if keeps_prefixes:  # Longer tables must not cost the prefixes their room.
        budget = max(budget - budget // 8, size)

    def wanted(count: int) -> Capacity:
        last, kept = min(count, len(needs)) - 1, KEPT_TOKENS // BLOCK_SIZE * keeps_prefixes
        blocks = (max(min(h[last] + blocks_for(chunk_tokens), whole[last]), kept) for h in held)
        return least._replace(
            sequences=count, slots=count + min(saved, count), blocks=tuple(blocks)
        )

    def without_blocks(capacity: Capacity) -> int:
        return cache_bytes(model, capacity._replace(blocks=least.blocks))

    # Where not all fits, states take at most half of what there is to share out.
    options = map(wanted, range(max_sequences if keeps_prefixes else len(needs), 0, -1))
    fitting = (
        c
        for c in options
        if cache_bytes(model, c) <= budget or without_blocks(c) <= (budget + size) // 2
    )
    capacity = next(fitting, wanted(1)._replace(slots=1))
    fixed = without_blocks(capacity)
    room, asked = budget - fixed, max(cache_bytes(model, capacity) - fixed, 1)
    pairs = zip(least.blocks, capacity.blocks, strict=True)
    return capacity._replace(
        blocks=tuple(low + (high - low) * min(room, asked) // asked for low, high in pairs)
    )
