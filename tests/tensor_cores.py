"""The arithmetic of the GPU's quantised products, step by step on any device."""

import torch
import torch.nn.functional as F

import opforge
from opforge._ops.weights import map_tensors


def hopper_sums(a, b):
    """a @ b.T for e4m3 values, as Hopper's tensor cores add it up: 32 products and the sum so far
    are cut to 13 bits below the largest of their exponents, and their total to 13 below its own."""

    def exponent(values, least):
        return (values.frexp().exponent - 1).clamp(min=least).masked_fill(values == 0, -200)

    def cut(values, leading):
        unit = ((leading.long() - 13 + 1023) << 52).view(torch.float64)  # An exact power of two.
        return (values / unit).trunc() * unit

    sums = a.new_zeros(len(a), len(b), dtype=torch.float64)
    for u, v in zip(a.double().split(32, 1), b.double().split(32, 1), strict=True):
        leading = (exponent(u, -6)[:, None] + exponent(v, -6)).amax(-1)
        leading = leading.maximum(exponent(sums, -126))
        sums = cut(u[:, None] * v, leading[..., None]).sum(-1) + cut(sums, leading)
        sums = cut(sums, exponent(sums, -126))
    return sums


def fp8_terms(x, weight):
    """What each block of 128 columns adds to a product whose activations are quantised."""
    data, scale = opforge.quantize_fp8(x)
    by_row = weight.scale.double().repeat_interleave(128, 0)[: len(weight.data)]
    blocks = zip(data.split(128, 1), weight.data.split(128, 1), scale.T, by_row.T, strict=True)
    return torch.stack([hopper_sums(a, b) * s[:, None] * t for a, b, s, t in blocks])


def in_fp8(x, weight, dtype):
    return fp8_terms(x, weight).sum(0).float()


def in_16_bits(x, weight, dtype):
    """The scale is a number of `dtype`, and so is its product with a weight."""
    if isinstance(weight, opforge.Fp8Weight):
        codes = weight.data.float() / 256
        ones = opforge.Fp8Weight(torch.ones_like(codes), weight.scale)
        scales = ones.dequantize() * 256
    else:
        words = weight._scale.view(torch.int32)
        unit = opforge.Int4Weight(weight._data, (words & 15 | 0x3F800000).view(torch.float32))
        codes, scales = unit.dequantize(), (words & ~15).view(torch.float32)
        scales = scales.repeat_interleave(weight._group, -1)[:, : codes.shape[1]]
    return x.to(dtype).float() @ (codes.to(dtype) * scales.to(dtype)).float().T


def fused_moe(multiply, x, w13, w2, topk_weights, topk_ids, rounds_activations=True):
    """Unless it `rounds_activations` to the dtype of x, they go straight to e4m3."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
        first, second = (map_tensors(w, lambda t, e=expert: t[e]) for w in (w13, w2))
        gate, up = multiply(x[tokens], first, x.dtype).chunk(2, dim=1)
        inner = (F.silu(gate) * up).to(x.dtype if rounds_activations else torch.float32)
        y = multiply(inner, second, x.dtype).to(x.dtype)
        out.index_add_(0, tokens, y * topk_weights[tokens, choices, None])
    return out.to(x.dtype)
