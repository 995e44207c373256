"""FlashAttention-3 and FlashMLA from vLLM's wheel, and FlashInfer. All read the same pages."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opforge._bench.peers.installed import Installed
from opforge._checks.samples import Arguments
from opforge._checks.spec import Call


def _most(offsets: Tensor) -> int:
    return int(offsets.diff().max())


def _paged_flash_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    softcap: float = 0.0,
) -> Call:
    """Beside an e4m3 cache it needs e4m3 queries, which it gets free."""
    from vllm import vllm_flash_attn as fa

    if cu_seqlens_q is None:
        cu_seqlens_q = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    _, block_size, kv_heads, head_dim = key_cache.shape
    most_q, most_k, count = _most(cu_seqlens_q), int(seq_lens.max()), len(seq_lens)
    options: dict[str, Any] = {"cu_seqlens_q": cu_seqlens_q, "causal": True}
    sizes = (count, most_q, most_k, q.shape[1], kv_heads, head_dim)
    options["scheduler_metadata"] = fa.get_scheduler_metadata(
        *sizes, seq_lens, key_cache.dtype, page_size=block_size, has_softcap=softcap > 0, **options
    )
    if k_scale is not None and v_scale is not None:
        scales = {"q": torch.ones_like(k_scale), "k": k_scale, "v": v_scale}
        options |= {f"{x}_descale": scale.expand(count, kv_heads) for x, scale in scales.items()}
    return partial(
        fa.flash_attn_varlen_func,
        q.to(key_cache.dtype),
        key_cache,
        value_cache,
        max_seqlen_q=most_q,
        max_seqlen_k=most_k,
        seqused_k=seq_lens,
        block_table=block_table.clamp(min=0),
        softcap=softcap,
        fa_version=3,
        **options,
    )


def _varlen_flash_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor
) -> Call:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    lengths = (_most(cu_seqlens_q), cu_seqlens_q, _most(cu_seqlens_k), cu_seqlens_k)
    return partial(flash_attn_varlen_func, q, k, v, *lengths, causal=True, fa_version=3)


def _flashmla(
    q: Tensor, cache: Tensor, block_table: Tensor, seq_lens: Tensor, scale: float, **_: Any
) -> Call:
    """Its first call makes the plan."""
    from vllm.v1.attention.ops.flashmla import flash_mla_with_kvcache, get_mla_metadata

    batch = (q.unflatten(0, (len(seq_lens), -1)), cache[:, :, None], block_table, seq_lens)
    plan, _ = get_mla_metadata()
    call = partial(flash_mla_with_kvcache, *batch, 512, plan, softmax_scale=scale, causal=True)
    call()
    return call


def _flashinfer(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None,
) -> Call:
    import flashinfer

    _, block_size, num_kv_heads, head_dim = key_cache.shape
    used = block_table >= 0
    offsets = F.pad(used.sum(1).cumsum(0), (1, 0)).int()
    pages = (offsets, block_table[used], (seq_lens - 1) % block_size + 1)
    shape = (q.shape[1], num_kv_heads, head_dim, block_size)
    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device=q.device)
    if cu_seqlens_q is None:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
        wrapper.plan(*pages, *shape, q_data_type=q.dtype, kv_data_type=q.dtype)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace)
        wrapper.plan(cu_seqlens_q, *pages, *shape, causal=True, q_data_type=q.dtype)
    return partial(wrapper.run, q, (key_cache, value_cache))


def _is_narrow(a: Arguments) -> bool:
    return bool(a["q"].shape[2] <= 256)


def _is_plain(a: Arguments) -> bool:
    return _is_narrow(a) and not {"k_scale", "softcap"} & set(a)


PEERS = [
    Installed("FlashAttention-3", "vllm", "paged_attention", _paged_flash_attention, _is_narrow),
    Installed("FlashAttention-3", "vllm", "varlen_attention", _varlen_flash_attention),
    Installed("FlashMLA", "vllm", "mla_attention", _flashmla),
    Installed("FlashInfer", "flashinfer", "paged_attention", _flashinfer, _is_plain),
]
