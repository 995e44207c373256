"""The float64 references of attention."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from opforge._checks.compare import F32, Expected, Results, bits, rounding_error, sum_slack

# The most logits that are held at once.
_LOGITS = 2**25


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first_position: int,
    kv_start: int,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Iterator[Tensor]:
    """Some queries of one sequence. Yields the result, the LSE, and the slack of each."""
    dtype, (num_queries, _, head_dim), num_kv_heads = q.dtype, q.shape, k.shape[1]
    distance = torch.arange(num_queries, device=q.device)[:, None] + first_position
    distance = distance - (keys := torch.arange(len(k), device=q.device))
    visible = (
        (keys >= kv_start)
        & (distance.abs() < (window or math.inf))
        & (distance >= (0 if causal else -math.inf))
    )
    used = visible.any(0)
    visible, distance = visible[:, used], distance[:, used]

    def by_head(x: Tensor) -> Tensor:
        return x.double().reshape(num_kv_heads, -1, 1, 1)

    # [kv head, head of its group, query or key, channel]
    q = q.double().unflatten(1, (num_kv_heads, -1)).permute(1, 2, 0, 3)
    q = q * (head_dim**-0.5 if scale is None else scale)
    k, v = (x[used].transpose(0, 1) for x in (k, v))

    def product(a: Tensor, b: Tensor) -> Tensor:
        return torch.unflatten(a.flatten(1, 2) @ b, 1, (q.shape[1], num_queries))

    logits, error = product(q, k.mT), sum_slack(product(q.abs(), k.abs().mT), head_dim)
    if softcap is not None:
        error += 8 * F32 * (8 * logits.abs()).clamp(max=softcap)
        logits = softcap * (logits / softcap).tanh()
    if alibi_slopes is not None:
        logits = logits - by_head(alibi_slopes) * distance.abs()
    error += F32 * (16 + 4 * logits.abs())
    sink = logits.new_full((*logits.shape[:-1], 1), -math.inf)
    logits = torch.cat(
        (
            logits.masked_fill(~visible, -math.inf),
            sink if sinks is None else by_head(sinks).expand_as(sink),
        ),
        -1,
    )
    lse = logits.logsumexp(-1, keepdim=True)
    p = (logits - lse.nan_to_num(neginf=0)).exp()
    largest, p = p.amax(-1, keepdim=True), p[..., :-1]
    out = product(p, v)

    lse_slack = (p * error).sum(-1, keepdim=True) + F32 * (
        8 + math.sqrt(k.shape[1]) + 4 * lse.abs().nan_to_num(posinf=0)
    )
    slack = (
        product(p * error, v.abs())
        + lse_slack * out.abs()
        + sum_slack(product(p, v.abs()), k.shape[1])
    )
    # Weights, relative to the largest, round independently: seven deviations, as in fused_moe.
    rounding = rounding_error(p / largest.clamp(min=1e-300), dtype) * largest * visible
    slack += 4 * product(rounding.square(), v.square()).sqrt()
    for x in (out, lse, slack, lse_slack):
        yield x.permute(2, 0, 1, 3).flatten(1, 2)


def _attention(
    q: Tensor,
    cu_seqlens_q: list[int],
    keys_of: Callable[[int], tuple[Tensor, ...]],
    kv_starts: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Results:
    out, slack = (torch.zeros_like(q, dtype=torch.float64) for _ in range(2))
    lse, lse_slack = (torch.full_like(out[..., :1], value) for value in (-math.inf, 0))
    for index, (begin, end) in enumerate(pairwise(cu_seqlens_q)):
        k, v = (
            x if scale is None else x * scale.reshape(-1, 1)
            for x, scale in zip(keys_of(index), (k_scale, v_scale), strict=True)
        )
        kv_start = 0 if kv_starts is None else int(kv_starts[index])
        step = max(_LOGITS // (q.shape[1] * (len(k) + 1)), 1)
        for first in range(begin, end, step):
            rows = slice(first, min(first + step, end))
            parts = _attend(q[rows], k, v, len(k) - (end - first), kv_start, **options)
            out[rows], lse[rows], slack[rows], lse_slack[rows] = parts
    return [Expected(out, slack), Expected(lse[..., 0], lse_slack[..., 0])][: 1 + return_lse]


def paged_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    **options: Any,
) -> Results:
    def keys_of(index: int) -> tuple[Tensor, ...]:
        length = max(int(seq_lens[index]), 0)
        blocks = block_table[index, : math.ceil(length / key_cache.shape[1])].long()
        exists = (blocks >= 0) & (blocks < len(key_cache))
        return tuple(
            bits(cache)[blocks * exists]  # PyTorch 2.1 cannot index e4m3.
            .view(cache.dtype)
            .double()
            .where(exists[:, None, None, None], 0)
            .flatten(0, 1)[:length]
            for cache in (key_cache, value_cache)
        )

    offsets = list(range(len(q) + 1)) if cu_seqlens_q is None else cu_seqlens_q.tolist()
    return _attention(q, offsets, keys_of, **options)


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, **options: Any
) -> Results:
    offsets = cu_seqlens_k.tolist()

    def keys_of(index: int) -> tuple[Tensor, ...]:
        return tuple(x[offsets[index] : offsets[index + 1]].double() for x in (k, v))

    return _attention(q, cu_seqlens_q.tolist(), keys_of, **options)


def merge_attention_states(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> Results:
    parts = torch.stack((lse_a, lse_b)).double()
    parts = parts.masked_fill(parts.isposinf(), -math.inf)
    lse = parts.logsumexp(0)
    shares = (parts - lse.nan_to_num(neginf=0)).exp()[..., None]
    terms = (torch.stack((out_a, out_b)).double() * shares).where(shares > 0, 0)
    slack = F32 * (terms.abs() * (8 - shares.log().nan_to_num(neginf=0))).sum(0)
    return [
        Expected(terms.sum(0), slack),
        Expected(lse, F32 * (4 + lse.abs().nan_to_num(posinf=0))),
    ]
