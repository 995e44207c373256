"""Allocation for the operators. Arguments are checked in C++, so these accept bad ones too."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from opforge._native import ops


def result(
    out: Tensor | None,
    like: Tensor,
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`out`, or a new contiguous tensor."""
    if out is not None:
        return out
    return like.new_empty(like.shape if shape is None else shape, dtype=dtype)


def results(op: str, out: Tensor | Sequence[Tensor] | None, count: int) -> Sequence[Tensor | None]:
    """The `out` of an operator that returns several tensors."""
    if out is None:
        return (None,) * count
    if isinstance(out, Tensor) or len(out) != count:
        got = "one tensor" if isinstance(out, Tensor) else len(out)
        raise ValueError(f"{op}: out must be a tuple of {count} tensors, got {got}")
    return out


def contiguous(x: Tensor) -> Tensor:
    if x.is_contiguous():
        return x
    out = result(None, x)
    ops.copy(out, x)
    return out


@overload
def rows(x: Tensor) -> Tensor: ...
@overload
def rows(x: None) -> None: ...
def rows(x: Tensor | None) -> Tensor | None:
    """An input with unit stride in its last dimension, copied if need be."""
    return x if x is None or x.ndim == 0 or x.stride(-1) == 1 else contiguous(x)
