"""The kernels work along the last dimension. Any other is first moved there by a copy."""

from torch import Tensor

from opforge._native import ops
from opforge._ops.tensors import contiguous, result, rows

__all__ = ["reduce_max", "reduce_sum", "softmax"]


def _as_rows(op: str, x: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        return contiguous(x).view(x.numel())
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"{op}: dim must be a dimension of shape {list(x.shape)}, got {dim}")
    return rows(x if dim % x.ndim == x.ndim - 1 else x.movedim(dim, -1))


def reduce_sum(x: Tensor, dim: int | None = -1, *, out: Tensor | None = None) -> Tensor:
    """Sum over `dim`, or over everything for `None`, in float32. The result has `x`'s dtype."""
    x = _as_rows("reduce_sum", x, dim)
    out = result(out, x, x.shape[:-1])
    ops.reduce_sum(out, x)
    return out


def reduce_max(x: Tensor, dim: int | None = -1, *, out: Tensor | None = None) -> Tensor:
    """The maximum over `dim`, or over everything for `None`. NaN propagates."""
    x = _as_rows("reduce_max", x, dim)
    out = result(out, x, x.shape[:-1])
    ops.reduce_max(out, x)
    return out


def softmax(x: Tensor, dim: int = -1, *, out: Tensor | None = None) -> Tensor:
    """Softmax over `dim`. `-inf` gives exactly 0, also where a whole row is `-inf`."""
    moved = _as_rows("softmax", x, dim)
    out = result(out, x)
    if dim % x.ndim == x.ndim - 1:
        ops.softmax(out, moved)
        return out
    wanted, got = ((list(t.shape), t.dtype, t.device) for t in (x, out))
    if wanted != got:
        raise ValueError(f"softmax: out must have the shape, dtype and device {wanted}, got {got}")
    turned = result(None, moved)
    ops.softmax(turned, moved)
    ops.copy(out, turned.movedim(-1, dim))
    return out
