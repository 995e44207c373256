"""The router, and the steps that move tokens to their experts and back."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opforge._checks.compare import (
    F32,
    Expected,
    Results,
    sum_slack,
)
from opforge._checks.samples import Arguments, Samples
from opforge._checks.spec import Case, Spec, eager
from opforge._specs.elementwise import gather_rows


def _moe_topk_inputs(
    s: Samples,
    num_tokens: int,
    num_experts: int,
    top_k: int,
    with_bias: bool = False,
    **options: Any,
) -> Arguments:
    bias = s.normal(num_experts, deviation=0.1, dtype=torch.float32) if with_bias else None
    return {
        "logits": s.normal(num_tokens, num_experts),
        "top_k": top_k,
        "bias": bias,
        **options,
    }


def moe_topk(
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> Results:
    x = logits.double()
    log_scores = x.log_softmax(-1) if scoring == "softmax" else F.logsigmoid(x)
    choice = x if bias is None else log_scores.exp() + bias.double()
    groups = choice.unflatten(-1, (num_groups, -1))
    group_scores = groups.topk(min(1 if bias is None else 2, groups.shape[-1])).values.sum(-1)
    rank = group_scores.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
    choice = groups.masked_fill((rank >= (top_groups or num_groups))[..., None], -torch.inf)
    ids = choice.flatten(-2).argsort(dim=-1, descending=True, stable=True)[..., :top_k]
    chosen = log_scores.gather(-1, ids)
    weights = scale * (chosen.softmax(-1) if renormalize else chosen.exp())
    return [Expected(weights, F32 * weights.abs() * (32 + 3 * chosen.abs())), Expected(ids.int())]


def eager_moe_topk(logits: Tensor, top_k: int, bias: None) -> tuple[Tensor, Tensor]:
    best = logits.topk(top_k)
    return best.values.softmax(-1, dtype=torch.float32), best.indices


def _moe_compute_index_inputs(
    s: Samples, num_tokens: int, num_experts: int, top_k: int
) -> Arguments:
    ids = s.routing(num_tokens, num_experts, top_k)["topk_ids"]
    return {"topk_ids": ids, "num_experts": num_experts}


def moe_compute_index(topk_ids: Tensor, num_experts: int) -> Results:
    ids = topk_ids.flatten().long()
    kept = (ids >= 0) & (ids < num_experts)
    order = ids.where(kept, num_experts).argsort(stable=True)
    src_to_dst, dst_to_src = order.argsort().where(kept, -1), order.where(kept[order], -1)
    counts = ids[kept].bincount(minlength=num_experts)
    return [Expected(indices.int()) for indices in (src_to_dst, dst_to_src, counts)]


def eager_moe_compute_index(topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    ids = topk_ids.flatten()
    order = ids.argsort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(ids), device=ids.device))
    return places, order, ids.new_zeros(num_experts).index_add_(0, ids, torch.ones_like(ids))


def _moe_expand_inputs(s: Samples, num_tokens: int, top_k: int, hidden_size: int) -> Arguments:
    order = s.distinct(num_tokens * top_k, num_tokens * top_k).int()
    return s.rows(num_tokens, hidden_size, dst_to_src=order, top_k=top_k)


def moe_expand(x: Tensor, dst_to_src: Tensor, top_k: int) -> Results:
    return gather_rows(x, dst_to_src // top_k)


def _moe_combine_inputs(s: Samples, num_tokens: int, top_k: int, hidden_size: int) -> Arguments:
    weights = s.routing(num_tokens, top_k, top_k)["topk_weights"]
    return {"y": s.normal(num_tokens * top_k, hidden_size), "topk_weights": weights}


def moe_combine(y: Tensor, topk_weights: Tensor) -> Results:
    terms = y.double().reshape(*topk_weights.shape, y.shape[1]) * topk_weights.double()[..., None]
    return [Expected(terms.sum(1), sum_slack(terms.abs().sum(1), topk_weights.shape[1]))]


def eager_moe_combine(y: Tensor, topk_weights: Tensor) -> Tensor:
    return torch.bmm(topk_weights[:, None].to(y.dtype), y.view(*topk_weights.shape, -1))[:, 0]


SPECS = [
    Spec(
        "moe_topk",
        inputs=_moe_topk_inputs,
        reference=moe_topk,
        cases=[
            Case(6, 64, 4, with_bias=True),
            Case(70, 256, 8),
            Case(9, 1024, 40, renormalize=False),
            Case(9, 7, 7, scoring="sigmoid", renormalize=False, scale=2.5),
            Case(33, 256, 8, scoring="sigmoid", with_bias=True, num_groups=8, top_groups=4),
            Case(33, 160, 6, num_groups=8, top_groups=3),
        ],
        peers=eager(eager_moe_topk),
        cpu_rows=[Case(512, 256, 8)],
        gpu_rows=[Case(16384, 256, 8)],
    ),
    Spec(
        "moe_compute_index",
        inputs=_moe_compute_index_inputs,
        reference=moe_compute_index,
        cases=[Case(6, 8, 2), Case(700, 256, 8), Case(9000, 1500, 10)],
        peers=eager(eager_moe_compute_index),
        cpu_rows=[Case(512, 256, 8)],
        gpu_rows=[Case(16384, 256, 8)],
    ),
    Spec(
        "moe_expand",
        inputs=_moe_expand_inputs,
        reference=moe_expand,
        cases=[Case(6, 2, 256), Case(33, 3, 51)],
        peers=eager(lambda x, dst_to_src, top_k: x.index_select(0, dst_to_src // top_k)),
        cpu_rows=[Case(256, 8, 2048)],
        gpu_rows=[Case(8192, 8, 2048)],
    ),
    Spec(
        "moe_combine",
        inputs=_moe_combine_inputs,
        reference=moe_combine,
        cases=[Case(6, 2, 256), Case(33, 10, 51)],
        peers=eager(eager_moe_combine),
        cpu_rows=[Case(256, 8, 2048)],
        gpu_rows=[Case(8192, 8, 2048)],
    ),
]
