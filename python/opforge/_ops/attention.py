"""Attention over packed sequences."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge._native import ops
from opforge._ops.tensors import result, results, rows

__all__ = [
    "merge_attention_states",
    "mla_attention",
    "paged_attention",
    "qk_norm_rope_attention",
    "varlen_attention",
]

Output = Tensor | tuple[Tensor, Tensor]


def _outputs(
    op: str, q: Tensor, width: Sequence[int], out: Output | None, return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    shape = (*q.shape[:-1], *width)
    if return_lse:
        values, lse = results(op, out, 2)
        return result(values, q, shape), result(lse, q, q.shape[:-1], torch.float32)
    if isinstance(out, tuple):
        raise ValueError(f"{op}: out must be one tensor without return_lse, got a tuple")
    return result(out, q, shape), None


def paged_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    kv_starts: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    return_lse: bool = False,
    out: Output | None = None,
) -> Any:
    """Prefill, chunked prefill and decode over a paged cache, mixed in one call.

    Returns a tensor like `q`; with `return_lse`, also the float32 natural log of each softmax's
    denominator, [num_tokens, num_heads]. A query that sees nothing gives zeros and `-inf`. With
    16-bit inputs, probabilities may be rounded to that dtype.

    Args:
        q: [num_tokens, num_heads, head_dim]. A sequence's queries are its last positions.
        key_cache: [num_blocks, block_size, num_kv_heads, head_dim], with any strides on the first
            three dimensions; `value_cache` likewise. The dtype of `q`, or float8_e4m3fn.
        block_table: [num_seqs, max_blocks].
        seq_lens: [num_seqs], the cached tokens, including the queries' own.
        cu_seqlens_q: [num_seqs + 1], where each sequence's queries start. Without it, each has one.
        scale: Multiplies q·k; `head_dim ** -0.5` by default.
        causal: A query at position i sees only keys j <= i.
        window: It sees only keys with |i - j| < window.
        kv_starts: [num_seqs]. It sees only keys j >= kv_starts[sequence], for left padding.
        softcap: A logit s becomes `softcap * tanh(s / softcap)`.
        alibi_slopes: [num_heads]. After that, a logit loses `slope * |i - j|`.
        sinks: [num_heads], one more logit, whose value is zero. It counts in the LSE.
        k_scale: float32, one element or one per KV head, multiplying an e4m3 cache; `v_scale` too.
    """
    values, lse = _outputs("paged_attention", q, q.shape[-1:], out, return_lse)
    operands = (rows(q), rows(key_cache), rows(value_cache), block_table, seq_lens, cu_seqlens_q)
    options = (scale, causal, window, kv_starts, softcap, alibi_slopes, sinks, k_scale, v_scale)
    ops.paged_attention(values, lse, *operands, *options)
    return (values, lse) if return_lse else values


def mla_attention(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    scale: float,
    value_dim: int = 512,
    causal: bool = True,
    return_lse: bool = False,
    out: Output | None = None,
) -> Any:
    """Absorbed multi-head latent attention: `paged_attention` where all heads see one latent.

    Returns [num_tokens, num_heads, value_dim].

    Args:
        q: [num_tokens, num_heads, width], with a width of up to 576.
        cache: [num_blocks, block_size, width], whose rows are the keys. The dtype of `q`, or
            float8_e4m3fn without a scale.
        scale: Multiplies q·k. It follows the heads' size before absorbing, so it has no default.
        value_dim: A value is so many channels from the start of its key, up to 512.
    """
    width = [min(max(value_dim, 0), 512)]
    values, lse = _outputs("mla_attention", q, width, out, return_lse)
    operands = (rows(q), rows(cache), block_table, seq_lens, cu_seqlens_q)
    ops.mla_attention(values, lse, *operands, scale, value_dim, causal)
    return (values, lse) if return_lse else values


def qk_norm_rope_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    v_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    is_neox: bool = True,
    position_axes: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    gate: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """All that lies between an attention layer's projections: `qk_norm_rope_cache`, causal
    `paged_attention` and `sigmoid_gate`. A small decode is one launch on Hopper.

    Arguments are those of the first two, and:

    Args:
        query: [num_tokens, heads, head_dim]; `key` and `value` likewise.
        slot_mapping: A token's slot is negative, or the place that `block_table` gives it, which no
            other sequence of the call may see.
        gate: Like `query`. The result is multiplied by its sigmoid.
    """
    out = result(out, query)
    tensors = (rows(query), rows(key), rows(value), positions, rows(cos_sin_cache))
    cache = (key_cache, value_cache, slot_mapping, block_table, seq_lens, cu_seqlens_q)
    norm = (rows(q_weight), rows(k_weight), eps, weight_offset)
    options = (is_neox, position_axes, k_scale, v_scale, rows(gate), scale, window, softcap, sinks)
    ops.qk_norm_rope_attention(out, *tensors, *cache, *norm, *options, rows(v_weight))
    return out


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    kv_starts: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    return_lse: bool = False,
    out: Output | None = None,
) -> Any:
    """`paged_attention` over packed `k` and `v`, each [total_keys, num_kv_heads, head_dim].

    `cu_seqlens_k` [num_seqs + 1] says where each sequence's keys start. The heads of `v`, and so of
    the result, may have a size of their own.
    """
    values, lse = _outputs("varlen_attention", q, v.shape[-1:], out, return_lse)
    options = (scale, causal, window, kv_starts, softcap, alibi_slopes, sinks, k_scale, v_scale)
    ops.varlen_attention(
        values, lse, rows(q), rows(k), rows(v), cu_seqlens_q, cu_seqlens_k, *options
    )
    return (values, lse) if return_lse else values


def merge_attention_states(
    out_a: Tensor,
    lse_a: Tensor,
    out_b: Tensor,
    lse_b: Tensor,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Join attention over two disjoint sets of keys. Return the result and its LSE.

    A part whose LSE is `-inf`, or `+inf` as FlashAttention-2 writes it, is empty and is not looked
    at. Give `sinks` to only one of the two parts.
    """
    values, lse = results("merge_attention_states", out, 2)
    values, lse = result(values, out_a), result(lse, lse_a)
    ops.merge_attention_states(values, lse, rows(out_a), lse_a, rows(out_b), lse_b)
    return values, lse
