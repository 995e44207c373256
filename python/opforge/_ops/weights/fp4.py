"""4-bit floats."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from opforge._native import ops
from opforge._ops.tensors import rows
from opforge._ops.weights.common import (
    codes_in,
    described,
    require,
    require_matrices,
)
from opforge._ops.weights.fp8 import FP8_LARGEST

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_GLOBAL_SCALE_LIMIT = 256  # Kernels fold 2^120 into it.


@dataclass(frozen=True, eq=False)
class Fp4Weight:
    """Weights in e2m1, with the scales of MXFP4 or of NVFP4. 32 must divide K.

    Make one with a class method. The layout of its tensors is private, and may change.
    """

    _data: Tensor
    _scale: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._data.shape[:-1], 2 * self._data.shape[-1])

    @classmethod
    def _empty(cls, shape: Sequence[int], is_nvfp4: bool, device: torch.device) -> "Fp4Weight":
        *rows, depth = shape
        count = 1 + math.ceil(depth / 64) if is_nvfp4 else 4 * math.ceil(depth / 128)
        dtype = torch.int32 if is_nvfp4 else torch.uint8
        return cls(
            torch.empty((*rows, depth // 2), dtype=torch.uint8, device=device),
            torch.empty((*rows, count), dtype=dtype, device=device),
        )

    @classmethod
    def _repack(cls, codes: Tensor, scales: Tensor, global_scale: Tensor | None) -> "Fp4Weight":
        shape = (*codes.shape[:-1], 2 * codes.shape[-1])
        weight = cls._empty(shape, global_scale is not None, codes.device)
        matrices = (t.flatten(0, -2) for t in (weight._data, weight._scale, codes, scales))
        ops.pack_fp4(*map(rows, matrices), global_scale)
        return weight

    @classmethod
    def from_mxfp4(cls, blocks: Tensor, scales: Tensor) -> "Fp4Weight":
        """Repack gpt-oss's tensors, which may then be dropped. Both may have leading dimensions.

        Args:
            blocks: uint8 [N, K / 32, 16], with the low nibble first.
            scales: uint8 or float8_e8m0fnu [N, K / 32]. Each multiplies by 2^(its bits - 127).
        """
        name = "Fp4Weight.from_mxfp4"
        is_right = blocks.dtype == torch.uint8 and blocks.ndim >= 3 and blocks.shape[-1] == 16
        require(
            is_right, name, f"blocks must be uint8 [..., N, K / 32, 16], got {described(blocks)}"
        )
        require(
            scales.dtype in (torch.uint8, torch.float8_e8m0fnu)
            and scales.shape == blocks.shape[:-1],
            name,
            f"scales must be uint8 {list(blocks.shape[:-1])}, got {described(scales)}",
        )
        return cls._repack(blocks.flatten(-2), scales.view(torch.uint8), None)

    @classmethod
    def from_nvfp4(cls, data: Tensor, scale: Tensor, global_scale: Tensor | float) -> "Fp4Weight":
        """Repack NVFP4's tensors, which may then be dropped. All may have leading dimensions.

        Args:
            data: uint8 [N, K / 2], with the low nibble first.
            scale: float8_e4m3fn [N, K / 16], not swizzled.
            global_scale: One number, or one for each matrix or each row, below 256. It multiplies:
                ModelOpt's `weight_scale_2`, or 1 over compressed-tensors' `weight_global_scale`.
        """
        name, leading = "Fp4Weight.from_nvfp4", data.shape[:-1]
        is_right = data.dtype == torch.uint8 and data.ndim >= 2 and data.shape[-1] % 16 == 0
        require(
            is_right,
            name,
            f"data must be uint8 [..., N, K / 2] for a K that 32 divides, got {described(data)}",
        )
        shape = [*leading, data.shape[-1] // 8]
        require(
            scale.dtype == torch.float8_e4m3fn and list(scale.shape) == shape,
            name,
            f"scale must be float8_e4m3fn {shape}, got {described(scale)}",
        )
        factors = torch.as_tensor(global_scale).detach().float()
        factors = factors.reshape(()) if factors.numel() == 1 else factors
        require(
            factors.shape == leading[: factors.ndim],
            name,
            f"global_scale must be one number, or have the first sizes of {list(leading)}, "
            f"got {list(factors.shape)}",
        )
        require_global_scales(f"{name}: global_scale", factors)
        by_row = factors[(..., *[None] * (len(leading) - factors.ndim))].expand(leading)
        return cls._repack(data, scale, by_row.to(data.device).flatten())

    @classmethod
    def quantize(
        cls, weight: Tensor, *, format: Literal["mxfp4", "nvfp4"] = "nvfp4"
    ) -> "Fp4Weight":
        """Round to nearest, with scales that take each block's largest weight near 6."""
        name = "Fp4Weight.quantize"
        require_matrices(name, weight)
        require(
            format in ("mxfp4", "nvfp4"), name, f"format must be 'mxfp4' or 'nvfp4', got {format!r}"
        )
        require(weight.shape[-1] % 32 == 0, name, f"32 must divide K, got {weight.shape[-1]}")
        blocks = weight.detach().float().unflatten(-1, (-1, 32 if format == "mxfp4" else 16))
        wanted = (blocks.abs().amax(-1) / _E2M1[-1]).clamp(min=2**-100)

        def codes(factors: Tensor) -> Tensor:
            sizes = blocks.new_tensor(_E2M1)
            values = (blocks / factors[..., None]).flatten(-2).contiguous()
            nibbles = (
                torch.bucketize(values.abs(), (sizes[1:] + sizes[:-1]) / 2, out_int32=True).byte()
                | (values < 0).byte() << 3
            )
            pairs: Tensor = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
            return pairs

        if format == "mxfp4":
            exponents = wanted.log2().ceil()
            return cls._repack(codes(exponents.exp2()), (exponents + 127).byte(), None)
        overall = wanted.amax((-2, -1), True) / FP8_LARGEST
        scale = (wanted / overall).clamp(2**-9, FP8_LARGEST).to(torch.float8_e4m3fn)
        return cls.from_nvfp4(codes(scale.float() * overall), scale, overall[..., 0, 0])

    def _factors(self) -> Tensor:
        """float32, for every 16 weights."""
        if self._scale.dtype == torch.uint8:
            exponents = self._scale[..., : self.shape[-1] // 32].int()
            return (exponents << 23).view(torch.float32).repeat_interleave(2, -1)
        words = self._scale.clone(memory_format=torch.contiguous_format)
        scales = words[..., 1:].view(torch.float8_e4m3fn)[..., : self.shape[-1] // 16]
        return scales.float() * words[..., :1].view(torch.float32)

    def _values(self) -> Tensor:
        """float32 [..., N, K / 16, 16], without their scales."""
        table = torch.tensor([*_E2M1, *(-size for size in _E2M1)], device=self._data.device)
        return torch.unflatten(table[codes_in(self._data).int()], -1, (-1, 16))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        wide = torch.promote_types(dtype, torch.float32)
        return (self._values() * self._factors().to(wide)[..., None]).flatten(-2).to(dtype)


def require_global_scales(what: str, factors: Tensor) -> None:
    if not (factors.abs() < _GLOBAL_SCALE_LIMIT).all():
        largest = float(factors.abs().max())
        raise ValueError(
            f"{what} must multiply by less than {_GLOBAL_SCALE_LIMIT}, got {largest:g}"
        )
