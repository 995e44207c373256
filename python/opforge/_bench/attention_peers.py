"""Peers of attention. PyTorch's get their keys unpaged, and FlashInfer its plan, for free."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Call = Callable[[], Tensor]


def _sdpa(backend: str, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Call:
    """For packed sequences of one length, with one query each or a query per key."""
    from torch.nn.attention import SDPBackend, sdpa_kernel  # Old releases lack this peer.

    if len(lengths.unique()) > 1:
        raise RuntimeError("it takes no ragged batch")
    q, k, v = (x.unflatten(0, (len(lengths), -1)).transpose(1, 2) for x in (q, k, v))
    # cuDNN and the CPU prefer each head's keys together.
    k, v = k.contiguous(), v.contiguous()

    def call() -> Tensor:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            out = F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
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
    **_: Any,
) -> Call:
    length = int(seq_lens.min())
    blocks = block_table[:, : -(-length // key_cache.shape[1])].long()
    k, v = (
        cache[blocks].flatten(1, 2)[:, :length].flatten(0, 1) for cache in (key_cache, value_cache)
    )
    return _sdpa(backend, q, k, v, seq_lens)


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


def attention_peers(op: str, device: torch.device) -> dict[str, Callable[..., Call]]:
    prepare = _paged if op == "paged_attention" else _varlen
    if device.type == "cpu":
        return {"SDPA": partial(prepare, "FLASH_ATTENTION")}
    peers: dict[str, Callable[..., Call]] = {
        "cuDNN": partial(prepare, "CUDNN_ATTENTION"),
        "FlashAttention": partial(prepare, "FLASH_ATTENTION"),
    }
    if op == "paged_attention" and find_spec("flashinfer"):
        peers["FlashInfer"] = _flashinfer
    return peers
