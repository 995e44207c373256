"""e4m3, of weights and of activations."""

from dataclasses import KW_ONLY, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from opforge._native import ops
from opforge._ops.tensors import result, results, rows
from opforge._ops.weights.common import require_matrices, spread

FP8_BLOCK = 128
FP8_LARGEST = 448


@dataclass(frozen=True, eq=False)
class Fp8Weight:
    """Weights in e4m3 with one multiplier per 128 x 128 block. The tensors are used as they are.

    Attributes:
        data: float8_e4m3fn [..., N, K].
        scale: float32 or bfloat16 [..., ceil(N / 128), ceil(K / 128)], which is a checkpoint's
            `weight_scale_inv`. It may also have N rows, one for each row of `data`.
        quantize_activations: Permits passing the activations through `quantize_fp8` where that is
            faster, which on Hopper can be with nine tokens or more.
    """

    data: Tensor
    scale: Tensor
    _: KW_ONLY
    quantize_activations: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @classmethod
    def quantize(cls, weight: Tensor, *, quantize_activations: bool = False) -> "Fp8Weight":
        """Round to nearest, with scales that take each block's largest weight to about 448."""
        require_matrices("Fp8Weight.quantize", weight)
        n, k = weight.shape[-2:]
        padded = F.pad(weight.detach().abs(), (0, -k % FP8_BLOCK, 0, -n % FP8_BLOCK))
        blocks = padded.unflatten(-1, (-1, FP8_BLOCK)).unflatten(-3, (-1, FP8_BLOCK))
        # Scales that bfloat16 holds are not rounded again by any kernel.
        scale = (blocks.amax((-3, -1)).float() / FP8_LARGEST).clamp(min=2**-100).bfloat16().float()
        data = weight.detach() / spread(spread(scale, -2, FP8_BLOCK, n), -1, FP8_BLOCK, k)
        data = data.clamp_(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn)
        return cls(data, scale, quantize_activations=quantize_activations)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        n, k = self.data.shape[-2:]
        scale = self.scale if self.scale.shape[-2] == n else spread(self.scale, -2, FP8_BLOCK, n)
        wide = torch.promote_types(dtype, torch.float32)
        return (self.data.to(wide) * spread(scale.to(wide), -1, FP8_BLOCK, k)).to(dtype)


def quantize_fp8(x: Tensor, *, out: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """Return `x` [..., K] in float8_e4m3fn, and the float32 scale of each 128 of its channels.

    A scale takes the largest of its channels to 448, and multiplies them to give `x` back.
    """
    data, scale = results("quantize_fp8", out, 2)
    blocks = (x.shape[-1] + FP8_BLOCK - 1) // FP8_BLOCK if x.ndim else 0
    data = result(data, x, dtype=torch.float8_e4m3fn)
    scale = result(scale, x, (*x.shape[:-1], blocks), torch.float32)
    ops.quantize_fp8(data, scale, rows(x))
    return data, scale
