"""Operators for LLM inference, on NVIDIA GPUs and CPUs. Results carry no gradient."""

from opforge._integrations.patch import PatchReport, patch
from opforge._ops.attention import merge_attention_states, paged_attention, varlen_attention
from opforge._ops.cache import block_copy, qk_norm_rope_cache, reshape_paged_cache, rotary_embedding
from opforge._ops.elementwise import (
    act_and_mul,
    copy,
    gather_columns,
    gather_rows,
    gelu_and_mul,
    gelu_tanh_and_mul,
    relu,
    sigmoid_gate,
    silu_and_mul,
    vector_add,
)
from opforge._ops.gdn import causal_conv1d, gated_delta_rule, gated_deltanet, gdn_gating
from opforge._ops.gemm import batched_gemm, group_gemm, linear, norm_linear
from opforge._ops.moe import (
    SharedExpert,
    fused_moe,
    moe_combine,
    moe_compute_index,
    moe_expand,
    moe_topk,
    routed_moe,
)
from opforge._ops.norm import fused_add_rms_norm, gated_rms_norm, residual_rms_norm, rms_norm
from opforge._ops.reduce import reduce_max, reduce_sum, softmax
from opforge._ops.sampling import sample
from opforge._ops.weights import Fp8Weight, Int4Weight, quantize_fp8
from opforge._runner.llm import LLM, Generation
from opforge._runtime import build_info as _build_info
from opforge._runtime import last_kernels, override

__version__ = _build_info().version

__all__ = [
    "LLM",
    "Fp8Weight",
    "Generation",
    "Int4Weight",
    "PatchReport",
    "SharedExpert",
    "act_and_mul",
    "batched_gemm",
    "block_copy",
    "causal_conv1d",
    "copy",
    "fused_add_rms_norm",
    "fused_moe",
    "gated_delta_rule",
    "gated_deltanet",
    "gated_rms_norm",
    "gather_columns",
    "gather_rows",
    "gdn_gating",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "group_gemm",
    "last_kernels",
    "linear",
    "merge_attention_states",
    "moe_combine",
    "moe_compute_index",
    "moe_expand",
    "moe_topk",
    "norm_linear",
    "override",
    "paged_attention",
    "patch",
    "qk_norm_rope_cache",
    "quantize_fp8",
    "reduce_max",
    "reduce_sum",
    "relu",
    "reshape_paged_cache",
    "residual_rms_norm",
    "rms_norm",
    "rotary_embedding",
    "routed_moe",
    "sample",
    "sigmoid_gate",
    "silu_and_mul",
    "softmax",
    "varlen_attention",
    "vector_add",
]
