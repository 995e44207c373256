"""The float64 references of matrix products and expert layers.

Kernels multiply quantised weights in one of a few ways, whose results differ by more than a fault
may. So each way has a reference that rounds where its kernels do, and a result must match one.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from opforge._checks.compare import F32, Expected, Results, rounding_error, roundoff, sum_slack
from opforge._checks.pointwise import activate, quantize_fp8, residual_rms_norm
from opforge._ops.moe import SharedExpert
from opforge._ops.weights import Fp8Weight, Int4Weight, Weight, map_tensors

FP8_SUMS = 2.0**-13
"""The precision that Hopper's tensor cores keep while they add up a block of e4m3 products."""

FP8_TIPS = 0.0225
"""An expert's activations differ a little from the reference's before both are rounded to e4m3, so
some tip the other way. This bounds the share of the result's norm by which that moves it. Leaving
the rounding out moves it by 0.0265."""


def has_tensor_cores(x: Tensor) -> bool:
    return x.is_cuda and x.itemsize == 2


def through_fp8(x: Tensor) -> Tensor:
    """What a product that quantises its activations multiplies, in the kernels' own arithmetic."""
    scale = quantize_fp8(x)[1].value.float().repeat_interleave(128, -1)[..., : x.shape[-1]]
    return (x.float() * (1 / scale)).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale


def _in_16_bits(weight: Fp8Weight | Int4Weight, dtype: torch.dtype) -> Tensor:
    """As operands of an MMA: each scale is rounded, and then each weight."""
    if isinstance(weight, Fp8Weight):
        scale = (weight.scale.float() * 256).to(dtype).float() / 256
        return replace(weight, scale=scale).dequantize(dtype)
    words = weight._scale.view(torch.int32)
    rounded = (words & ~15).view(torch.float32).to(dtype).float().view(torch.int32)
    return replace(weight, _scale=(rounded | words & 15).view(torch.float32)).dequantize(dtype)


