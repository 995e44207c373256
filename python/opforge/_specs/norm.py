"""RMSNorm, and its fused forms."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opforge._checks.compare import F32, Expected, Results, sum_slack
from opforge._checks.samples import Arguments, Samples
from opforge._checks.spec import ROWS, Case, Spec, eager
from opforge._specs.elementwise import activate


def _rms_norm_inputs(
    s: Samples, *shape: int, fp32_weight: bool = False, **options: Any
) -> Arguments:
    weight = s.normal(shape[-1], dtype=torch.float32 if fp32_weight else None)
    return s.rows(*shape, weight=weight, **options)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, weight_offset: float = 0.0) -> Results:
    x = x.double()
    out = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight.double() + weight_offset)
    return [Expected(out, 16 * F32 * out.abs())]


def eager_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def _fused_add_rms_norm_inputs(s: Samples, *shape: int, **options: Any) -> Arguments:
    return {**_rms_norm_inputs(s, *shape), "residual": s.normal(*shape), **options}


def _eager_fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return eager_rms_norm(residual.add_(x), weight), residual


def _residual_rms_norm_inputs(
    s: Samples, *shape: int, with_bias: bool = False, **options: Any
) -> Arguments:
    bias = s.normal(shape[-1]) if with_bias else None
    return _fused_add_rms_norm_inputs(s, *shape, bias=bias, **options)


def residual_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float = 1e-6,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
) -> Results:
    stored = x.float()
    for term in (bias, residual):
        stored = stored if term is None else stored + term.float()
    stored = stored.to(x.dtype)
    return [*rms_norm(stored, weight, eps, weight_offset), Expected(stored.double(), 0.0)]


def eager_residual_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: None
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return eager_rms_norm(total, weight), total


def _rms_norm_add_inputs(
    s: Samples, *shape: int, scaled: bool = False, **options: Any
) -> Arguments:
    factor = s.normal(1) if scaled else None
    return _fused_add_rms_norm_inputs(s, *shape, factor=factor, **options)


def rms_norm_add(x: Tensor, residual: Tensor, factor: Tensor | None = None, **norm: Any) -> Results:
    [(normed, slack, *_)] = rms_norm(x, **norm)
    # The residual may cancel the norm, which bares the error of its sum of squares.
    slack = slack + sum_slack(normed.abs(), x.shape[-1]) / 2
    total, scale = normed + residual.double(), 1.0 if factor is None else factor.double()
    return [Expected(total * scale, (slack + 2 * F32 * total.abs()) * abs(scale))]


def _gated_rms_norm_inputs(s: Samples, *shape: int, **options: Any) -> Arguments:
    return _rms_norm_inputs(s, *shape, gate=s.normal(*shape), **options)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6) -> Results:
    normed = rms_norm(x, weight, eps)[0].value
    value, slack = activate(gate.double(), "silu")
    return [Expected(normed * value, normed.abs() * (slack + 16 * F32 * value.abs()))]


SPECS = [
    Spec(
        "rms_norm",
        inputs=_rms_norm_inputs,
        reference=rms_norm,
        cases=[*ROWS, Case(5, 8192, fp32_weight=True, weight_offset=1.0, eps=0.1)],
        peers=eager(eager_rms_norm),
        cpu_rows=[Case(200, 3584), Case(16384, 128)],
        gpu_rows=[Case(200, 3584), Case(16384, 4096), Case(262144, 128)],
    ),
    Spec(
        "fused_add_rms_norm",
        inputs=_fused_add_rms_norm_inputs,
        reference=residual_rms_norm,
        cases=[*ROWS, Case(5, 576, weight_offset=1.0)],
        peers=eager(_eager_fused_add_rms_norm),
        cpu_rows=[Case(512, 4096)],
        gpu_rows=[Case(16384, 4096)],
        changes=("x", "residual"),
        returns=False,
    ),
    Spec(
        "residual_rms_norm",
        inputs=_residual_rms_norm_inputs,
        reference=residual_rms_norm,
        cases=[Case(6, 256, with_bias=True), *ROWS[1:], Case(5, 576, residual=None)],
        peers=eager(eager_residual_rms_norm),
        cpu_rows=[Case(512, 4096)],
        gpu_rows=[Case(16384, 4096)],
    ),
    Spec(
        "rms_norm_add",
        inputs=_rms_norm_add_inputs,
        reference=rms_norm_add,
        cases=[Case(6, 256, scaled=True), *ROWS[1:], Case(5, 576, weight_offset=1.0, eps=0.1)],
        peers=eager(lambda x, residual, weight, factor: eager_rms_norm(x, weight) + residual),
        cpu_rows=[Case(512, 4096)],
        gpu_rows=[Case(16384, 4096)],
    ),
    Spec(
        "gated_rms_norm",
        inputs=_gated_rms_norm_inputs,
        reference=gated_rms_norm,
        cases=[*ROWS, Case(4, 32, 128, fp32_weight=True)],
        peers=eager(lambda x, gate, weight: eager_rms_norm(x, weight) * F.silu(gate)),
        cpu_rows=[Case(16384, 128)],
        gpu_rows=[Case(524288, 128)],
    ),
]
