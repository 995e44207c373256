"""A stored matrix [N, K], which reads any part of itself into the operators' format."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from opforge._models.weights import Stored, Tensors
from opforge._ops.weights import Weight

RUN = 32  # The fewest columns of packed weights that a kernel takes.


def require_whole_runs(tensors: Tensors, name: str, depth: int) -> None:
    if depth % RUN:
        stored = tensors.full_name(name)
        raise ValueError(f"{stored} must have a number of inputs that {RUN} divides, got {depth}")


class Format(NamedTuple):
    """How the operators hold a matrix."""

    kind: Literal["plain", "fp8", "int4", "mxfp4", "nvfp4"]
    block_rows: int = 1  # Of one scale.
    block_columns: int = 1
    quantizes_activations: bool = False


PLAIN = Format("plain")


def common_format(formats: Sequence[Format]) -> Format:
    """One that holds all of them exactly, if need be by repeating scales or by dequantising."""
    kinds, heights, widths, permissions = zip(*formats, strict=True)
    if len(set(kinds)) > 1:
        return PLAIN
    return Format(kinds[0], min(heights), min(widths), all(permissions))


class Matrix:
    format = PLAIN
    parts: tuple[Stored, ...]  # All that `read` reads.
    order: Tensor | None = None  # In act-order, the columns group by group.

    def read(self, rows: range, columns: range, out: Weight) -> None:
        """`out` has the kind of `format`, with scales that are as fine or finer, or is plain."""
        raise NotImplementedError

    def goes_with(self, other: "Matrix") -> bool:
        """Whether one product can take both without dequantising either."""
        if self.order is None or other.order is None:
            return self.format.kind == other.format.kind and self.order is other.order
        return torch.equal(self.order, other.order)


class PlainMatrix(Matrix):
    def __init__(self, stored: Stored) -> None:
        self.stored, self.parts = stored, (stored,)

    def read(self, rows: range, columns: range, out: Weight) -> None:
        assert isinstance(out, Tensor)
        self.stored.read(out, rows, columns)


class Scheme(Protocol):
    def matrix(self, tensors: Tensors, name: str, shape: tuple[int, int]) -> Matrix | None:
        """For `name`, such as "lm_head.weight", unless it is stored unquantised."""
