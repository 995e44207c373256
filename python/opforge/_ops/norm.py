from torch import Tensor

from opforge._native import ops
from opforge._ops.tensors import result, results, rows

__all__ = ["fused_add_rms_norm", "gated_rms_norm", "residual_rms_norm", "rms_norm", "rms_norm_add"]


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """Return `x * rsqrt(mean(x²) + eps) * (weight + weight_offset)` over the last dimension.

    `weight` has the dtype of `x`, or float32. Qwen3.5 and Gemma use an offset of 1.
    """
    out = result(out, x)
    ops.rms_norm(out, rows(x), rows(weight), eps, weight_offset)
    return out


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> None:
    """In place: `residual` becomes `x + residual`, and `x` becomes the `rms_norm` of that."""
    ops.fused_add_rms_norm(x, residual, rows(weight), eps, weight_offset)


def residual_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(rms_norm(s), s)` for `s = x + bias + residual`, normalising `s` as it is stored."""
    normed, total = (result(given, x) for given in results("residual_rms_norm", out, 2))
    ops.residual_rms_norm(
        normed, total, rows(x), rows(residual), rows(weight), eps, rows(bias), weight_offset
    )
    return normed, total


def rms_norm_add(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    factor: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return `(rms_norm(x) + residual) * factor`: the end of a block whose output is normed.

    `factor` has one element, in the dtype of `x` or float32.
    """
    out = result(out, x)
    ops.rms_norm_add(out, rows(x), rows(residual), rows(weight), eps, weight_offset, factor)
    return out


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6, *, out: Tensor | None = None
) -> Tensor:
    """Return `rms_norm(x, weight) * silu(gate)`."""
    out = result(out, x)
    ops.gated_rms_norm(out, rows(x), rows(gate), rows(weight), eps)
    return out
