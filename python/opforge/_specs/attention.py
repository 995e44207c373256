"""Attention. PyTorch's peers get their keys unpaged for free."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opforge._checks.compare import (
    F32,
    Expected,
    Results,
    bits,
    rounding_error,
    sum_slack,
)
from opforge._checks.samples import Arguments, Samples, offsets
from opforge._checks.spec import Call, Case, Peer, Row, Spec, eager, size_of

# The most logits that are held at once.
_LOGITS = 2**25


def _attention_inputs(
    s: Samples,
    num_seqs: int,
    num_heads: int,
    head_dim: int,
    kv_len: int,
    q_len: int = 1,
    ragged: bool = False,
    extras: bool = False,
    **options: Any,
) -> tuple[Arguments, Tensor]:
    """All but the keys and values, and the sequences' lengths.

    If ragged, two tokens belong to no sequence, and some sequences have more queries than keys.
    """
    q_lens = s.lengths(num_seqs, q_len, ragged)
    padding = 2 if ragged and q_len > 1 and num_seqs else 0
    options["q"] = s.normal(int(q_lens.sum()) + padding, num_heads, head_dim)
    options["cu_seqlens_q"] = offsets(q_lens)
    if extras:
        options["kv_starts"] = s.integers(kv_len // 2, num_seqs).int()
        options["alibi_slopes"] = s.normal(num_heads, dtype=torch.float32).abs() / 50
        options["sinks"] = s.normal(num_heads)
    return options, s.lengths(num_seqs, kv_len, ragged)


def _keys_and_values(s: Samples, names: tuple[str, str], e4m3: bool, *shape: int) -> Arguments:
    if not e4m3 or s.dtype == torch.float32:
        return {name: s.normal(*shape) for name in names}
    return {
        **{name: s.normal(*shape, deviation=20).to(torch.float8_e4m3fn) for name in names},
        "k_scale": s.normal(shape[-2], dtype=torch.float32).sigmoid() / 10,
        "v_scale": torch.full((1,), 0.07, device=s.device),
    }


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first_position: int,
    kv_start: int,
    errors: tuple[Tensor, Tensor] | None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    copies: int = 1,
) -> Iterator[Tensor]:
    """Some queries of one sequence. Yields the result, the LSE, and the slack of each. `errors`
    bounds how far the operator's own q and k may be from these. A key may have `copies`, each with
    the same value."""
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

    def as_queries(x: Tensor) -> Tensor:
        """[kv head, head of its group, query, channel]"""
        x = torch.unflatten(x.double(), 1, (num_kv_heads, -1)).permute(1, 2, 0, 3)
        return x * (head_dim**-0.5 if scale is None else scale)

    q, k, v = as_queries(q), k[used].transpose(0, 1), v[used].transpose(0, 1)

    def product(a: Tensor, b: Tensor) -> Tensor:
        return torch.unflatten(a.flatten(1, 2) @ b, 1, (q.shape[1], num_queries))

    logits, error = product(q, k.mT), sum_slack(product(q.abs(), k.abs().mT), head_dim)
    if errors is not None:
        q_error, k_error = as_queries(errors[0]).abs(), errors[1][used].transpose(0, 1)
        error += product(q_error, (k.abs() + k_error).mT) + product(q.abs(), k_error.mT)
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
    # Copies round alike, so their errors add up in full.
    rounding = rounding_error(p / largest.clamp(min=1e-300), dtype) * largest * visible
    slack += 4 * (copies * product(rounding.square(), v.square())).sqrt()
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
    q_error: Tensor | None = None,
    value_dim: int | None = None,
    **options: Any,
) -> Results:
    """With `q_error`, `keys_of` also gives that of the keys."""
    out, slack = (
        q.new_zeros((*q.shape[:2], value_dim or q.shape[2]), dtype=torch.float64) for _ in range(2)
    )
    lse, lse_slack = (torch.full_like(out[..., :1], value) for value in (-math.inf, 0))
    for index, (begin, end) in enumerate(pairwise(cu_seqlens_q)):
        k, v, *k_error = (
            x if scale is None else x * scale.reshape(-1, 1)
            for x, scale in zip(keys_of(index), (k_scale, v_scale, k_scale), strict=False)
        )
        kv_start = 0 if kv_starts is None else int(kv_starts[index])
        step = max(_LOGITS // (q.shape[1] * (len(k) + 1)), 1)
        for first in range(begin, end, step):
            rows = slice(first, min(first + step, end))
            errors = None if q_error is None else (q_error[rows], k_error[0])
            parts = _attend(q[rows], k, v, len(k) - (end - first), kv_start, errors, **options)
            out[rows], lse[rows], slack[rows], lse_slack[rows] = parts
    return [Expected(out, slack), Expected(lse[..., 0], lse_slack[..., 0])][: 1 + return_lse]


def paged_attention_inputs(
    s: Samples,
    num_seqs: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    kv_len: int,
    block_size: int = 16,
    e4m3: bool = False,
    longest: int = 0,
    **options: Any,
) -> Arguments:
    """Blocks are shuffled, and unused entries are -1. `longest` replaces the greatest length."""
    arguments, seq_lens = _attention_inputs(s, num_seqs, num_heads, head_dim, kv_len, **options)
    if options.get("q_len", 1) == 1:
        arguments["cu_seqlens_q"] = None
    if longest:
        seq_lens[seq_lens.argmax()] = longest
    counts = (seq_lens + block_size - 1) // block_size
    used = torch.arange(max(counts.tolist(), default=0), device=s.device) < counts[:, None]
    shape = (int(counts.sum()) + 1, block_size, num_kv_heads, head_dim)
    table = torch.full_like(used, -1, dtype=torch.int32)
    return {
        **arguments,
        **_keys_and_values(s, ("key_cache", "value_cache"), e4m3, *shape),
        "block_table": table.masked_scatter(used, s.distinct(shape[0], shape[0]).int()),
        "seq_lens": seq_lens.int(),
    }


def paged_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    key_errors: tuple[Tensor, ...] = (),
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
            for cache in (key_cache, value_cache, *key_errors)
        )

    offsets = list(range(len(q) + 1)) if cu_seqlens_q is None else cu_seqlens_q.tolist()
    return _attention(q, offsets, keys_of, **options)


def _varlen_attention_inputs(
    s: Samples,
    num_seqs: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    kv_len: int,
    e4m3: bool = False,
    value_dim: int = 0,
    **options: Any,
) -> Arguments:
    arguments, lengths = _attention_inputs(s, num_seqs, num_heads, head_dim, kv_len, **options)
    packed = _keys_and_values(s, ("k", "v"), e4m3, int(lengths.sum()), num_kv_heads, head_dim)
    if value_dim:
        packed["v"] = _keys_and_values(s, ("k", "v"), e4m3, *packed["v"].shape[:2], value_dim)["v"]
    return {**arguments, **packed, "cu_seqlens_k": offsets(lengths)}


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, **options: Any
) -> Results:
    offsets = cu_seqlens_k.tolist()

    def keys_of(index: int) -> tuple[Tensor, ...]:
        return tuple(x[offsets[index] : offsets[index + 1]].double() for x in (k, v))

    return _attention(q, cu_seqlens_q.tolist(), keys_of, value_dim=v.shape[2], **options)


def _merge_attention_states_inputs(s: Samples, *shape: int) -> Arguments:
    lse = partial(s.normal, *shape[:-1], deviation=3, dtype=torch.float32)
    return {
        "out_a": s.normal(*shape),
        "lse_a": lse(),
        "out_b": s.normal(*shape),
        "lse_b": lse(),
    }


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


def _eager_merge_attention_states(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    share = (lse_b - lse_a).sigmoid()[..., None].to(out_a.dtype)
    return out_a.lerp(out_b, share), lse_a.logaddexp(lse_b)


def _sdpa(backend: str, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Call:
    """For packed sequences of one length, whose queries are their last positions."""
    from torch.nn.attention import SDPBackend, sdpa_kernel  # Old releases lack this peer.
    from torch.nn.attention.bias import causal_lower_right

    if len(lengths.unique()) > 1:
        raise RuntimeError("it takes no ragged batch")
    q, k, v = (x.unflatten(0, (len(lengths), -1)).transpose(1, 2) for x in (q, k, v))
    # cuDNN and the CPU prefer each head's keys together.
    k, v = k.contiguous(), v.contiguous()

    queries, keys = q.shape[2], k.shape[2]
    mask: dict[str, Any] = {"is_causal": queries > 1}
    if 1 < queries < keys:
        mask = {"attn_mask": causal_lower_right(queries, keys)}

    def call() -> Tensor:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            out = F.scaled_dot_product_attention(q, k, v, **mask, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)

    return call


def _varlen(backend: str, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_k: Tensor, **_: Any) -> Call:
    return _sdpa(backend, q, k, v, cu_seqlens_k.diff())


def _paged(
    backend: str,
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None,
    **options: Any,
) -> Call:
    if options:
        raise RuntimeError(f"it takes no {', '.join(options)}")
    length = int(seq_lens.min())
    blocks = block_table[:, : -(-length // key_cache.shape[1])].long()
    k, v = (
        cache[blocks].flatten(1, 2)[:, :length].flatten(0, 1) for cache in (key_cache, value_cache)
    )
    return _sdpa(backend, q, k, v, seq_lens)


def _peers(prepare: Callable[..., Call], device: torch.device, _: bool) -> dict[str, Peer]:
    if device.type == "cpu":
        return {"SDPA": partial(prepare, "FLASH_ATTENTION")}
    return {
        "cuDNN": partial(prepare, "CUDNN_ATTENTION"),
        "FlashAttention": partial(prepare, "FLASH_ATTENTION"),
    }


def _lengths(a: Arguments) -> tuple[Tensor, Tensor, int]:
    """Each sequence's queries and keys, and the most keys that one query sees."""
    kv_lens = (a["seq_lens"] if "seq_lens" in a else a["cu_seqlens_k"].diff()).long()
    q_lens = torch.ones_like(kv_lens) if a["cu_seqlens_q"] is None else a["cu_seqlens_q"].diff()
    return q_lens.long(), kv_lens, a.get("window") or 2**31


