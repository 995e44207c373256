"""How much memory a model takes, and how the rest is shared out among its caches."""

import math
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch

from opforge._models.layers import BLOCK_SIZE
from opforge._models.model import Model

CAPTURE_LOCK = threading.RLock()
"""Held while a CUDA graph is captured. From any thread, another capture, a wait for the whole
device or a release of memory to the driver would break it."""


class Memory(NamedTuple):
    """Bytes on one rank's device. `workspace` bounds all that a step holds beside the others."""

    weights: int
    caches: int
    workspace: int


class Capacity(NamedTuple):
    slots: int  # Sequences at once.
    blocks: int
    longest: int  # The blocks of one sequence.


def size_text(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if abs(count) >= 1e9 else f"{count / 1e6:.1f} MB"


def _numbers(path: str) -> dict[str, int]:
    rows = (line.split() for line in Path(path).read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


def release(device: torch.device) -> None:
    """Gives the memory that PyTorch has cached back to the driver."""
    if device.type == "cuda":
        with CAPTURE_LOCK:
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()


def available_bytes(device: torch.device) -> int:
    """What this process can take, less a margin for the driver and the allocator."""
    release(device)
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0]) - (512 << 20)
    free = _numbers("/proc/meminfo")["MemAvailable"] << 10
    with suppress(OSError, ValueError, KeyError):  # Only a container with a limit has these.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - _numbers("/sys/fs/cgroup/memory.stat")["anon"])
    return int(0.95 * free) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def workspace_bytes(model: Model, chunk_tokens: int, max_sequences: int) -> int:
    per_token = max(block.scratch for block in model.blocks) + 5 * model.hidden_size
    per_token += per_token // 4  # For quantised or reordered activations.
    per_sequence = model.vocab_size * (1 if model.ranks.size == 1 else 4)
    values = (chunk_tokens + max_sequences) * per_token + max_sequences * per_sequence
    return int(values * model.dtype.itemsize) + (64 << 20)


def cache_bytes(model: Model, capacity: Capacity) -> int:
    pools = (
        math.prod(pool.shape)
        * pool.dtype.itemsize
        * (capacity.blocks if pool.is_paged else capacity.slots)
        for block in model.blocks
        for pool in block.pools
    )
    rope = model.arch.rope
    rotary_table = rope.table_rows(capacity.longest * BLOCK_SIZE) * rope.dim
    return sum(pools) + 4 * (rotary_table + capacity.slots * capacity.longest)


def plan_capacity(model: Model, needs: Sequence[int], max_sequences: int, budget: int) -> Capacity:
    """For sequences that need so many blocks each: room for as many as the budget allows."""
    longest = max(needs)
    least = cache_bytes(model, Capacity(1, longest, longest))
    if least > budget:
        raise ValueError(
            f"too little memory: a sequence of up to {longest * BLOCK_SIZE:,} tokens needs "
            f"{size_text(least)} of cache, and there is room for {size_text(max(budget, 0))}"
        )
    worst = list(accumulate(sorted(needs, reverse=True)[:max_sequences]))
    mean = sum(needs) / len(needs)
    slots = next(
        slots
        for slots in range(len(worst), 0, -1)
        if cache_bytes(model, Capacity(slots, max(int(slots * mean), longest), longest)) <= budget
    )
    fixed = cache_bytes(model, Capacity(slots, 0, longest))
    per_block = max(cache_bytes(model, Capacity(0, 1, 0)), 1)
    return Capacity(slots, min(worst[slots - 1], (budget - fixed) // per_block), longest)
