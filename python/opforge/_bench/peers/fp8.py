"""GEMMs and expert layers in block FP8, and vLLM's Triton MoE, which takes 16-bit weights too."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opforge._bench.peers.installed import Installed
from opforge._checks.samples import Arguments
from opforge._checks.spec import Call
from opforge._ops.weights import Fp8Weight

_BLOCK = 128


def _quantized(x: Tensor, **layout: bool) -> Any:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    return per_token_group_quant_fp8(x, _BLOCK, use_ue8m0=False, **layout)


def _parts(weight: Fp8Weight) -> tuple[Tensor, Tensor]:
    return weight.data, weight.scale.float()


def _cutlass(x: Tensor, weight: Fp8Weight, bias: None) -> Call:
    from vllm._custom_ops import cutlass_scaled_mm

    data, scale = _parts(weight)

    def call() -> Any:
        rounded, scales = _quantized(x, column_major_scales=True)
        return cutlass_scaled_mm(rounded, data.T, scales, scale.T, x.dtype)

    return call


def _deepgemm(x: Tensor, weight: Fp8Weight, bias: None) -> Call:
    from vllm.utils.deep_gemm import fp8_gemm_nt

    weights = _parts(weight)

    def call() -> Tensor:
        rounded = _quantized(x, column_major_scales=True, tma_aligned_scales=True)
        out = x.new_empty((len(x), weight.shape[0]))
        fp8_gemm_nt(rounded, weights, out, is_deep_gemm_e8m0_used=False)
        return out

    return call


def _deepgemm_moe(
    x: Tensor, w13: Fp8Weight, w2: Fp8Weight, topk_weights: Tensor, topk_ids: Tensor
) -> Call:
    from vllm.model_executor.layers.fused_moe import deep_gemm_utils as moves
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.utils.deep_gemm import m_grouped_fp8_gemm_nt_contiguous, mk_alignment_scope

    ups, downs = _parts(w13), _parts(w2)

    def call() -> Tensor:
        *rows, experts, places, alignment = moves.deepgemm_moe_permute(
            *_quantized(x), topk_ids, w13.shape[0], None, None
        )
        both, y = (x.new_empty((len(experts), weight.shape[1])) for weight in (w13, w2))
        with mk_alignment_scope(alignment):
            m_grouped_fp8_gemm_nt_contiguous(tuple(rows), ups, both, experts)
            inner = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(both, use_ue8m0=False)
            m_grouped_fp8_gemm_nt_contiguous(inner, downs, y, experts)
        out = torch.empty_like(x)
        moves.deepgemm_unpermute_and_reduce(y, topk_ids, topk_weights, places, None, out)
        return out

    return call


def _triton_moe(x: Tensor, w13: Any, w2: Any, topk_weights: Tensor, topk_ids: Tensor) -> Call:
    """With the tiles that vLLM has tuned for the card and the shape, or else its defaults."""
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    config = None
    if isinstance(w13, Fp8Weight):
        (w13, w13_scale), (w2, w2_scale) = _parts(w13), _parts(w2)
        config = fp8_w8a8_moe_quant_config(w13_scale, w2_scale, block_shape=[_BLOCK] * 2)
    return partial(fused_experts, x, w13, w2, topk_weights, topk_ids, quant_config=config)


def _is_fp8(a: Arguments) -> bool:
    return isinstance(a.get("weight", a.get("w13")), Fp8Weight)


def _suits_triton(a: Arguments) -> bool:
    return isinstance(a["w13"], Tensor | Fp8Weight)


PEERS = [
    Installed("CUTLASS", "vllm", "linear", _cutlass, _is_fp8),
    Installed("DeepGEMM", "vllm", "linear", _deepgemm, _is_fp8),
    Installed("DeepGEMM", "vllm", "fused_moe", _deepgemm_moe, _is_fp8),
    Installed("Triton MoE", "vllm", "fused_moe", _triton_moe, _suits_triton),
]
