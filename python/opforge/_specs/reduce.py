"""Sums, maxima and softmax."""

import torch
from torch import Tensor

from opforge._checks.compare import F32, Expected, Results
from opforge._checks.samples import Samples
from opforge._checks.spec import ROWS, Case, Spec, eager

_REDUCTIONS = [*ROWS, Case(3, 70001), Case(5, 70, 9, dim=1)]


def reduce_sum(x: Tensor, dim: int | None = -1) -> Results:
    # Sums are trees over short chains, so the error does not grow with the length.
    return [Expected(x.double().sum(dim), 8 * F32 * x.double().abs().sum(dim))]


def reduce_max(x: Tensor, dim: int | None = -1) -> Results:
    return [Expected(x.double().amax(() if dim is None else dim), 0.0)]


def softmax(x: Tensor, dim: int = -1) -> Results:
    out = x.double().softmax(dim).masked_fill(x.isneginf().all(dim, keepdim=True), 0)
    # Rounding the exponent moves a probability by that share of the exponent.
    return [Expected(out, F32 * (32 * out - 3 * torch.xlogy(out, out)))]


SPECS = [
    Spec(
        "reduce_sum",
        inputs=Samples.rows,
        reference=reduce_sum,
        cases=[*_REDUCTIONS, Case(300, 301, dim=None)],
        peers=eager(lambda x: x.sum(-1)),
        cpu_rows=[Case(1, 2**24)],
        gpu_rows=[Case(1, 2**27)],
    ),
    Spec(
        "reduce_max",
        inputs=Samples.rows,
        reference=reduce_max,
        cases=[*_REDUCTIONS, Case(300, 301, dim=None)],
        peers=eager(lambda x: x.amax(-1)),
        cpu_rows=[Case(512, 4096)],
        gpu_rows=[Case(16384, 4096)],
    ),
    Spec(
        "softmax",
        inputs=Samples.rows,
        reference=softmax,
        cases=_REDUCTIONS,
        peers=eager(lambda x: x.softmax(-1)),
        cpu_rows=[Case(1, 248320), Case(512, 4096)],
        gpu_rows=[Case(1, 248320), Case(16384, 4096)],
    ),
]
