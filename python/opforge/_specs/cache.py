"""RoPE, and writes and copies in the paged cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge._checks.compare import F32, Expected, Results
from opforge._checks.samples import Arguments, Samples
from opforge._checks.spec import Case, Spec, eager, size_of
from opforge._specs.norm import eager_rms_norm, rms_norm


def rotary_embedding_inputs(
    s: Samples,
    num_tokens: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    rot: int | None = None,
    axes: int = 0,
    fp32_table: bool = True,
    **options: Any,
) -> Arguments:
    half, max_position = (rot or head_dim) // 2, 512
    frequencies = 1e4 ** -(torch.arange(half, device=s.device) / half)
    angles = torch.arange(max_position, device=s.device)[:, None] * frequencies
    table = torch.cat((angles.cos(), angles.sin()), dim=1)
    return {
        "positions": s.integers(max_position, *([axes] if axes else []), num_tokens),
        "query": s.normal(num_tokens, num_heads * head_dim),
        "key": s.normal(num_tokens, num_kv_heads, head_dim) if num_kv_heads else None,
        "head_dim": head_dim,
        "cos_sin_cache": table if fp32_table else table.to(s.dtype),
        "position_axes": s.integers(axes, half) if axes else None,
        **options,
    }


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


def _eager_rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_dim: int, cos_sin_cache: Tensor, **_: None
) -> list[Tensor]:
    cos, sin = cos_sin_cache[positions, None].to(query.dtype).chunk(2, dim=-1)
    turned = []
    for x in (query, key):
        half = cos.shape[-1]
        a, b, rest = x.view(len(x), -1, head_dim).tensor_split([half, 2 * half], dim=-1)
        turned.append(torch.cat((a * cos - b * sin, b * cos + a * sin, rest), dim=-1).view_as(x))
    return turned


def _reshape_paged_cache_inputs(
    s: Samples,
    num_tokens: int,
    num_kv_heads: int,
    head_dim: int,
    block_size: int = 16,
    e4m3: bool = False,
    **options: Any,
) -> Arguments:
    num_blocks = num_tokens // block_size + 3
    arguments = {"slot_mapping": s.distinct(num_blocks * block_size, num_tokens)}
    for name in ("key", "value"):
        arguments[name] = s.normal(num_tokens, num_kv_heads, head_dim)
        cache = s.normal(num_blocks, block_size, num_kv_heads, head_dim)
        arguments[f"{name}_cache"] = cache.to(torch.float8_e4m3fn) if e4m3 else cache
    if e4m3:
        arguments["k_scale"] = torch.full((1,), 0.004, device=s.device)
        arguments["v_scale"] = s.normal(num_kv_heads, dtype=torch.float32).exp()
    return {**arguments, **options}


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


def _eager_reshape_paged_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> list[Tensor]:
    key_cache.flatten(0, 1).index_copy_(0, slot_mapping, key)
    value_cache.flatten(0, 1).index_copy_(0, slot_mapping, value)
    return [key_cache, value_cache]


def _qk_norm_rope_cache_inputs(
    s: Samples,
    num_tokens: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    e4m3: bool = False,
    value_dim: int = 0,
    **options: Any,
) -> Arguments:
    """With a `value_dim`, values have that size and a norm."""
    weights = {"q_weight": s.normal(head_dim), "k_weight": s.normal(head_dim)}
    rope = rotary_embedding_inputs(s, num_tokens, num_heads, num_kv_heads, head_dim, **options)
    del rope["head_dim"]
    cache = _reshape_paged_cache_inputs(s, num_tokens, num_kv_heads, head_dim, e4m3=e4m3)
    if value_dim:
        values = _reshape_paged_cache_inputs(s, num_tokens, num_kv_heads, value_dim, e4m3=e4m3)
        cache |= {name: values[name] for name in ("value", "value_cache")}
        weights["v_weight"] = s.normal(value_dim)
    return {**weights, **cache, **rope}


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
    v_weight: Tensor | None = None,
) -> Results:
    num_blocks, block_size, _, head_dim = key_cache.shape
    valid = (slot_mapping >= 0) & (slot_mapping < num_blocks * block_size)
    slots = slot_mapping[valid].long()

    def by_head(x: Tensor, weight: Tensor | None, size: int = head_dim) -> Tensor:
        x = torch.unflatten(x.flatten(1), 1, (-1, size))
        return x if weight is None else rms_norm(x, weight, eps, weight_offset)[0].value

    def written(x: Tensor, slack: Tensor, cache: Tensor, scale: Tensor | None) -> Expected:
        if cache.dtype == torch.float8_e4m3fn:
            divisor = 1 if scale is None else scale.reshape(-1, 1)
            x, slack = (x / divisor).clamp(-448, 448), slack / divisor
        whole, place = cache.double().clone(), (slots // block_size, slots % block_size)
        slacks = torch.zeros_like(whole)
        whole[place], slacks[place] = x[valid], slack[valid]
        return Expected(whole, slacks)

    normed = by_head(query, q_weight), by_head(key, k_weight)
    turned = rotary_embedding(positions, *normed, head_dim, cos_sin_cache, is_neox, position_axes)
    # The norm's 16 roundings pass through the turn like its own 2.
    (q, q_slack), (k, k_slack) = ((x, 9 * (slack + 2 * F32 * x.abs())) for x, slack, *_ in turned)
    q, q_slack = (x.where(valid[:, None, None], 0).view(query.shape) for x in (q, q_slack))
    v = by_head(value, v_weight, value_cache.shape[3])
    if v_weight is None:
        [values] = reshape_paged_cache(v, None, value_cache, None, slot_mapping, v_scale)
    else:
        values = written(v, 18 * F32 * v.abs(), value_cache, v_scale)
    return [Expected(q, q_slack), written(k, k_slack, key_cache, k_scale), values]


def eager_qk_norm_rope_cache(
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
        eager_rms_norm(query.view(len(query), -1, len(q_weight)), q_weight),
        eager_rms_norm(key, k_weight),
    )
    q, k = _eager_rotary_embedding(positions, *normed, len(q_weight), cos_sin_cache)
    return [q.view_as(query), *_eager_reshape_paged_cache(k, **cache)]


def _block_copy_inputs(
    s: Samples, num_pairs: int, num_layers: int, *block: int, **options: Any
) -> Arguments:
    num_blocks = 2 * num_pairs + 1
    blocks = s.distinct(num_blocks, num_blocks)
    sources = blocks[num_pairs:][s.integers(num_pairs + 1, num_pairs)]
    return {
        "key_caches": [s.normal(num_blocks, *block) for _ in range(num_layers)],
        "value_caches": [s.normal(num_blocks, *block) for _ in range(num_layers)],
        "block_mapping": torch.stack((sources, blocks[:num_pairs]), dim=1),
        **options,
    }


def block_copy(
    key_caches: Sequence[Tensor], value_caches: Sequence[Tensor] | None, block_mapping: Tensor
) -> Results:
    pools = [pool.clone() for pool in (*key_caches, *(value_caches or ()))]
    for source, destination in block_mapping.tolist():
        for pool in pools:
            if 0 <= source < len(pool) and 0 <= destination < len(pool):
                pool[destination] = pool[source]
    return [Expected(pool) for pool in pools]


def _eager_block_copy(
    key_caches: list[Tensor], value_caches: list[Tensor], block_mapping: Tensor
) -> list[Tensor]:
    sources, destinations = block_mapping.unbind(1)
    pools = key_caches + value_caches
    return [pool.index_copy_(0, destinations, pool.index_select(0, sources)) for pool in pools]


def _block_copy_bytes(a: Arguments, pools: list[Tensor]) -> int:
    return len(a["block_mapping"].unique()) * size_of([pool[0] for pool in pools])


SPECS = [
    Spec(
        "rotary_embedding",
        inputs=rotary_embedding_inputs,
        reference=rotary_embedding,
        cases=[
            Case(6, 4, 2, 128, rot=64),
            Case(33, 7, 1, 64, is_neox=False, fp32_table=False),
            Case(5, 3, 0, 50, rot=38, is_neox=False),
            Case(9, 4, 2, 256, rot=64, axes=3),
            Case(9, 4, 2, 24, axes=3, is_neox=False),
        ],
        peers=eager(_eager_rotary_embedding),
        cpu_rows=[Case(512, 32, 8, 128)],
        gpu_rows=[Case(16384, 32, 8, 128)],
        changes=("query", "key"),
        returns=False,
    ),
    Spec(
        "reshape_paged_cache",
        inputs=_reshape_paged_cache_inputs,
        reference=reshape_paged_cache,
        cases=[
            Case(6, 2, 64),
            Case(40, 3, 128, e4m3=True),
            Case(40, 3, 21, block_size=5, e4m3=True),
            Case(19, 1, 20, block_size=1, value=None, value_cache=None),
        ],
        peers=eager(_eager_reshape_paged_cache),
        cpu_rows=[Case(512, 8, 128)],
        gpu_rows=[Case(16384, 8, 128)],
        changes=("key_cache", "value_cache"),
        returns=False,
        bytes_moved=lambda a, _: 2 * size_of([a["key"], a["value"]]),
    ),
    Spec(
        "qk_norm_rope_cache",
        inputs=_qk_norm_rope_cache_inputs,
        reference=qk_norm_rope_cache,
        cases=[
            Case(6, 4, 2, 128, rot=64),
            Case(19, 4, 2, 256, rot=64, axes=3, weight_offset=1.0, e4m3=True),
            Case(33, 7, 1, 64, is_neox=False, fp32_table=False, q_weight=None),
            Case(5, 3, 3, 50, rot=38, is_neox=False, k_weight=None, e4m3=True),
            Case(5, 2, 1, 600, rot=62, eps=0.1),
            Case(9, 2, 1, 512, fp32_table=False),
            Case(701, 7, 1, 32, rot=16),
            Case(7, 5, 1, 64, is_neox=False, value_dim=512, q_weight=None, k_weight=None),
            Case(5, 2, 2, 50, value_dim=19, e4m3=True, weight_offset=1.0),
            Case(330, 13, 3, 256, rot=64, axes=3, value_dim=128, e4m3=True),
            Case(480, 9, 1, 64, is_neox=False, value_dim=512),
            Case(900, 5, 1, 512, rot=480),
        ],
        peers=eager(eager_qk_norm_rope_cache),
        cpu_rows=[Case(512, 16, 2, 256, rot=64)],
        gpu_rows=[Case(16384, 16, 2, 256, rot=64)],
        changes=("key_cache", "value_cache"),
        bytes_moved=lambda a, _: 2 * size_of([a["query"], a["key"], a["value"]]),
    ),
    Spec(
        "block_copy",
        inputs=_block_copy_inputs,
        reference=block_copy,
        cases=[Case(6, 2, 4, 2, 32), Case(3, 1, 5, 3, value_caches=None), Case(2, 180, 8)],
        peers=eager(_eager_block_copy),
        cpu_rows=[Case(4, 32, 16, 8, 128)],
        gpu_rows=[Case(128, 32, 16, 8, 128)],
        changes=("key_caches", "value_caches"),
        returns=False,
        bytes_moved=_block_copy_bytes,
    ),
]
