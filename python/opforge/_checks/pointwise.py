"""The float64 references of steps that are operators of their own, and parts of products too."""

import torch.nn.functional as F
from torch import Tensor

from opforge._checks.compare import F32, Expected, Results


def activate(gate: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """With its slack. Each is gate * p, for a probability p that is right to 8 roundings."""
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    value = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate=approximate)
    return value, 8 * F32 * gate.abs()


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, weight_offset: float = 0.0) -> Results:
    x = x.double()
    out = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight.double() + weight_offset)
    return [Expected(out, 16 * F32 * out.abs())]


def residual_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float = 1e-6,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
) -> Results:
    stored = x.float()
    for term in (bias, residual):
        stored = stored if term is None else stored + term.float()
    stored = stored.to(x.dtype)
    return [*rms_norm(stored, weight, eps, weight_offset), Expected(stored.double(), 0.0)]


def quantize_fp8(x: Tensor) -> Results:
    blocks = F.pad(x.double(), (0, -x.shape[-1] % 128)).unflatten(-1, (-1, 128))
    scale = (blocks.abs().nan_to_num(nan=0).amax(-1, True) / 448).clamp(min=2**-126)
    data = (blocks / scale).flatten(-2)[..., : x.shape[-1]]
    return [Expected(data, 4 * F32 * data.abs()), Expected(scale[..., 0], F32 * scale[..., 0])]
