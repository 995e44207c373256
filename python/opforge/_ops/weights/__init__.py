"""Quantised weights, which the products take in place of a tensor [..., N, K]."""

from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor

from opforge._ops.tensors import rows
from opforge._ops.weights.fp4 import Fp4Weight
from opforge._ops.weights.fp8 import Fp8Weight, quantize_fp8
from opforge._ops.weights.int4 import Int4Weight

__all__ = ["Fp4Weight", "Fp8Weight", "Int4Weight", "quantize_fp8"]

Quantised = Fp8Weight | Int4Weight | Fp4Weight
Weight = Tensor | Quantised
W = TypeVar("W", bound=Weight)


def parts_of(weight: Weight | None) -> tuple[Any, Tensor | None, bool]:
    """What an operator takes: the data, the scale, and whether activations may be quantised."""
    if isinstance(weight, Fp8Weight):
        return rows(weight.data), rows(weight.scale), weight.quantize_activations
    if isinstance(weight, Int4Weight) and weight._order is not None:
        raise ValueError("weights in act-order must go to linear or norm_linear")
    if isinstance(weight, Int4Weight | Fp4Weight):
        return rows(weight._data), rows(weight._scale), False
    return rows(weight), None, False


def bytes_of(weight: Weight) -> int:
    parts = vars(weight).values() if isinstance(weight, Quantised) else [weight]
    return sum(part.nbytes for part in parts if isinstance(part, Tensor))


def map_tensors(weight: W, f: Any) -> W:
    """The same kind of weight, with `f` applied to its data and its scale."""
    if isinstance(weight, Tensor):
        changed: W = f(weight)
        return changed
    tensors = {name: f(t) for name, t in vars(weight).items() if isinstance(t, Tensor)}
    return replace(weight, **tensors)
