"""The same work in PyTorch, for the options that the rows use.

A peer takes an operator's arguments and returns the call to time. What it does before returning is
not timed: the MoE peers get their sort, and the loops their counts on the host, for free.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opforge._bench.attention_peers import attention_peers
from opforge._bench.gdn_peers import gdn_gating, gdn_peers

Call = Callable[[], Any]
Peer = Callable[..., Call]


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def _fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _rms_norm(residual.add_(x), weight), residual


def _residual_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: None
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_norm(total, weight), total


def _norm_linear(
    x: Tensor, residual: Tensor, norm_weight: Tensor, weight: Tensor, bias: None
) -> tuple[Tensor, Tensor, Tensor]:
    normed, total = _residual_rms_norm(x, residual, norm_weight, None)
    return F.linear(normed, weight), normed, total


def _act_and_mul(x: Tensor, activation: str = "silu") -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    if activation == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


def _rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_dim: int, cos_sin_cache: Tensor, **_: None
) -> list[Tensor]:
    cos, sin = cos_sin_cache[positions, None].to(query.dtype).chunk(2, dim=-1)
    turned = []
    for x in (query, key):
        half = cos.shape[-1]
        a, b, rest = x.view(len(x), -1, head_dim).tensor_split([half, 2 * half], dim=-1)
        turned.append(torch.cat((a * cos - b * sin, b * cos + a * sin, rest), dim=-1).view_as(x))
    return turned


def _reshape_paged_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> list[Tensor]:
    key_cache.flatten(0, 1).index_copy_(0, slot_mapping, key)
    value_cache.flatten(0, 1).index_copy_(0, slot_mapping, value)
    return [key_cache, value_cache]


def _qk_norm_rope_cache(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    position_axes: None,
    **cache: Tensor,
) -> list[Tensor]:
    normed = (
        _rms_norm(query.view(len(query), -1, len(q_weight)), q_weight),
        _rms_norm(key, k_weight),
    )
    q, k = _rotary_embedding(positions, *normed, len(q_weight), cos_sin_cache)
    return [q.view_as(query), *_reshape_paged_cache(k, **cache)]


def _block_copy(
    key_caches: list[Tensor], value_caches: list[Tensor], block_mapping: Tensor
) -> list[Tensor]:
    sources, destinations = block_mapping.unbind(1)
    pools = key_caches + value_caches
    return [pool.index_copy_(0, destinations, pool.index_select(0, sources)) for pool in pools]


def _moe_topk(logits: Tensor, top_k: int, bias: None) -> tuple[Tensor, Tensor]:
    best = logits.topk(top_k)
    return best.values.softmax(-1, dtype=torch.float32), best.indices


def _moe_compute_index(topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    ids = topk_ids.flatten()
    order = ids.argsort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(ids), device=ids.device))
    return places, order, ids.new_zeros(num_experts).index_add_(0, ids, torch.ones_like(ids))


def _moe_combine(y: Tensor, topk_weights: Tensor) -> Tensor:
    return torch.bmm(topk_weights[:, None].to(y.dtype), y.view(*topk_weights.shape, -1))[:, 0]


def _merge_attention_states(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    share = (lse_b - lse_a).sigmoid()[..., None].to(out_a.dtype)
    return out_a.lerp(out_b, share), lse_a.logaddexp(lse_b)


def _sample(logits: Tensor, seeds: Tensor, top_p: float, top_k: int = 0) -> Tensor:
    best, tokens = logits.topk(top_k) if top_k else logits.sort(descending=True)
    shares = best.softmax(-1, dtype=torch.float32)
    shares = shares.masked_fill(shares.cumsum(-1) - shares >= top_p, 0)
    drawn = (shares / torch.empty_like(shares).exponential_()).argmax(-1, keepdim=True)
    return tokens.gather(-1, drawn)[:, 0]


def _quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(-1, (-1, 128))
    scale = blocks.abs().amax(-1, True) / 448
    return (blocks / scale).to(torch.float8_e4m3fn).flatten(-2), scale[..., 0]


_EAGER: dict[str, Callable[..., Any]] = {
    "copy": lambda x: x.clone(),
    "gather_columns": lambda x, indices: x.index_select(1, indices),
    "gather_rows": lambda x, indices: F.embedding(indices, x),
    "vector_add": lambda a, b: a + b,
    "relu": lambda x: x.relu(),
    "sigmoid_gate": lambda x, gate: x * gate.sigmoid(),
    "reduce_sum": lambda x: x.sum(-1),
    "reduce_max": lambda x: x.amax(-1),
    "softmax": lambda x: x.softmax(-1),
    "rms_norm": _rms_norm,
    "fused_add_rms_norm": _fused_add_rms_norm,
    "residual_rms_norm": _residual_rms_norm,
    "gated_rms_norm": lambda x, gate, weight: _rms_norm(x, weight) * F.silu(gate),
    "act_and_mul": _act_and_mul,
    "silu_and_mul": _act_and_mul,
    "gelu_and_mul": partial(_act_and_mul, activation="gelu"),
    "gelu_tanh_and_mul": partial(_act_and_mul, activation="gelu_tanh"),
    "rotary_embedding": _rotary_embedding,
    "reshape_paged_cache": _reshape_paged_cache,
    "qk_norm_rope_cache": _qk_norm_rope_cache,
    "block_copy": _block_copy,
    "linear": lambda x, weight, bias: F.linear(x, weight, bias),
    "quantize_fp8": _quantize_fp8,
    "norm_linear": _norm_linear,
    "batched_gemm": lambda a, b: torch.bmm(a, b),
    "moe_topk": _moe_topk,
    "moe_compute_index": _moe_compute_index,
    "moe_expand": lambda x, dst_to_src, top_k: x.index_select(0, dst_to_src // top_k),
    "moe_combine": _moe_combine,
    "merge_attention_states": _merge_attention_states,
    "gdn_gating": gdn_gating,
    "sample": _sample,
}

# From the counts of rows per expert to a grouped product of rows and weights.
Grouped = Callable[[Tensor], Callable[[Tensor, Tensor], Tensor]]


def _grouped_mm(counts: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    ends = counts.cumsum(0).int()

    def product(x: Tensor, weight: Tensor) -> Tensor:
        # Elsewhere on a GPU it reads the counts on the host, which a CUDA graph cannot do.
        if x.is_cuda and (x.dtype != torch.bfloat16 or torch.cuda.get_device_capability() < (9, 0)):
            raise RuntimeError("it has no kernel for this dtype on this GPU")
        return torch._grouped_mm(x, weight.mT, ends)

    return product


def _mm_loop(counts: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    ends = counts.cumsum(0).tolist()
    runs = [(e, slice(ends[e] - n, ends[e])) for e, n in enumerate(counts.tolist()) if n]

    def product(x: Tensor, weight: Tensor) -> Tensor:
        out = x.new_empty((len(x), weight.shape[1]))
        for expert, rows in runs:
            torch.mm(x[rows], weight[expert].T, out=out[rows])
        return out

    return product


def _group_gemm(
    grouped: Grouped, x: Tensor, weight: Tensor, tokens_per_expert: Tensor, dst_to_src: None
) -> Call:
    return partial(grouped(tokens_per_expert), x, weight)


def _fused_moe(
    grouped: Grouped, x: Tensor, w13: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor
) -> Call:
    places, order, counts = _moe_compute_index(topk_ids, len(w13))
    tokens, product = order // topk_ids.shape[1], grouped(counts)
    weights = topk_weights.to(x.dtype)

    def layer() -> Tensor:
        y = product(_act_and_mul(product(x.index_select(0, tokens), w13)), w2)
        return _moe_combine(y.index_select(0, places), weights)

    return layer


def _routed_moe(grouped: Grouped, logits: Tensor, top_k: int, **layer: Tensor) -> Call:
    weights, ids = _moe_topk(logits, top_k, None)
    return _fused_moe(grouped, topk_weights=weights, topk_ids=ids, **layer)


_PIPELINES: dict[str, Callable[..., Call]] = {
    "group_gemm": _group_gemm,
    "fused_moe": _fused_moe,
    "routed_moe": _routed_moe,
}


def peers_of(op: str, device: torch.device, with_compile: bool = False) -> dict[str, Peer]:
    if op in ("paged_attention", "varlen_attention"):
        return attention_peers(op, device)
    if op in ("gated_delta_rule", "causal_conv1d", "gated_deltanet"):
        return gdn_peers(op, device)
    if op in _PIPELINES:
        return {
            "_grouped_mm": partial(_PIPELINES[op], _grouped_mm),
            "mm loop": partial(_PIPELINES[op], _mm_loop),
        }
    functions = {"eager": _EAGER[op]}
    if with_compile:
        torch.compiler.reset()
        functions["compiled"] = torch.compile(_EAGER[op], dynamic=False)
    return {name: partial(partial, function) for name, function in functions.items()}
