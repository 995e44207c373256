"""Element-by-element comparison, within bounds that follow from the dtype."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

F32 = 2.0**-24
"""The relative error of one float32 rounding."""


class Expected(NamedTuple):
    """A result in float64, and how far float32 arithmetic may stray before the final rounding.

    Without `slack`, `value` has the result's own dtype and must match bit for bit.
    """

    value: Tensor
    slack: Any = None  # A tensor or a float.
    distance: float | None = None  # A bound on the norm of all errors, where theirs are loose.
    alternatives: "Callable[[], Iterator[Expected]] | None" = None  # Any one of them will do.


Results = Sequence[Expected]


class Mismatch(AssertionError):
    """A wrong result."""


def roundoff(dtype: torch.dtype) -> float:
    return float(torch.finfo(dtype).eps / 2)


def rounding_error(value: Tensor, dtype: torch.dtype) -> Tensor:
    """The most that rounding to `dtype` moves `value`. Float32 subnormals may be flushed."""
    floor = max(torch.finfo(dtype).tiny * roundoff(dtype), 2 * torch.finfo(torch.float32).tiny)
    return value.abs() * roundoff(dtype) + floor


def sum_slack(magnitude: Tensor, terms: int) -> Tensor:
    """For terms whose absolute values add up to `magnitude`: about sqrt(terms) roundings."""
    return magnitude * (F32 * (4 + math.sqrt(terms)))


def bits(x: Tensor) -> Tensor:
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])


def compare(actual: Tensor, expected: Expected) -> float:
    """Return the worst error as a share of its bound, or raise `Mismatch`."""
    if expected.alternatives is None:
        return _compare(actual, expected)
    misses = []
    for alternative in expected.alternatives():
        try:
            return _compare(actual, alternative)
        except Mismatch as miss:
            is_alike = actual.shape == alternative.value.shape
            misses.append((_distance(actual, alternative.value) if is_alike else 0, str(miss)))
    raise Mismatch(min(misses)[1])


def _distance(actual: Tensor, value: Tensor) -> float:
    return float((actual.double() - value).nan_to_num(0, 0, 0).norm())


def _compare(actual: Tensor, expected: Expected) -> float:
    value, slack, most_distance, _ = expected
    if actual.shape != value.shape or (slack is None and actual.dtype != value.dtype):
        raise Mismatch(
            f"got {actual.dtype} {list(actual.shape)}, not {value.dtype} {list(value.shape)}"
        )
    if actual.numel() == 0:
        return 0.0
    got = actual.double()
    if slack is None:
        share = (bits(actual) != bits(value)) * 2.0
    else:
        if actual.is_floating_point():
            slack = slack + rounding_error(value.abs() + slack, actual.dtype)
        share = (got - value).abs() / slack
        share = share.nan_to_num(nan=torch.inf).masked_fill(actual == value.to(actual.dtype), 0)
    share = share.masked_fill(got.isnan() & value.double().isnan(), 0)
    worst = float(share.max())
    if worst > 1:
        index = tuple((share == worst).nonzero()[0].tolist())
        raise Mismatch(
            f"{int((share > 1).sum())} of {share.numel()} elements are wrong; at {list(index)} "
            f"got {float(got[index])}, expected {float(value[index])}"
        )
    if most_distance is None:
        return worst
    if (distance := _distance(actual, value)) > most_distance:
        raise Mismatch(f"the errors have a norm of {distance:.3g}, over {most_distance:.3g}")
    return max(worst, distance / most_distance)
