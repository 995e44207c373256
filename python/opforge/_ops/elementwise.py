from typing import Literal

from torch import Tensor

from opforge._native import ops
from opforge._ops.tensors import result, rows

__all__ = [
    "act_and_mul",
    "copy",
    "gather_columns",
    "gather_rows",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "relu",
    "scale",
    "sigmoid_gate",
    "silu_and_mul",
    "vector_add",
]

Activation = Literal["silu", "gelu", "gelu_tanh", "clamped_swiglu"]


def copy(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Copy `x`, with any strides on both sides, casting to the float dtype of `out`."""
    out = result(out, x)
    ops.copy(out, x)
    return out


def gather_rows(x: Tensor, indices: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return `x[indices]` for `x` [num_rows, width]. A negative index gives a row of zeros."""
    out = result(out, x, (*indices.shape, *x.shape[-1:]))
    ops.gather_rows(out, rows(x), indices)
    return out


def gather_columns(x: Tensor, indices: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return `x[:, indices]` for `x` [num_tokens, width]. A negative index gives zero.

    `indices` is [count], or [num_tokens, count] to give each token its own.
    """
    out = result(out, x, (*x.shape[:1], *indices.shape[-1:]))
    ops.gather_columns(out, rows(x), indices)
    return out


def vector_add(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return `a + b`, for tensors of one shape and dtype."""
    out = result(out, a)
    ops.vector_add(out, rows(a), rows(b))
    return out


def relu(x: Tensor, negative_slope: float = 0.0, *, out: Tensor | None = None) -> Tensor:
    """Return `x` where it is not negative, else `x * negative_slope`."""
    out = result(out, x)
    ops.relu(out, rows(x), negative_slope)
    return out


def scale(
    x: Tensor, factor: float = 1.0, *, softcap: float | None = None, out: Tensor | None = None
) -> Tensor:
    """Return `x * factor`, and with a `softcap`, `softcap * tanh(that / softcap)`."""
    out = result(out, x)
    ops.scale(out, rows(x), factor, softcap)
    return out


def sigmoid_gate(x: Tensor, gate: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return `x * sigmoid(gate)`, for tensors of one shape and dtype."""
    out = result(out, x)
    ops.sigmoid_gate(out, rows(x), rows(gate))
    return out


def _halved(out: Tensor | None, x: Tensor) -> Tensor:
    return result(out, x, (*x.shape[:-1], x.shape[-1] // 2 if x.ndim else 0))


def act_and_mul(x: Tensor, activation: Activation, *, out: Tensor | None = None) -> Tensor:
    """Return `activation(x[..., :d]) * x[..., d:]` for `x` [..., 2d]. "gelu" is the erf form.

    "clamped_swiglu" is gpt-oss's `g * sigmoid(1.702 * g) * (u + 1)`, with the gate g at most 7 and
    the other half u between -7 and 7.
    """
    out = _halved(out, x)
    ops.act_and_mul(out, rows(x), activation)
    return out


def silu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`act_and_mul` with "silu"."""
    out = _halved(out, x)
    ops.silu_and_mul(out, rows(x))
    return out


def gelu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`act_and_mul` with "gelu"."""
    out = _halved(out, x)
    ops.gelu_and_mul(out, rows(x))
    return out


def gelu_tanh_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`act_and_mul` with "gelu_tanh"."""
    out = _halved(out, x)
    ops.gelu_tanh_and_mul(out, rows(x))
    return out
