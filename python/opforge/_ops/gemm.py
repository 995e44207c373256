from dataclasses import replace

import torch
from torch import Tensor

from opforge._native import ops
from opforge._ops.elementwise import Activation, gather_columns
from opforge._ops.norm import residual_rms_norm
from opforge._ops.tensors import contiguous, result, results, rows
from opforge._ops.weights import Int4Weight, Weight, parts_of

__all__ = ["batched_gemm", "group_gemm", "linear", "norm_gated_linear", "norm_linear"]


def _in_act_order(x: Tensor, order: Tensor) -> Tensor:
    if x.shape[-1:] != order.shape:
        raise ValueError(f"linear: x must have {len(order)} columns, got shape {list(x.shape)}")
    matrix = x if x.ndim == 2 else contiguous(x).view(-1, len(order))
    return gather_columns(matrix, order).view(x.shape)


def _product(
    op: str, x: Tensor, weight: Weight, out: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    out = result(out, x, (*x.shape[:-1], *weight.shape[:1]), dtype)
    if dtype not in (None, out.dtype):
        raise ValueError(f"{op}: out must have dtype {dtype}, as out_dtype, got {out.dtype}")
    return out


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return `x @ weight.T + bias` for `x` [..., K] and `weight` [N, K], which may be quantised.

    The result has the dtype of `x`, or with `out_dtype` or `out`, may be float32.
    """
    out = _product("linear", x, weight, out, out_dtype)
    if isinstance(weight, Int4Weight) and weight._order is not None:
        x, weight = _in_act_order(x, weight._order), replace(weight, _order=None)
    data, *quantization = parts_of(weight)
    ops.linear(out, rows(x), data, rows(bias), *quantization)
    return out


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out: tuple[Tensor, Tensor, Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(linear(n), n, s)`, where `n, s` is `residual_rms_norm` of `x` [num_tokens, K].

    For one token on a GPU this is one launch. `out_dtype` is that of the first, as in `linear`.
    """
    product, normed, total = results("norm_linear", out, 3)
    outputs = (
        _product("norm_linear", x, weight, product, out_dtype),
        result(normed, x),
        result(total, x),
    )
    if isinstance(weight, Int4Weight) and weight._order is not None:
        residual_rms_norm(
            x, residual, norm_weight, eps=eps, weight_offset=weight_offset, out=outputs[1:]
        )
        linear(outputs[1], weight, bias, out=outputs[0])
        return outputs
    data, *quantization = parts_of(weight)
    inputs = (rows(x), rows(residual), rows(norm_weight), data, rows(bias))
    ops.norm_linear(*outputs, *inputs, eps, weight_offset, *quantization)
    return outputs


def norm_gated_linear(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    weight: Weight,
    activation: Activation = "silu",
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out: tuple[Tensor, Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `norm_linear`, with `act_and_mul` of the product: the first half of a gated MLP.

    `weight` [2N, K] has the gate's rows and then the up projection's.
    """
    gated, normed, total = results("norm_gated_linear", out, 3)
    outputs = (
        result(gated, x, (*x.shape[:-1], *(n // 2 for n in weight.shape[:1]))),
        result(normed, x),
        result(total, x),
    )
    data, *quantization = parts_of(weight)
    inputs = (rows(x), rows(residual), rows(norm_weight), data, activation)
    ops.norm_gated_linear(*outputs, *inputs, eps, weight_offset, *quantization)
    return outputs


def batched_gemm(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return `a @ b` for [B, M, K] and [B, K, N]. A transposed view `b` is the faster layout."""
    out = result(out, a, (*a.shape[:-1], *b.shape[-1:]))
    ops.batched_gemm(out, rows(a), b)
    return out


def group_gemm(
    x: Tensor,
    weight: Weight,
    tokens_per_expert: Tensor,
    *,
    dst_to_src: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply consecutive runs of the rows of `x` [M, K] by their experts' `weight` [E, N, K].

    `tokens_per_expert` [E] gives the runs' lengths and stays on the device. With `dst_to_src` [M],
    result row p lands at `dst_to_src[p]`. Rows that nothing lands in are zero.
    """
    out = result(out, x, (*x.shape[:1], *weight.shape[1:2]))
    data, *quantization = parts_of(weight)
    ops.group_gemm(out, rows(x), data, tokens_per_expert, dst_to_src, *quantization)
    return out
