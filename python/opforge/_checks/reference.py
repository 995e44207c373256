"""What each operator should give, under the operator's own name and arguments.

Each returns one `Expected` per tensor that the operator returns or changes. Slack counts float32
roundings against the size of the terms.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opforge._checks import attention, gdn, pointwise, products, sampling
from opforge._checks.compare import F32, Expected, Results, sum_slack
from opforge._checks.pointwise import activate, residual_rms_norm, rms_norm
from opforge._ops.moe import SharedExpert
from opforge._ops.weights import Weight


def copy(x: Tensor) -> Results:
    return [Expected(x.clone())]


def gather_rows(x: Tensor, indices: Tensor) -> Results:
    valid = (indices >= 0) & (indices < len(x))
    out = x.new_zeros((*indices.shape, x.shape[1]))
    out[valid] = x[indices[valid].long()]
    return [Expected(out)]


def gather_columns(x: Tensor, indices: Tensor) -> Results:
    indices = indices.long().expand(len(x), -1)
    valid = (indices >= 0) & (indices < x.shape[1])
    return [Expected(x.gather(1, indices * valid).where(valid, 0))]


def vector_add(a: Tensor, b: Tensor) -> Results:
    total = a.double() + b.double()
    return [Expected(total, F32 * total.abs())]


def relu(x: Tensor, negative_slope: float = 0.0) -> Results:
    out = F.leaky_relu(x.double(), negative_slope) if negative_slope else x.double().relu()
    return [Expected(out, 2 * F32 * out.abs())]


def sigmoid_gate(x: Tensor, gate: Tensor) -> Results:
    return [Expected(x.double() * gate.double().sigmoid(), 8 * F32 * x.double().abs())]


def act_and_mul(x: Tensor, activation: str) -> Results:
    gate, up = x.double().tensor_split(2, dim=-1)
    value, slack = activate(gate, activation)
    return [Expected(value * up, slack * up.abs())]


silu_and_mul = partial(act_and_mul, activation="silu")
gelu_and_mul = partial(act_and_mul, activation="gelu")
gelu_tanh_and_mul = partial(act_and_mul, activation="gelu_tanh")


def reduce_sum(x: Tensor, dim: int | None = -1) -> Results:
    # Sums are trees over short chains, so the error does not grow with the length.
    return [Expected(x.double().sum(dim), 8 * F32 * x.double().abs().sum(dim))]


def reduce_max(x: Tensor, dim: int | None = -1) -> Results:
    return [Expected(x.double().amax(() if dim is None else dim), 0.0)]


def softmax(x: Tensor, dim: int = -1) -> Results:
    out = x.double().softmax(dim).masked_fill(x.isneginf().all(dim, keepdim=True), 0)
    # Rounding the exponent moves a probability by that share of the exponent.
    return [Expected(out, F32 * (32 * out - 3 * torch.xlogy(out, out)))]


fused_add_rms_norm = residual_rms_norm


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6) -> Results:
    normed = rms_norm(x, weight, eps)[0].value
    value, slack = activate(gate.double(), "silu")
    return [Expected(normed * value, normed.abs() * (slack + 16 * F32 * value.abs()))]


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_dim: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    position_axes: Tensor | None = None,
) -> Results:
    half = cos_sin_cache.shape[1] // 2
    frequency = torch.arange(half, device=query.device)
    at = positions[:, None] if position_axes is None else positions[position_axes.long()].T
    turns = (at >= 0) & (at < len(cos_sin_cache))
    at = at.long() * turns
    cos = cos_sin_cache[at, frequency].double().where(turns, 1)[:, None]
    sin = cos_sin_cache[at, half + frequency].double().where(turns, 0)[:, None]
    first, second = (frequency, frequency + half) if is_neox else (2 * frequency, 2 * frequency + 1)

    def rotate(x: Tensor) -> Expected:
        heads = x.double().unflatten(1, (-1, head_dim)) if x.ndim == 2 else x.double()
        out, slack = heads.clone(), torch.zeros_like(heads)
        a, b = heads[..., first], heads[..., second]
        out[..., first], out[..., second] = a * cos - b * sin, b * cos + a * sin
        slack[..., first] = slack[..., second] = 2 * F32 * (a.abs() + b.abs())
        return Expected(out.reshape(x.shape), slack.reshape(x.shape))

    return [rotate(x) for x in (query, key) if x is not None]


def reshape_paged_cache(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slot_mapping: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Results:
    num_blocks, block_size = key_cache.shape[:2]
    valid = (slot_mapping >= 0) & (slot_mapping < num_blocks * block_size)
    slots = slot_mapping[valid].long()

    def write(x: Tensor, cache: Tensor, scale: Tensor | None) -> Expected:
        x = x[valid].float()
        if cache.dtype == torch.float8_e4m3fn:
            x = (x if scale is None else x / scale.reshape(-1, 1)).clamp(-448, 448)
        out = cache.float().clone()
        out[slots // block_size, slots % block_size] = x
        return Expected(out.to(cache.dtype))

    sides = ((key, key_cache, k_scale), (value, value_cache, v_scale))
    return [
        write(x, cache, scale) for x, cache, scale in sides if x is not None and cache is not None
    ]


def qk_norm_rope_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    is_neox: bool = True,
    position_axes: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Results:
    num_blocks, block_size, _, head_dim = key_cache.shape
    valid = (slot_mapping >= 0) & (slot_mapping < num_blocks * block_size)
    slots = slot_mapping[valid].long()

    def by_head(x: Tensor, weight: Tensor | None = None) -> Tensor:
        x = torch.unflatten(x.flatten(1), 1, (-1, head_dim))
        return x if weight is None else rms_norm(x, weight, eps, weight_offset)[0].value

    normed = by_head(query, q_weight), by_head(key, k_weight)
    turned = rotary_embedding(positions, *normed, head_dim, cos_sin_cache, is_neox, position_axes)
    # The norm's 16 roundings pass through the turn like its own 2.
    (q, q_slack), (k, k_slack) = ((x, 9 * (slack + 2 * F32 * x.abs())) for x, slack, *_ in turned)

    keys = key_cache.double().clone()
    slack = torch.zeros_like(keys)
    if key_cache.dtype == torch.float8_e4m3fn:
        scale = 1 if k_scale is None else k_scale.reshape(-1, 1)
        k, k_slack = (k / scale).clamp(-448, 448), k_slack / scale
    place = (slots // block_size, slots % block_size)
    keys[place], slack[place] = k[valid], k_slack[valid]
    q, q_slack = (x.where(valid[:, None, None], 0).view(query.shape) for x in (q, q_slack))
    return [
        Expected(q, q_slack),
        Expected(keys, slack),
        *reshape_paged_cache(by_head(value), None, value_cache, None, slot_mapping, v_scale),
    ]


def block_copy(
    key_caches: Sequence[Tensor], value_caches: Sequence[Tensor] | None, block_mapping: Tensor
) -> Results:
    pools = [pool.clone() for pool in (*key_caches, *(value_caches or ()))]
    for source, destination in block_mapping.tolist():
        for pool in pools:
            if 0 <= source < len(pool) and 0 <= destination < len(pool):
                pool[destination] = pool[source]
    return [Expected(pool) for pool in pools]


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


def moe_compute_index(topk_ids: Tensor, num_experts: int) -> Results:
    ids = topk_ids.flatten().long()
    kept = (ids >= 0) & (ids < num_experts)
    order = ids.where(kept, num_experts).argsort(stable=True)
    src_to_dst, dst_to_src = order.argsort().where(kept, -1), order.where(kept[order], -1)
    counts = ids[kept].bincount(minlength=num_experts)
    return [Expected(indices.int()) for indices in (src_to_dst, dst_to_src, counts)]


def moe_expand(x: Tensor, dst_to_src: Tensor, top_k: int) -> Results:
    return gather_rows(x, dst_to_src // top_k)


def moe_combine(y: Tensor, topk_weights: Tensor) -> Results:
    terms = y.double().reshape(*topk_weights.shape, y.shape[1]) * topk_weights.double()[..., None]
    return [Expected(terms.sum(1), sum_slack(terms.abs().sum(1), topk_weights.shape[1]))]


def routed_moe(
    x: Tensor,
    w13: Weight,
    w2: Weight,
    logits: Tensor,
    top_k: int,
    renormalize: bool = True,
    shared: SharedExpert | None = None,
    **options: Any,
) -> Results:
    weights, ids = (part.value for part in moe_topk(logits, top_k, renormalize=renormalize))
    if shared and shared.token_weights is not None:
        shared = shared._replace(token_weights=shared.token_weights.double().sigmoid())
    return fused_moe(x, w13, w2, weights, ids, shared=shared, weight_slack=32 * F32, **options)


quantize_fp8 = pointwise.quantize_fp8
linear = products.linear
norm_linear = products.norm_linear
batched_gemm = products.batched_gemm
group_gemm = products.group_gemm
fused_moe = products.fused_moe
paged_attention = attention.paged_attention
varlen_attention = attention.varlen_attention
merge_attention_states = attention.merge_attention_states
causal_conv1d = gdn.causal_conv1d
gdn_gating = gdn.gdn_gating
gated_delta_rule = gdn.gated_delta_rule
gated_deltanet = gdn.gated_deltanet
sample = sampling.sample
