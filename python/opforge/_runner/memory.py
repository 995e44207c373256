"""How much memory there is, and how much a step takes."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from opforge._models.model import Model

CAPTURE_LOCK = threading.RLock()
"""Held while a CUDA graph is captured. From any thread, another capture, a wait for the whole
device or a release of memory to the driver would break it."""


class Memory(NamedTuple):
    """Bytes on one rank's device. `workspace` bounds all that a step holds beside the others."""

    weights: int
    caches: int
    workspace: int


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


def logits_bytes(model: Model) -> int:
    """Of one row, with the copies that gathering it takes."""
    return int(4 * model.vocab_size * (1 if model.ranks.size == 1 else 4))


def workspace_bytes(model: Model, chunk_tokens: int, max_sequences: int) -> int:
    per_token = (
        max(block.scratch for block in model.blocks) + (8 if model.mtp else 5) * model.hidden_size
    )
    per_token += model.layer_inputs.scratch if model.layer_inputs else 0
    per_token += per_token // 4  # For quantised or reordered activations.
    rows = max_sequences * (1 + (model.caching.drafts or 0) + (model.mtp is not None))
    activations = (chunk_tokens + rows) * per_token * model.dtype.itemsize
    return int(activations) + rows * logits_bytes(model) + (64 << 20)
