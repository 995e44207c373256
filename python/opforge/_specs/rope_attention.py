"""All between an attention layer's projections, from the references of its parts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opforge._checks.compare import F32, Expected, Results, rounding_error
from opforge._checks.samples import Arguments, Samples
from opforge._checks.spec import Call, Case, Peer, Spec, size_of
from opforge._specs import attention, cache

_OF_ATTENTION = ("scale", "window", "softcap", "sinks")


def _inputs(
    s: Samples,
    num_seqs: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    kv_len: int,
    rope: dict[str, Any] | None = None,
    norms: str = "qk",
    gate: bool = False,
    sinks: bool = False,
    **options: Any,
) -> Arguments:
    sizes = (num_heads, num_kv_heads, head_dim)
    a = attention.paged_attention_inputs(s, num_seqs, *sizes, kv_len, **options)
    query, table, block_size = a.pop("q"), a["block_table"], a["key_cache"].shape[1]
    turned = cache.rotary_embedding_inputs(s, len(query), *sizes, **(rope or {}))
    del turned["head_dim"]

    tokens = torch.arange(len(query), device=s.device)
    ends = tokens + 1 if a["cu_seqlens_q"] is None else a["cu_seqlens_q"][1:].long()
    sequence = torch.searchsorted(ends, tokens, right=True)
    position = F.pad(a["seq_lens"] - ends, (0, 1), value=-len(query))[sequence] + tokens
    block = F.pad(table, (0, 1, 0, 1))[sequence, position.clamp(min=0) // block_size]
    return {
        **turned,
        "query": query,
        "value": s.normal(*turned["key"].shape),
        "slot_mapping": (block * block_size + position % block_size).where(position >= 0, -1),
        **a,
        **{f"{x}_weight": s.normal(head_dim) for x in norms},
        "gate": s.normal(*query.shape) if gate else None,
        "sinks": s.normal(num_heads) if sinks else None,
    }


def _rounded(expected: Expected, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """With its error, which only a value near the middle of two others has."""
    value, slack = expected.value, expected.slack + F32 * expected.value.abs()
    low, nearest, high = (x.float().to(dtype) for x in (value - slack, value, value + slack))
    return nearest, high.double() - low.double()


def qk_norm_rope_attention(
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    gate: Tensor | None = None,
    **a: Any,
) -> Results:
    options = {name: a.pop(name, None) for name in _OF_ATTENTION}
    options |= {name: a.get(name) for name in ("k_scale", "v_scale")}
    queries, keys, values = cache.qk_norm_rope_cache(**a)
    dtype = a["query"].dtype
    (q, q_error), (k, k_error) = _rounded(queries, dtype), _rounded(keys, a["key_cache"].dtype)
    batch = (block_table, seq_lens, cu_seqlens_q)
    v, v_error = (values.value, None) if a.get("v_weight") is None else _rounded(values, k.dtype)
    [(out, slack, *_)] = attention.paged_attention(
        q, k, v, *batch, (k_error,), q_error=q_error, **options
    )
    if v_error is not None:
        slack = slack + attention.paged_attention(q, k, v_error, *batch, **options)[0].value
    if gate is not None:
        slack = (
            slack + rounding_error(out.abs() + slack, dtype) + F32 * (8 + gate.abs()) * out.abs()
        )
        out, slack = (x * gate.double().sigmoid() for x in (out, slack))
    return [Expected(out, slack), keys, values]


def _eager(
    block_table: Tensor,
    seq_lens: Tensor,
    gate: Tensor | None,
    cu_seqlens_q: None,
    sinks: None,
    **a: Any,
) -> Call:
    """Attention reads an unpaged copy, in which the new keys already stand."""
    _, *caches = cache.eager_qk_norm_rope_cache(**a)
    blocks, length = block_table.long(), int(seq_lens.min())
    k, v = (x[blocks].flatten(1, 2)[:, :length].transpose(1, 2).contiguous() for x in caches)

    def call() -> list[Tensor]:
        q, *caches = cache.eager_qk_norm_rope_cache(**a)
        out = F.scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True)[:, :, 0]
        return [out if gate is None else out * gate.sigmoid(), *caches]

    return call


def _peers(*_: object) -> dict[str, Peer]:
    return {"eager": _eager}


def _bytes_moved(a: Arguments, outputs: list[Tensor]) -> int:
    tokens = [a[name] for name in ("query", "key", "value", "gate")]
    return 2 * int(a["seq_lens"].sum()) * size_of(a["key_cache"][0, 0]) + size_of(
        [tokens, outputs[0]]
    )


SPECS = [
    Spec(
        "qk_norm_rope_attention",
        inputs=_inputs,
        reference=qk_norm_rope_attention,
        cases=[
            Case(6, 4, 2, 64, 40, ragged=True, gate=True, sinks=True),
            Case(4, 6, 2, 80, 150, q_len=20, ragged=True, gate=True, window=70, softcap=2.0),
            Case(3, 4, 2, 128, 90, e4m3=True, norms=""),
            Case(5, 20, 1, 256, 500, ragged=True, rope={"rot": 64, "axes": 3}, weight_offset=1.0),
            Case(6, 7, 1, 128, 900, ragged=True, window=333, scale=-0.2, block_size=48),
            Case(2, 3, 3, 64, 2100, norms="", rope={"is_neox": False, "fp32_table": False}),
            Case(3, 8, 1, 128, 40, longest=9000, sinks=True, block_size=64),
            Case(1, 16, 2, 256, 1100, gate=True, rope={"rot": 64}),
            Case(3, 4, 2, 256, 300, norms="qkv", window=100, scale=0.1),
        ],
        peers=_peers,
        cpu_rows=[Case(1, 32, 8, 128, 1024)],
        gpu_rows=[
            Case(1, 32, 8, 128, 1024),
            Case(1, 16, 2, 256, 1024, gate=True),
            Case(1, 16, 2, 256, 32768, gate=True),
        ],
        changes=("key_cache", "value_cache"),
        bytes_moved=_bytes_moved,
    )
]
