"""What each operator should give, under the operator's own name and arguments.

Each returns one `Expected` per tensor that the operator returns or changes. Slack counts float32
roundings against the size of the terms.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opforge._checks import attention, gdn, sampling
from opforge._checks.compare import F32, Expected, Results, rounding_error, sum_slack
from opforge._ops.moe import SharedExpert
from opforge._ops.weights import Fp8Weight, Int4Weight, Weight, map_tensors

FP8_SUMS = 2.0**-13
"""The precision that the tensor cores keep while they add up a block of e4m3 products."""


def copy(x: Tensor) -> Results:
    return [Expected(x.clone())]


def gather_rows(x: Tensor, indices: Tensor) -> Results:
    valid = (indices >= 0) & (indices < len(x))
    out = x.new_zeros((*indices.shape, x.shape[1]))
    out[valid] = x[indices[valid].long()]
    return [Expected(out)]


def vector_add(a: Tensor, b: Tensor) -> Results:
    total = a.double() + b.double()
    return [Expected(total, F32 * total.abs())]


def relu(x: Tensor, negative_slope: float = 0.0) -> Results:
    out = F.leaky_relu(x.double(), negative_slope) if negative_slope else x.double().relu()
    return [Expected(out, 2 * F32 * out.abs())]


def sigmoid_gate(x: Tensor, gate: Tensor) -> Results:
    return [Expected(x.double() * gate.double().sigmoid(), 8 * F32 * x.double().abs())]


def _activate(gate: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """With its slack. Each is gate * p, for a probability p that is right to 8 roundings."""
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    value = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate=approximate)
    return value, 8 * F32 * gate.abs()


def act_and_mul(x: Tensor, activation: str) -> Results:
    gate, up = x.double().tensor_split(2, dim=-1)
    value, slack = _activate(gate, activation)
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


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, weight_offset: float = 0.0) -> Results:
    x = x.double()
    out = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight.double() + weight_offset)
    return [Expected(out, 16 * F32 * out.abs())]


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


fused_add_rms_norm = residual_rms_norm


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6) -> Results:
    normed = rms_norm(x, weight, eps)[0].value
    value, slack = _activate(gate.double(), "silu")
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
    (q, q_slack), (k, k_slack) = ((x, 9 * (slack + 2 * F32 * x.abs())) for x, slack in turned)

    keys = key_cache.double().clone()
    slack = torch.zeros_like(keys)
    if key_cache.dtype == torch.float8_e4m3fn:
        scale = 1 if k_scale is None else k_scale.reshape(-1, 1)
        k, k_slack = (k / scale).clamp(-448, 448), k_slack / scale
    place = (slots // block_size, slots % block_size)
    keys[place], slack[place] = k[valid], k_slack[valid]
    return [
        Expected(*(x.where(valid[:, None, None], 0).view(query.shape) for x in (q, q_slack))),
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


def quantize_fp8(x: Tensor) -> Results:
    blocks = F.pad(x.double(), (0, -x.shape[-1] % 128)).unflatten(-1, (-1, 128))
    scale = (blocks.abs().nan_to_num(nan=0).amax(-1, True) / 448).clamp(min=2**-126)
    data = (blocks / scale).flatten(-2)[..., : x.shape[-1]]
    return [Expected(data, 4 * F32 * data.abs()), Expected(scale[..., 0], F32 * scale[..., 0])]


def through_fp8(x: Tensor) -> Tensor:
    """What a product that quantises its activations multiplies, in the kernels' own arithmetic."""
    scale = quantize_fp8(x)[1].value.float().repeat_interleave(128, -1)[..., : x.shape[-1]]
    return (x.float() * (1 / scale)).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale


def _dense(weight: Weight) -> Tensor:
    return weight.double() if isinstance(weight, Tensor) else weight.dequantize(torch.float64)


def _expert_of(weights: Weight, index: int) -> Weight:
    return map_tensors(weights, lambda t: t[index])


def _in_quadrature(errors: Tensor, factors: Tensor) -> Tensor:
    """Of errors @ factors.mT, for independent errors. Each has a deviation of under 0.58 of its
    bound, which makes this seven deviations."""
    return 4 * (errors.square() @ factors.square().mT).sqrt()


