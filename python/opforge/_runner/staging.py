"""Numbers to and from the device, without waiting for it."""

from array import array
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from opforge._ops.tensors import contiguous

_TYPECODES = {torch.int32: "i", torch.int64: "q", torch.float32: "f"}
_LEAST_LONG_RANGE = 32


def joined(runs: Iterable[list[int] | range]) -> "array[int]":
    """End to end, in int64. A long range costs no Python object for each of its numbers."""
    numbers = array("q")
    for run in runs:
        if isinstance(run, list):
            numbers.fromlist(run)
        elif len(run) < _LEAST_LONG_RANGE:
            numbers.extend(run)
        else:
            numbers.frombytes(np.arange(run.start, run.stop, run.step, dtype=np.int64).tobytes())
    return numbers


def _staged(values: Iterable[float], device: torch.device, dtype: torch.dtype) -> Tensor:
    """An array converts a long list several times as fast as PyTorch does."""
    tensor = torch.from_numpy(np.asarray(array(_TYPECODES[dtype], values)))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(out: Tensor, values: Iterable[float]) -> None:
    """Into the start of `out`."""
    staged = _staged(values, out.device, out.dtype)
    out[: len(staged)].copy_(staged, non_blocking=True)


def uploaded(
    values: Iterable[float], device: torch.device, dtype: torch.dtype = torch.int64
) -> Tensor:
    return _staged(values, device, dtype).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """It may be read once the stream has come this far."""
    return contiguous(tensor).to("cpu", non_blocking=True, copy=True)