def _paged_bytes(a: Arguments, outputs: list[Tensor]) -> int:
    q_lens, kv_lens, window = _lengths(a)
    num_keys = int(kv_lens.minimum(q_lens + window - 1).sum())
    return 2 * num_keys * size_of(a["key_cache"][0, 0]) + size_of([a["q"], outputs])


def count_operations(a: Arguments, outputs: list[Tensor]) -> int:
    q_lens, kv_lens, window = _lengths(a)

    def causal_pairs(length: Tensor) -> Tensor:
        band = length.clamp(max=window)
        return band * length - band * (band - 1) // 2

    pairs = causal_pairs(kv_lens) - causal_pairs(kv_lens - q_lens)
    return int(2 * pairs.sum() * (a["q"][0].numel() + outputs[0][0].numel()))


def attention_row(phase: str, head_dim: int, num_seqs: int, length: int) -> Row:
    heads = (16, 2) if head_dim >= 256 else (32, 8)
    case = Case(num_seqs, *heads, head_dim, length, q_len=1 if phase == "decode" else length)
    return Row(f"{phase}/{head_dim}/{num_seqs}/{length}", "paged_attention", case)


def extend_row(head_dim: int, num_seqs: int, length: int, queries: int) -> Row:
    """A few queries after a long context, as in speculation or after a cached prefix."""
    sizes = attention_row("decode", head_dim, num_seqs, length).case.sizes
    name = f"extend/{head_dim}/{num_seqs}/{length}/{queries}"
    return Row(name, "paged_attention", Case(*sizes, q_len=queries))