def _product(x: Tensor, weight: Weight, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """x @ weight.mT, with its slack. `x` stands for a tensor of `dtype`."""
    dtype, x, dense = dtype or x.dtype, x.double(), _dense(weight)
    out, magnitude = x @ dense.mT, x.abs() @ dense.abs().mT
    slack = sum_slack(magnitude, x.shape[-1])
    if isinstance(weight, Tensor):
        return out, slack
    # A kernel may round each scale to `dtype`, and then each weight.
    slack += (x @ _with_rounded_scales(weight, dtype).mT - out).abs()
    slack += _in_quadrature(x, rounding_error(dense, dtype))
    if isinstance(weight, Fp8Weight) and weight.quantize_activations and x.is_cuda:
        slack += (through_fp8(x) @ dense.mT - out).abs() + FP8_SUMS * magnitude
    return out, slack


def _with_rounded_scales(weight: Fp8Weight | Int4Weight, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Fp8Weight):
        return _dense(replace(weight, scale=(weight.scale * 256).to(dtype).float() / 256))
    words = weight._scale.view(torch.int32)
    rounded = (words & ~15).view(torch.float32).to(dtype).float().view(torch.int32)
    return _dense(replace(weight, _scale=(rounded | words & 15).view(torch.float32)))


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Results:
    out, slack = _product(x, weight)
    if bias is not None:
        out = out + bias.double()
    return [Expected(out, slack + F32 * out.abs())]


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> Results:
    normed, total = residual_rms_norm(x, residual, norm_weight, eps, None, weight_offset)
    # What is multiplied is a rounding of the norm: one of these two, which are mostly the same.
    low, high = ((normed.value + side * normed.slack).to(x.dtype) for side in (-1, 1))
    [(out, slack)] = linear(low, weight, bias)
    return [Expected(out, slack + (high - low).double() @ _dense(weight).abs().T), normed, total]


def batched_gemm(a: Tensor, b: Tensor) -> Results:
    return [Expected(*_product(a, b.mT))]


def group_gemm(
    x: Tensor, weight: Weight, tokens_per_expert: Tensor, dst_to_src: Tensor | None = None
) -> Results:
    out = x.new_zeros((len(x), weight.shape[1]), dtype=torch.float64)
    slack = torch.zeros_like(out)
    places = torch.arange(len(x), device=x.device) if dst_to_src is None else dst_to_src.long()
    begin = 0
    for expert, count in enumerate(tokens_per_expert.clamp(min=0).tolist()):
        to, rows = places[begin : begin + count], x[begin : begin + count]
        lands = (to >= 0) & (to < len(x))
        out[to[lands]], slack[to[lands]] = _product(rows[lands], _expert_of(weight, expert))
        begin += count
    return [Expected(out, slack)]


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


def _expert(x: Tensor, w13: Weight, w2: Weight, activation: str) -> tuple[Tensor, Tensor]:
    """One expert's output, with slack for rounding its activations and itself to `x`'s dtype."""
    (gate, up), (gate_slack, up_slack) = (t.chunk(2, dim=-1) for t in _product(x, w13))
    value, value_slack = _activate(gate, activation)
    inner = value * up
    # No activation is steeper than 1.13.
    inner_slack = (1.13 * gate_slack + value_slack) * up.abs() + value.abs() * up_slack
    inner_slack += rounding_error(inner, x.dtype)
    if x.is_cuda and getattr(w2, "quantize_activations", False):
        inner_slack += inner.abs() / 16  # Other errors may tip its rounding to e4m3 either way.
    out, slack = _product(inner, w2, x.dtype)
    slack += _in_quadrature(inner_slack, _dense(w2))
    return out, slack + rounding_error(out, x.dtype)


def fused_moe(
    x: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str = "silu",
    expert_offset: int = 0,
    shared: SharedExpert | None = None,
) -> Results:
    out = torch.zeros_like(x, dtype=torch.float64)
    slack = torch.zeros_like(out)

    def add(tokens: Tensor, weights: Tensor, w13: Weight, w2: Weight) -> None:
        value, value_slack = _expert(x[tokens], w13, w2, activation)
        weights = weights.double().reshape(-1, 1)
        out.index_add_(0, tokens, weights * value)
        slack.index_add_(0, tokens, weights.abs() * (value_slack + 4 * F32 * value.abs()))

    local = topk_ids.long() - expert_offset
    for expert in local[(local >= 0) & (local < w13.shape[0])].unique().tolist():
        tokens, choices = (local == expert).nonzero(as_tuple=True)
        add(tokens, topk_weights[tokens, choices], _expert_of(w13, expert), _expert_of(w2, expert))
    if shared is not None:
        weights = x.new_ones(len(x)) if shared.token_weights is None else shared.token_weights
        add(torch.arange(len(x), device=x.device), weights, shared.w13, shared.w2)
    return [Expected(out, slack)]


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
    [(out, slack)] = fused_moe(x, w13, w2, weights, ids, shared=shared, **options)
    return [Expected(out, slack + 32 * F32 * out.abs())]


paged_attention = attention.paged_attention
varlen_attention = attention.varlen_attention
merge_attention_states = attention.merge_attention_states
causal_conv1d = gdn.causal_conv1d
gdn_gating = gdn.gdn_gating
gated_delta_rule = gdn.gated_delta_rule
gated_deltanet = gdn.gated_deltanet
sample = sampling.sample
