"""Positions and the paged cache. These operators work in place."""

from collections.abc import Sequence

from torch import Tensor

from opforge._native import ops
from opforge._ops.tensors import result, rows

__all__ = ["block_copy", "qk_norm_rope_cache", "reshape_paged_cache", "rotary_embedding"]


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_dim: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    *,
    position_axes: Tensor | None = None,
) -> None:
    """Rotate `query` and `key` in place.

    Args:
        positions: [num_tokens], or [axes, num_tokens]. A negative one turns nothing.
        query: [num_tokens, heads * head_dim] or [num_tokens, heads, head_dim]; `key` likewise.
        cos_sin_cache: [max_position, rot], cosines then sines. The first `rot` channels turn.
        is_neox: Pair channel i with i + rot/2, instead of 2i with 2i + 1.
        position_axes: [rot/2], the axis of `positions` that each frequency follows.
    """
    ops.rotary_embedding(
        positions, query, key, head_dim, rows(cos_sin_cache), is_neox, position_axes
    )


def reshape_paged_cache(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slot_mapping: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Write each token's key and value to block `slot // block_size`, row `slot % block_size`.

    Args:
        key: [num_tokens, num_kv_heads, head_dim]; `value` likewise.
        key_cache: [num_blocks, block_size, num_kv_heads, head_dim], with any strides on the first
            three dimensions; `value_cache` likewise. The dtype of `key`, or float8_e4m3fn.
        slot_mapping: [num_tokens]. A negative slot is skipped.
        k_scale: float32, one element or one per head. An e4m3 cache stores `key / k_scale`,
            saturating; `v_scale` likewise.
    """
    ops.reshape_paged_cache(
        rows(key), rows(value), key_cache, value_cache, slot_mapping, k_scale, v_scale
    )


def qk_norm_rope_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    is_neox: bool = True,
    position_axes: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    out: Tensor | None = None,
    v_weight: Tensor | None = None,
) -> Tensor:
    """`rms_norm` of each head, `rotary_embedding` and `reshape_paged_cache`, in one launch.

    Returns the new query, or zeros for a token whose slot is negative. Only the caches change.
    Arguments are those of the three operators, and:

    Args:
        query: [num_tokens, heads, head_dim] or [num_tokens, heads * head_dim]; `key` and `value`
            likewise. For Qwen3.5, whose heads are [query, gate], pass a view of the first halves.
        q_weight: [head_dim]. Without it the queries get no norm; `k_weight` and `v_weight`
            likewise. Values and their cache may have a head size of their own, as MLA's latent has.
    """
    out = result(out, query)
    tensors = (rows(query), rows(key), rows(value), positions, rows(cos_sin_cache))
    caches = (key_cache, value_cache, slot_mapping)
    norm = (rows(q_weight), rows(k_weight), eps, weight_offset)
    options = (is_neox, position_axes, k_scale, v_scale, rows(v_weight))
    ops.qk_norm_rope_cache(out, *tensors, *caches, *norm, *options)
    return out


def block_copy(
    key_caches: Sequence[Tensor], value_caches: Sequence[Tensor] | None, block_mapping: Tensor
) -> None:
    """Copy `pool[source]` to `pool[destination]` in every pool, for each row of `block_mapping`.

    Any pool that is indexed by its first dimension works. `block_mapping` is [n, 2]; a source may
    repeat, and a row with a negative index is skipped.
    """
    for name, pools in (("key_caches", key_caches), ("value_caches", value_caches)):
        if isinstance(pools, Tensor):
            raise ValueError(f"block_copy: {name} must be a list of tensors, got one tensor")
    ops.block_copy(list(key_caches), list(value_caches or ()), block_mapping)
