"""All that a pre-norm decoder does between two mixers, which are attention or Gated DeltaNet."""

from typing import NamedTuple

from torch import Tensor

from opforge._native import ops
from opforge._ops.elementwise import Activation
from opforge._ops.tensors import result, results, rows
from opforge._ops.weights import Weight, parts_of

__all__ = ["GatedMlp", "InProjection", "RoutedExperts", "fused_feed_forward"]


class GatedMlp(NamedTuple):
    """`down(activation(gate(x)) * up(x))`.

    Attributes:
        w13: [2 * width, H], gate rows first.
        w2: [H, width].
    """

    w13: Weight
    w2: Weight


class RoutedExperts(NamedTuple):
    """As in `routed_moe`.

    Attributes:
        router: [E, H]. Beside a dense MLP it may have one more row, whose sigmoid weighs that
            MLP's output.
        w13: [E, 2 * width, H].
        w2: [E, H, width].
    """

    router: Tensor
    w13: Weight
    w2: Weight
    top_k: int
    renormalize: bool = True


class InProjection(NamedTuple):
    """A mixer's norm, and the projections of its result.

    Attributes:
        weight: [N, H].
        extra: Further rows, in a format of their own.
        bias: Of all rows.
    """

    norm_weight: Tensor
    weight: Weight
    extra: Weight | None = None
    bias: Tensor | None = None


def fused_feed_forward(
    x: Tensor,
    residual: Tensor,
    out_proj: Weight,
    norm_weight: Tensor,
    in_proj: InProjection,
    *,
    dense: GatedMlp | None = None,
    routed: RoutedExperts | None = None,
    activation: Activation = "silu",
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """From one mixer's result, return the next one's projections and the new residual stream.

    With `s = residual + linear(x, out_proj)`, the stream is `s + network(rms_norm(s))`. The network
    is `dense`, `routed` or their sum. Each step may be rounded to the dtype of `x`.

    Args:
        x: [T, K].
        residual: [T, H].
        out_proj: [H, K]. Any weight but the router may be an `Fp8Weight` or an `Int4Weight`.
        norm_weight: [H], of the norm before the network.
    """
    in_norm_weight, in_weight, extra, bias = in_proj
    router, w13, w2, top_k, renormalize = routed or (None, None, None, 0, True)
    weights = (out_proj, *(dense or (None, None)), w13, w2, in_weight, extra)
    data, scales, flags = zip(*map(parts_of, weights), strict=True)
    width = sum(sum(weight.shape[:1]) for weight in (in_weight, extra) if weight is not None)
    projected, total = results("fused_feed_forward", out, 2)
    outputs = (result(projected, x, (*x.shape[:-1], width)), result(total, residual))
    ops.fused_feed_forward(
        *outputs,
        *(rows(x), rows(residual), data[0], rows(norm_weight), *data[1:3]),
        *(rows(router), *data[3:5], top_k, renormalize, activation),
        *(rows(in_norm_weight), *data[5:], rows(bias), eps, weight_offset),
        *scales,
        sum(2**bit for bit, flag in enumerate(flags) if flag),
    )
    return outputs