_ATTENTION = [
    Case(4, 7, 1, 128, 400, q_len=90, ragged=True, window=150, softcap=2.0, return_lse=True),
    Case(3, 16, 1, 256, 300, q_len=20, ragged=True, extras=True),
    Case(3, 3, 3, 80, 280, q_len=140, ragged=True, causal=False, window=77, extras=True),
    Case(3, 6, 2, 21, 70, q_len=30, ragged=True, causal=False, scale=-0.3),
    Case(4, 4, 2, 200, 200, q_len=40, ragged=True, e4m3=True, return_lse=True),
    Case(3, 6, 2, 200, 300, q_len=20, ragged=True, window=99, softcap=2.0, e4m3=True),
    Case(3, 5, 1, 96, 300, q_len=9, ragged=True, causal=False, window=50, extras=True),
    Case(1, 8, 2, 256, 300, q_len=170, return_lse=True),
    Case(3, 8, 1, 200, 700, q_len=120, ragged=True, window=550, e4m3=True),
    Case(1, 16, 2, 256, 1500, q_len=5, return_lse=True),
    Case(5, 6, 2, 72, 2500, q_len=50, ragged=True, window=1700, extras=True, return_lse=True),
    Case(3, 6, 2, 512, 300, q_len=20, ragged=True, window=150, extras=True, return_lse=True),
    Case(2, 8, 1, 328, 700, q_len=3, ragged=True, softcap=2.0, e4m3=True),
    Case(3, 22, 11, 80, 100, q_len=2, ragged=True, extras=True, return_lse=True),
]


