"""`paged_attention` as one of transformers' attention implementations."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from opforge._integrations.arguments import warn_of_unused
from opforge._ops.attention import paged_attention

_NAME = "opforge"


def _has_gaps(keep: Tensor) -> bool:
    """Whether some sequence has padding between its tokens. That is not known while tracing."""
    if torch.compiler.is_compiling() or (keep.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    runs = keep[:, 0] + (keep[:, 1:] & ~keep[:, :-1]).sum(1)
    return bool((runs > 1).any())


def _mask(batch_size: int, q_length: int, kv_length: int, **kwargs: Any) -> Tensor | None:
    """Each sequence's first key, its length, and its length without padding at the end, as int32
    [batch, 1, 1, 3]: transformers passes a mask of four dimensions through untouched. What those
    cannot express gets an ordinary mask."""
    q_offset, kv_offset = kwargs.get("q_offset", 0), kwargs.get("kv_offset", 0)
    keep = kwargs.get("attention_mask")
    # transformers forbids skipping the mask when it has laid a pattern over the causal one.
    is_plain = (kwargs.get("allow_is_causal_skip", True) or q_length == 1) and not kwargs.get(
        "use_vmap"
    )
    if not is_plain or (keep is not None and _has_gaps(keep)):
        mask: Tensor | None = sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            **{**kwargs, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False},
        )
        return mask
    spans = torch.zeros((batch_size, 1, 1, 3), dtype=torch.int32, device=kwargs["device"])
    spans[..., 1:] = q_offset + q_length - kv_offset
    if keep is not None:
        spans[:, 0, 0, 0] = keep.int().argmax(1) - kv_offset
        spans[:, 0, 0, 2].clamp_(max=(spans[:, 0, 0, 0] + keep.sum(1)).int())
    return spans


def _spelled_out(
    spans: Tensor, q_length: int, kv_length: int, causal: bool, window: int | None
) -> Tensor:
    """As booleans [batch, 1, queries, keys]."""
    start, length, end = spans.split(1, dim=-1)
    keys = torch.arange(kv_length, device=spans.device)
    distance = length + torch.arange(-q_length, 0, device=spans.device)[:, None] - keys
    is_near = (distance.abs() < (window or kv_length)) & ((distance >= 0) | (not causal))
    mask: Tensor = (keys >= start) & (keys < end) & is_near
    return mask


def _obstacle(has_spans: bool, causal: bool, kwargs: dict[str, Any]) -> str | None:
    if not has_spans:
        return "this mask is more than padding at the ends"
    if kwargs.get("dropout"):
        return "this call has dropout"
    if kwargs.get("position_bias") is not None:
        return "this call has a position_bias"
    if kwargs.get("sliding_window") and not causal:
        return "this call has a window to both sides"
    return None


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """All three are [batch, heads, length, head_dim], so each sequence's keys are one block."""
    (batch_size, _, q_length, _), window = query.shape, kwargs.get("sliding_window")
    causal = kwargs.get("is_causal")
    causal = bool(getattr(module, "is_causal", True) if causal is None else causal)
    spans = None
    if attention_mask is not None and attention_mask.dtype == torch.int32:
        spans = attention_mask.to(query.device)
    used = ("scaling", "sliding_window", "dropout", "position_bias", "softcap")
    if reason := _obstacle(spans is not None, causal, kwargs):
        warnings.warn(f"opforge: {reason}, so PyTorch's attention runs", stacklevel=2)
        # A mask that transformers has spelled out keeps packed sequences apart.
        packing = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx") if spans is None else ()
        warn_of_unused("attention", kwargs, *used, *packing)
        if spans is not None:
            attention_mask = _spelled_out(spans, q_length, key.shape[2], causal, window)
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)

    assert spans is not None
    warn_of_unused("attention", kwargs, *used, "s_aux")
    numbers = torch.arange(batch_size + 1, dtype=torch.int32, device=query.device)
    kv_starts, seq_lens, unpadded_lens = spans[:, 0, 0].unbind(1)
    out = paged_attention(
        query.transpose(1, 2).flatten(0, 1),
        key.transpose(1, 2),
        value.transpose(1, 2),
        numbers[:-1, None],
        seq_lens if causal else unpadded_lens,
        numbers * q_length if q_length > 1 else None,
        scale=kwargs.get("scaling"),
        causal=causal,
        window=window,
        kv_starts=kv_starts,
        softcap=kwargs.get("softcap"),
        sinks=kwargs.get("s_aux"),
    )
    return out.unflatten(0, (batch_size, q_length)), None


class _Registration:
    """Kept on a patched model, so that unpickling it in another process registers these too."""

    def __init__(self) -> None:
        AttentionInterface.register(_NAME, _attention)
        AttentionMaskInterface.register(_NAME, _mask)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Registration, ()


def install(model: Any) -> None:
    """Switch the text layers over. The model gets its own config, which others may have shared."""
    model._opforge_attention = _Registration()
    copies: dict[int, Any] = {}
    for module in model.modules():
        if "config" in vars(module):
            module.config = copy.deepcopy(module.config, copies)
    model.config.get_text_config()._attn_implementation = _NAME
