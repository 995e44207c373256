"""The forward function of Qwen3.5's Gated DeltaNet layers."""

import warnings
from typing import Any

import torch
from torch import Tensor

from opforge._integrations.arguments import warn_of_unused
from opforge._ops.gdn import causal_conv1d, gated_delta_rule, gdn_gating


def _states(module: Any, cache: Any, qkv: Tensor, num_seqs: int) -> tuple[Tensor, Tensor]:
    """Of the convolution and the recurrence, which are about to take `qkv` in place."""
    index, width = module.layer_idx, module.conv_kernel_size
    if cache is None or not cache.has_previous_state(index, state_idx=0):
        shape = (num_seqs, module.num_v_heads, module.head_k_dim, module.head_v_dim)
        recurrent = qkv.new_zeros(shape, dtype=torch.float32)
        if cache is None:
            return qkv.new_zeros((num_seqs, width - 1, qkv.shape[-1])), recurrent
        cache.update_conv_state(qkv[:, :0].mT, index, conv_kernel_size=width)
        cache.update_recurrent_state(recurrent, index)
    layer = cache.layers[index]
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.add_(qkv.shape[1])
    # transformers keeps one input more than any result depends on.
    return layer.conv_states[0][..., 1:].mT, layer.recurrent_states[0]


def forward(
    module: Any,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    cache = kwargs.pop("cache_params", cache)  # Its name in earlier releases.
    if cache is not None and cache.layers[module.layer_idx].record_past:
        warnings.warn(
            "opforge: this cache keeps past states, so PyTorch's Gated DeltaNet runs", stacklevel=2
        )
        own: Tensor = type(module).forward(module, hidden_states, cache, attention_mask, **kwargs)
        return own
    if attention_mask is not None:
        hidden_states = hidden_states * attention_mask[..., None].to(hidden_states.dtype)
    num_seqs, length, _ = hidden_states.shape
    cu_seqlens = kwargs.get("cu_seq_lens_q") if cache is None else None
    packing = () if cu_seqlens is None else ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
    warn_of_unused("Gated DeltaNet", kwargs, "output_attentions", *packing)
    if cu_seqlens is not None:
        num_seqs = len(cu_seqlens) - 1
    elif length > 1:
        cu_seqlens = torch.arange(0, num_seqs * length + 1, length, device=hidden_states.device)

    qkv = module.in_proj_qkv(hidden_states)
    conv_state, state = _states(module, cache, qkv, num_seqs)
    conv = module.conv1d
    qkv = causal_conv1d(
        qkv.flatten(0, 1), conv.weight[:, 0], conv_state, cu_seqlens, bias=conv.bias
    )
    q, k, v = qkv.split([module.key_dim, module.key_dim, module.value_dim], dim=1)
    q, k = (x.unflatten(1, (-1, module.head_k_dim)) for x in (q, k))
    v = v.unflatten(1, (-1, module.head_v_dim))
    a, b, z = (
        projection(hidden_states).flatten(0, 1)
        for projection in (module.in_proj_a, module.in_proj_b, module.in_proj_z)
    )
    out = gated_delta_rule(
        q, k, v, *gdn_gating(a, b, module.A_log, module.dt_bias), state, cu_seqlens
    )
    out = module.norm(out.flatten(0, 1), z.reshape(-1, module.head_v_dim))
    result: Tensor = module.out_proj(out.view(*hidden_states.shape[:2], -1))
    return result
