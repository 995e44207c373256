"""Work beside the main stream, so that each fills the gaps between the other's small launches."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch


@cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _side(device: torch.device) -> torch.cuda.Stream | None:
    """Only inside a CUDA graph: elsewhere the host would be too slow, or the GPU is full anyway."""
    is_graphed = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return _stream_of(device) if is_graphed else None


def fork(device: torch.device) -> AbstractContextManager[object]:
    """Work within it follows all work so far. What it reads must live until `join`."""
    if (side := _side(device)) is None:
        return nullcontext()
    side.wait_stream(torch.cuda.current_stream(device))
    return torch.cuda.stream(side)


def join(device: torch.device) -> None:
    if (side := _side(device)) is not None:
        torch.cuda.current_stream(device).wait_stream(side)
