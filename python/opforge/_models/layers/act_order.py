"""An expert layer whose int4 weights are in act-order.

Each expert then wants its input's columns in an order of its own, which the fused kernels cannot
gather. So this is `routed_moe` step by step, with a gather before each GEMM.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opforge._models.loader import Loader
from opforge._ops.elementwise import (
    Activation,
    act_and_mul,
    gather_columns,
    gather_rows,
    sigmoid_gate,
    vector_add,
)
from opforge._ops.gemm import group_gemm, linear
from opforge._ops.moe import SharedExpert, moe_combine, moe_compute_index, moe_expand, moe_topk
from opforge._ops.weights import Int4Weight, Weight


def is_in_act_order(weight: object) -> bool:
    return isinstance(weight, Int4Weight) and weight._order is not None


def local_ids(loader: Loader, own: range, count: int) -> Tensor:
    """[count, 1]: each expert's place among `own`, or -1."""
    places = [[expert - own.start if expert in own else -1] for expert in range(count)]
    return loader.empty(count, 1, dtype=torch.int32).copy_(torch.tensor(places, device="cpu"))


def routed_moe(
    x: Tensor,
    w13: Weight,
    w2: Weight,
    logits: Tensor,
    top_k: int,
    *,
    activation: Activation,
    local_ids: Tensor,
    shared: SharedExpert | None,
    out: Tensor,
    expert_scales: Tensor | None = None,
    **routing: Any,
) -> Tensor:
    weights, ids = moe_topk(logits, top_k, **routing)
    if expert_scales is not None:
        factors = gather_rows(expert_scales[:, None], ids.flatten())
        weights = moe_combine(weights.view(-1, 1), factors).view_as(weights)
    ids = gather_rows(local_ids, ids)[..., 0]
    _, dst_to_src, counts = moe_compute_index(ids, w13.shape[0])
    experts = gather_rows(ids.view(-1, 1), dst_to_src)[:, 0]

    def gemm(rows: Tensor, weight: Weight, places: Tensor | None = None) -> Tensor:
        if isinstance(weight, Int4Weight) and weight._order is not None:
            rows = gather_columns(rows, gather_rows(weight._order, experts))
            weight = replace(weight, _order=None)
        return group_gemm(rows, weight, counts, dst_to_src=places)

    inner = act_and_mul(gemm(moe_expand(x, dst_to_src, ids.shape[1]), w13), activation)
    by_slot = gemm(inner, w2, dst_to_src)
    if shared is None:
        return moe_combine(by_slot, weights, out=out)
    y = linear(act_and_mul(linear(x, shared.w13), activation), shared.w2)
    if shared.token_weights is not None:
        sigmoid_gate(y, shared.token_weights[:, None].expand(y.shape), out=y)
    return vector_add(moe_combine(by_slot, weights), y, out=out)
