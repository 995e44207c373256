"""Marlin, for int4 with zero points, MXFP4 and NVFP4."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opforge._bench.peers.installed import Installed
from opforge._checks.samples import Arguments
from opforge._checks.spec import Call
from opforge._ops.weights import Fp4Weight, Int4Weight
from opforge._ops.weights.common import codes_in

FourBits = Int4Weight | Fp4Weight


class _Packed(NamedTuple):
    data: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    global_scale: Tensor | None = None


def _pack(weight: FourBits, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> _Packed:
    """Codes [E, N, K], and their scales as `weight` holds them. Marlin's layout is the same for
    each 16 of K, so the matrices are packed as one, end to end along K."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4

    def joined(t: Tensor) -> Tensor:
        return t.mT.contiguous().flatten(0, 1)

    n, k = codes.shape[1], codes.shape[0] * codes.shape[2]
    words = joined((codes[..., 0::2] | codes[..., 1::2] << 4).view(torch.int32))
    data = ops.gptq_marlin_repack(words, words.new_empty(0), k, n, 4)

    def permuted(factors: Tensor) -> Any:
        factors = joined(factors.to(dtype))
        return marlin_utils.marlin_permute_scales(factors, k, n, k // len(factors))

    if isinstance(weight, Int4Weight):
        zeros = joined(scales.view(torch.int32) & 15)
        return _Packed(
            data, permuted(scales), marlin_utils.marlin_zero_points(zeros, len(zeros), n, 4)
        )
    if scales.dtype == torch.uint8:
        powers = permuted(scales.view(torch.float8_e8m0fnu))
        return _Packed(data, marlin_utils_fp4.mxfp4_marlin_process_scales(powers))
    local = permuted(scales[..., 1:].contiguous().view(torch.float8_e4m3fn))
    local, factor = marlin_utils_fp4.nvfp4_marlin_process_scales(local)
    overall = scales[:, 0, 0].view(torch.float32).to(dtype)
    overall = marlin_utils_fp4.nvfp4_marlin_process_global_scale(overall).float() / factor
    return _Packed(data, local, global_scale=overall)


def _type_of(weight: FourBits) -> Any:
    from vllm.scalar_type import scalar_types

    return scalar_types.uint4 if isinstance(weight, Int4Weight) else scalar_types.float4_e2m1f


def _linear(x: Tensor, weight: FourBits, bias: None) -> Call:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new

    stored = (codes_in(weight._data)[None], weight._scale[None])
    data, scales, zeros, overall = _pack(weight, *stored, x.dtype)
    operands = (x, None, data, None, scales, None, overall, zeros, None, None)
    workspace, sizes = marlin_make_workspace_new(x.device), (len(x), *weight.shape)
    return partial(
        ops.marlin_gemm, *operands, workspace, _type_of(weight), *sizes, use_fp32_reduce=True
    )


@lru_cache(maxsize=2)  # A row's sets of inputs share their experts.
def _pack_experts(weight: FourBits, halves: int, n: int, k: int, dtype: torch.dtype) -> Any:
    """With zeros up to `n` rows in each of its halves, and `k` columns."""

    def padded(t: Tensor, width: int) -> Tensor:
        parts = torch.unflatten(t, 1, (halves, -1))
        return F.pad(parts, (0, width - t.shape[2], 0, n - parts.shape[2])).flatten(1, 2)

    group = weight._group if isinstance(weight, Int4Weight) else 32
    stored = padded(codes_in(weight._data), k), padded(weight._scale, k // group)
    packed = _pack(weight, *stored, dtype)[:3]
    return [None if t is None else torch.unflatten(t, 0, (weight.shape[0], -1)) for t in packed]


def _moe(x: Tensor, w13: FourBits, w2: FourBits, topk_weights: Tensor, topk_ids: Tensor) -> Call:
    """Sizes are padded as vLLM pads gpt-oss's."""
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new

    _, size, width = w2.shape
    padded_size, padded_width = size + -size % 256, width + -width % 128
    up, up_scales, up_zeros = _pack_experts(w13, 2, padded_width, padded_size, x.dtype)
    down, down_scales, down_zeros = _pack_experts(w2, 1, padded_size, padded_width, x.dtype)
    layer = partial(
        fused_marlin_moe,
        F.pad(x, (0, padded_size - size)),
        *(up, down, None, None, up_scales, down_scales),
        *(topk_weights, topk_ids, _type_of(w13).id),
        w1_zeros=up_zeros,
        w2_zeros=down_zeros,
        workspace=marlin_make_workspace_new(x.device, 4),
    )
    return lambda: layer()[:, :size]


def _has_four_bits(a: Arguments) -> bool:
    return isinstance(a.get("weight", a.get("w13")), FourBits)


PEERS = [
    Installed("Marlin", "vllm", "linear", _linear, _has_four_bits),
    Installed("Marlin", "vllm", "fused_moe", _moe, _has_four_bits),
]