SPECS = [
    Spec(
        "paged_attention",
        inputs=paged_attention_inputs,
        reference=paged_attention,
        cases=[
            Case(6, 4, 2, 64, 40, q_len=12, ragged=True, extras=True, return_lse=True),
            *_ATTENTION,
            Case(3, 8, 2, 128, 700),
            Case(5, 40, 2, 256, 300, ragged=True, block_size=5, window=100, return_lse=True),
            Case(5, 40, 2, 256, 300, ragged=True, block_size=5, window=200, return_lse=True),
            Case(37, 6, 2, 128, 150, ragged=True, extras=True),
            Case(37, 6, 2, 128, 250, ragged=True, extras=True),
            Case(1, 2, 2, 64, 500, q_len=300, block_size=24),
            Case(2, 4, 2, 128, 600, q_len=200, block_size=256, e4m3=True),
            Case(6, 12, 1, 176, 700, ragged=True, e4m3=True, longest=20000),
            Case(5, 4, 2, 128, 700, ragged=True, e4m3=True, longest=12000),
            Case(2, 8, 2, 128, 600, q_len=150),
        ],
        peers=partial(_peers, _paged),
        cpu_rows=[
            attention_row("decode", 128, 1, 4096),
            attention_row("decode", 256, 8, 1024),
            attention_row("prefill", 128, 1, 512),
            attention_row("prefill", 256, 1, 512),
        ],
        gpu_rows=[
            attention_row("decode", 128, 1, 4096),
            attention_row("decode", 128, 64, 4096),
            attention_row("decode", 256, 1, 4096),
            attention_row("decode", 256, 1, 32768),
            attention_row("decode", 256, 64, 4096),
            attention_row("decode", 512, 64, 4096),
            Row("decode-fp8/256/64/4096", "paged_attention", Case(64, 16, 2, 256, 4096, e4m3=True)),
            # The same number of keys, evenly and as one sequence of 32,768 with 63 of 256.
            attention_row("decode", 128, 64, 764),
            Row(
                "decode/128/64/ragged", "paged_attention", Case(64, 32, 8, 128, 256, longest=32768)
            ),
            extend_row(256, 1, 32768, 5),
            extend_row(256, 1, 131072, 8),
            extend_row(128, 1, 32768, 9),
            attention_row("prefill", 128, 8, 1024),
            attention_row("prefill", 128, 1, 8192),
            attention_row("prefill", 256, 1, 8192),
        ],
        bytes_moved=_paged_bytes,
        operations=count_operations,
    ),
    Spec(
        "varlen_attention",
        inputs=_varlen_attention_inputs,
        reference=varlen_attention,
        cases=[
            Case(6, 4, 2, 64, 40, q_len=12, ragged=True, extras=True, return_lse=True),
            *_ATTENTION,
            Case(2, 8, 2, 128, 600, q_len=150),
            Case(3, 3, 3, 192, 300, q_len=70, ragged=True, value_dim=128, return_lse=True),
            Case(3, 4, 2, 64, 400, q_len=9, ragged=True, value_dim=264, e4m3=True),
            Case(2, 4, 2, 21, 50, q_len=9, value_dim=10),
        ],
        peers=partial(_peers, _varlen),
        cpu_rows=[Case(2, 32, 8, 128, 128, q_len=128)],
        gpu_rows=[
            Case(2, 32, 8, 128, 4096, q_len=4096),
            Case(2, 16, 16, 192, 4096, q_len=4096, value_dim=128),
        ],
        operations=count_operations,
    ),
    Spec(
        "merge_attention_states",
        inputs=_merge_attention_states_inputs,
        reference=merge_attention_states,
        cases=[Case(6, 4, 64), Case(33, 3, 21)],
        peers=eager(_eager_merge_attention_states),
        cpu_rows=[Case(512, 32, 128)],
        gpu_rows=[Case(16384, 32, 128)],
    ),
]
