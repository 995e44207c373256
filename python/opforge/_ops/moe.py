"""Mixture of experts. A slot is one (token, choice) pair, numbered `token * top_k + choice`."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from opforge._native import ops
from opforge._ops.elementwise import Activation
from opforge._ops.tensors import result, results, rows
from opforge._ops.weights import Weight, parts_of

__all__ = [
    "SharedExpert",
    "fused_moe",
    "moe_combine",
    "moe_compute_index",
    "moe_expand",
    "moe_topk",
    "routed_moe",
]


class SharedExpert(NamedTuple):
    """An expert that every token takes.

    Attributes:
        w13: [2 * width, H], gate rows first.
        w2: [H, width].
        token_weights: [T] or [T, 1], multiplying its output; 1 by default.
    """

    w13: Weight
    w2: Weight
    token_weights: Tensor | None = None


def moe_topk(
    logits: Tensor,
    top_k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return float32 weights and int32 ids [T, top_k], best first and ties to the lower id.

    Args:
        logits: [T, E]. NaN counts as `-inf`.
        renormalize: Make each token's weights sum to 1.
        bias: [E], added to the scores for the choice only.
        num_groups: Equal runs of experts. A group scores the sum of its two best biased scores,
            or without `bias` its best score.
        top_groups: How many of the best groups compete; all by default.
        scale: Multiplies the weights last.
    """
    shape = (*logits.shape[:-1], max(top_k, 0))
    weights, ids = results("moe_topk", out, 2)
    weights = result(weights, logits, shape, torch.float32)
    ids = result(ids, logits, shape, torch.int32)
    ops.moe_topk(
        weights,
        ids,
        rows(logits),
        top_k,
        scoring,
        renormalize,
        rows(bias),
        num_groups,
        top_groups,
        scale,
    )
    return weights, ids


def moe_compute_index(
    topk_ids: Tensor, num_experts: int, *, out: tuple[Tensor, Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Stably sort the slots by expert. Return `(src_to_dst, dst_to_src, tokens_per_expert)`.

    A slot whose id is outside [0, num_experts) is dropped: it gets -1 in `src_to_dst`, and
    `dst_to_src` ends in as many -1s.
    """
    sizes = (topk_ids.numel(), topk_ids.numel(), max(num_experts, 0))
    src_to_dst, dst_to_src, counts = (
        result(given, topk_ids, (size,), torch.int32)
        for given, size in zip(results("moe_compute_index", out, 3), sizes, strict=True)
    )
    ops.moe_compute_index(src_to_dst, dst_to_src, counts, topk_ids, num_experts)
    return src_to_dst, dst_to_src, counts


def moe_expand(x: Tensor, dst_to_src: Tensor, top_k: int, *, out: Tensor | None = None) -> Tensor:
    """Row p is token `dst_to_src[p] // top_k` of `x`, or zero for a negative index."""
    out = result(out, x, (*dst_to_src.shape[:1], *x.shape[-1:]))
    ops.moe_expand(out, rows(x), dst_to_src, top_k)
    return out


def moe_combine(y: Tensor, topk_weights: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return each token's weighted sum [T, H] of `y` [T * top_k, H], which is in slot order."""
    out = result(out, y, (*topk_weights.shape[:1], *y.shape[-1:]))
    ops.moe_combine(out, rows(y), rows(topk_weights))
    return out


def _flatten(w13: Weight, w2: Weight, shared: SharedExpert | None) -> tuple[list[Any], list[Any]]:
    """The arguments that come before an operator's routing, and after its options."""
    shared_w13, shared_w2, token_weights = shared or (None, None, None)
    parts = [parts_of(weight) for weight in (w13, w2, shared_w13, shared_w2)]
    data, scales = [part[0] for part in parts], [part[1] for part in parts]
    flags = sum(2**bit for bit, part in enumerate(parts) if part[2])
    return data[:2], [*data[2:], token_weights, *scales, flags]


def fused_moe(
    x: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: Activation = "silu",
    expert_offset: int = 0,
    shared: SharedExpert | None = None,
    out: Tensor | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
) -> Tensor:
    """The whole expert layer. Each expert's activation and output may be rounded to `x`'s dtype.

    Args:
        x: [T, H].
        w13: [E, 2I, H], gate rows first.
        w2: [E, H, I]. Any of the weights may be quantised.
        topk_weights: [T, top_k], float32 or the dtype of `x`.
        topk_ids: [T, top_k]. Ids outside [expert_offset, expert_offset + E) add nothing.
        w13_bias: [E, 2I], added before the activation.
        w2_bias: [E, H], added before the routing weight multiplies.
        expert_map: [all experts], in place of `expert_offset`: each id's place in `w13`, or
            -1 if it is elsewhere.
    """
    out = result(out, x)
    weights, rest = _flatten(w13, w2, shared)
    inputs = (rows(x), *weights, rows(topk_weights), topk_ids)
    extras = (rows(w13_bias), rows(w2_bias), expert_map)
    ops.fused_moe(out, *inputs, activation, expert_offset, *rest, *extras)
    return out


def routed_moe(
    x: Tensor,
    w13: Weight,
    w2: Weight,
    logits: Tensor,
    top_k: int,
    *,
    renormalize: bool = True,
    activation: Activation = "silu",
    expert_offset: int = 0,
    shared: SharedExpert | None = None,
    out: Tensor | None = None,
    upcoming: Weight | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    expert_scales: Tensor | None = None,
) -> Tensor:
    """`moe_topk` and then `fused_moe`, with the options of both.

    For a few tokens on a GPU, routing costs no launch if the logits are float32 or it is a plain
    softmax.

    Args:
        logits: [T, all experts], in the dtype of `x` or float32.
        shared: Here its `token_weights` are logits too, whose sigmoids are the weights.
        upcoming: The weights that the next layer reads first. If they are contiguous, a GPU may
            bring some into its L2 while routing leaves the memory idle. No result depends on them.
        expert_scales: [all experts]. Each multiplies the weights of its expert's tokens last.
    """
    out = result(out, x)
    weights, rest = _flatten(w13, w2, shared)
    inputs = (rows(x), *weights, rows(logits), top_k, renormalize)
    ahead = None if upcoming is None else parts_of(upcoming)[0]
    extras = (ahead, rows(w13_bias), rows(w2_bias), expert_map)
    routing = (scoring, rows(bias), num_groups, top_groups, scale, rows(expert_scales))
    ops.routed_moe(out, *inputs, activation, expert_offset, *rest, *extras, *routing)
    return out
