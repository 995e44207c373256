"""The gated delta rule on sequences of one length: FLA, vLLM's fork of it, and FlashInfer's
prefill. The last two keep their states transposed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opforge._bench.peers.installed import Installed
from opforge._checks.samples import Arguments
from opforge._checks.spec import Call
from opforge._specs.gdn import batched

_INPUTS = ("q", "k", "v", "g", "beta")


def _as_batch(a: Arguments) -> list[Tensor]:
    return [x.contiguous() for x in batched(a["cu_seqlens"], *(a[name] for name in _INPUTS))]


def _is_prefill(a: Arguments) -> bool:
    return len(a["q"]) > len(a["state"])


def _fla(**a: Any) -> Call:
    from fla.ops import gated_delta_rule as fla

    rule = fla.chunk_gated_delta_rule if _is_prefill(a) else fla.fused_recurrent_gated_delta_rule
    q, k, v, g, beta = _as_batch(a)
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return partial(rule, q, k, v, g=g, beta=beta, initial_state=a["state"], **options)


def _vllm(**a: Any) -> Call:
    from vllm.third_party.flash_linear_attention import ops

    state, options = a["state"].mT.contiguous(), {"use_qk_l2norm_in_kernel": True}
    if _is_prefill(a):
        rule = partial(ops.chunk_gated_delta_rule, initial_state=state, output_final_state=True)
        return partial(rule, *_as_batch(a), **options)
    slots = torch.arange(1, len(state) + 1, dtype=torch.int32, device=state.device)
    pool = torch.cat((state[:1], state))  # Its slot 0 means padding.
    rule = partial(
        ops.fused_recurrent_gated_delta_rule, initial_state=pool, ssm_state_indices=slots
    )
    return partial(rule, *_as_batch(a), **options)


def _flashinfer(state: Tensor, cu_seqlens: Tensor, **a: Tensor) -> Call:
    """Its kernel takes unit queries and keys. It gets them free, which opforge does not."""
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    q, k = (torch.nn.functional.normalize(a[x].float(), dim=-1).to(a[x].dtype) for x in "qk")
    inputs = (q, k, a["v"].contiguous(), a["g"].float().exp(), a["beta"].float())
    options = {"initial_state": state.mT.contiguous(), "cu_seqlens": cu_seqlens.long()}
    return partial(chunk_gated_delta_rule, *inputs, output_final_state=True, **options)


def _suits_flashinfer(a: Arguments) -> bool:
    return _is_prefill(a) and a["state"].shape[2:] == (128, 128)


PEERS = [
    Installed("FLA", "fla", "gated_delta_rule", _fla),
    Installed("vLLM", "vllm", "gated_delta_rule", _vllm),
    Installed("FlashInfer", "flashinfer", "gated_delta_rule", _flashinfer, _suits_flashinfer),
]