class Way(NamedTuple):
    """One way to multiply by a weight."""

    weights: Tensor  # In float64.
    is_fp8: bool = False  # The activations are rounded to e4m3.

    def operand(self, x: Tensor) -> Tensor:
        return through_fp8(x) if self.is_fp8 else x.double()

    def multiply(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x @ weights.mT, with its slack."""
        x = self.operand(x)
        out = x @ self.weights.mT
        slack = sum_slack(x.abs() @ self.weights.abs().mT, x.shape[-1])
        if self.is_fp8:  # Every term is cut short, at a place that the sum so far sets.
            slack += 48 * FP8_SUMS * (out.abs() + (x.square() @ self.weights.square().mT).sqrt())
        return out, slack


def _ways(x: Tensor, weight: Weight) -> list[Way]:
    if isinstance(weight, Tensor):
        return [Way(weight.double())]
    ways = [Way(weight.dequantize(torch.float64))]
    if has_tensor_cores(x):
        ways.append(Way(_in_16_bits(weight, x.dtype).double()))
        if isinstance(weight, Fp8Weight) and weight.quantize_activations:
            ways.append(Way(ways[0].weights, is_fp8=True))
    return ways


def _any_of(references: Callable[[], Iterator[Expected]]) -> Expected:
    return next(references())._replace(alternatives=references)


def _expert_of(weights: Weight, index: int) -> Weight:
    return map_tensors(weights, lambda t: t[index])


def _biased(out: Tensor, slack: Tensor, bias: Tensor | None) -> Expected:
    out = out if bias is None else out + bias.double()
    return Expected(out, slack + F32 * out.abs())


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Results:
    return [_any_of([_biased(*way.multiply(x), bias) for way in _ways(x, weight)].__iter__)]


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> Results:
    normed, total = residual_rms_norm(x, residual, norm_weight, eps, None, weight_offset)
    # What is multiplied is a rounding of the norm: one of these two, which are mostly the same.
    low, high = ((normed.value + side * normed.slack).to(x.dtype) for side in (-1, 1))
    references = []
    for way in _ways(x, weight):
        out, slack = way.multiply(low)
        doubt = (way.operand(high) - way.operand(low)).abs() @ way.weights.abs().T
        references.append(_biased(out, slack + doubt, bias))
    return [_any_of(references.__iter__), normed, total]


def batched_gemm(a: Tensor, b: Tensor) -> Results:
    return [Expected(*Way(b.mT.double()).multiply(a))]


def group_gemm(
    x: Tensor, weight: Weight, tokens_per_expert: Tensor, dst_to_src: Tensor | None = None
) -> Results:
    zeros = partial(x.new_zeros, (len(x), weight.shape[1]), dtype=torch.float64)
    references = [Expected(zeros(), zeros()) for _ in _ways(x, _expert_of(weight, 0))]
    places = torch.arange(len(x), device=x.device) if dst_to_src is None else dst_to_src.long()
    begin = 0
    for expert, count in enumerate(tokens_per_expert.clamp(min=0).tolist()):
        to, rows = places[begin : begin + count], x[begin : begin + count]
        lands = (to >= 0) & (to < len(x))
        for way, wanted in zip(_ways(x, _expert_of(weight, expert)), references, strict=True):
            wanted.value[to[lands]], wanted.slack[to[lands]] = way.multiply(rows[lands])
        begin += count
    return [_any_of(references.__iter__)]


class _Mixture:
    """A weighted sum of experts' results, under one way for each of their two products."""

    def __init__(self, x: Tensor) -> None:
        self.value = torch.zeros_like(x, dtype=torch.float64)
        self.slack = torch.zeros_like(self.value)
        self.squares = torch.zeros_like(self.value)  # Of the bounds of independent errors.
        self.tips = 0.0  # The square of a norm.

    def add(self, tokens: Tensor, weights: Tensor, inner: Expected, way: Way, x: Tensor) -> None:
        """One expert's second product. It and its activations may be rounded to `x`'s dtype."""
        out, slack = way.multiply(inner.value)
        slack += rounding_error(out, x.dtype) + 4 * F32 * out.abs()
        errors = inner.slack + rounding_error(inner.value, x.dtype)
        if way.is_fp8:
            errors = errors.hypot(inner.value / 16)
            self.tips += FP8_TIPS**2 * float((weights * out).square().nansum())
        squares = errors.square() @ way.weights.square().mT
        self.value.index_add_(0, tokens, weights * out)
        self.slack.index_add_(0, tokens, weights.abs() * slack)
        self.squares.index_add_(0, tokens, weights.square() * squares)


def _activations(x: Tensor, way: Way, activation: str) -> Expected:
    (gate, up), (gate_slack, up_slack) = (t.chunk(2, dim=-1) for t in way.multiply(x))
    value, value_slack = activate(gate, activation)
    # No activation is steeper than 1.13.
    slack = (1.13 * gate_slack + value_slack) * up.abs() + value.abs() * up_slack
    return Expected(value * up, slack)


def _mixtures(
    x: Tensor, experts: list[tuple[Tensor, Tensor, Weight, Weight]], activation: str
) -> list[_Mixture]:
    """For each expert: its tokens, their weights, and its two matrices."""
    mixtures: dict[tuple[int, int], _Mixture] = {}
    for tokens, weights, w13, w2 in experts:
        inners = [_activations(x[tokens], way, activation) for way in _ways(x, w13)]
        for (i, inner), (j, way) in product(enumerate(inners), enumerate(_ways(x, w2))):
            if (i, j) not in mixtures:
                mixtures[i, j] = _Mixture(x)
            mixtures[i, j].add(tokens, weights.double().reshape(-1, 1), inner, way, x)
    return list(mixtures.values()) or [_Mixture(x)]


def fused_moe(
    x: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str = "silu",
    expert_offset: int = 0,
    shared: SharedExpert | None = None,
    weight_slack: float = 0.0,
) -> Results:
    """`weight_slack` is the share by which the routing weights may be off."""
    local, routed = topk_ids.long() - expert_offset, []
    for expert in local[(local >= 0) & (local < w13.shape[0])].unique().tolist():
        tokens, choices = (local == expert).nonzero(as_tuple=True)
        matrices = _expert_of(w13, expert), _expert_of(w2, expert)
        routed.append((tokens, topk_weights[tokens, choices], *matrices))
    parts = [_mixtures(x, routed, activation)]
    if shared is not None:
        weights = x.new_ones(len(x)) if shared.token_weights is None else shared.token_weights
        everyone = torch.arange(len(x), device=x.device)
        parts.append(_mixtures(x, [(everyone, weights, shared.w13, shared.w2)], activation))

    def references() -> Iterator[Expected]:
        for chosen in product(*parts):
            value, slack, squares = (
                torch.stack([getattr(part, name) for part in chosen]).sum(0)
                for name in ("value", "slack", "squares")
            )
            # Each error has a deviation of under 0.58 of its bound, so this is seven deviations.
            slack = slack + 4 * squares.sqrt() + weight_slack * value.abs()
            tips = sum(part.tips for part in chosen)
            roundings = 2 * roundoff(x.dtype) * float(value.nan_to_num().norm())
            yield Expected(value, slack, (tips + roundings**2) ** 0.5 if tips else None)

    return [_any_of(references)]
