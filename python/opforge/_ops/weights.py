"""Quantised weights, which the products take in place of a tensor [..., N, K]."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from opforge._native import ops
from opforge._ops.tensors import result, results, rows

FP8_BLOCK = 128
_FP8_LARGEST = 448

# Which of eight neighbours each nibble of a word holds, from the lowest. AWQ's order is ours too.
_IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)
_INTERLEAVED = (0, 2, 4, 6, 1, 3, 5, 7)


def _require(condition: bool, name: str, complaint: str) -> None:
    if not condition:
        raise ValueError(f"{name}: {complaint}")


def _require_matrices(name: str, weight: Tensor) -> None:
    _require(
        weight.ndim >= 2 and weight.is_floating_point() and weight.itemsize > 1,
        name,
        f"weight must be floats [..., N, K], got {weight.dtype} {list(weight.shape)}",
    )


def _spread(scale: Tensor, dim: int, times: int, length: int) -> Tensor:
    return scale.repeat_interleave(times, dim).narrow(dim, 0, length)


@dataclass(frozen=True, eq=False)
class Fp8Weight:
    """Weights in e4m3 with one multiplier per 128 x 128 block. The tensors are used as they are.

    Attributes:
        data: float8_e4m3fn [..., N, K].
        scale: float32 or bfloat16 [..., ceil(N / 128), ceil(K / 128)], which is a checkpoint's
            `weight_scale_inv`. It may also have N rows, one for each row of `data`.
        quantize_activations: Permits passing the activations through `quantize_fp8` where that is
            faster, which is with many tokens on Hopper.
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
        _require_matrices("Fp8Weight.quantize", weight)
        n, k = weight.shape[-2:]
        padded = F.pad(weight.detach().abs(), (0, -k % FP8_BLOCK, 0, -n % FP8_BLOCK))
        blocks = padded.unflatten(-1, (-1, FP8_BLOCK)).unflatten(-3, (-1, FP8_BLOCK))
        # Scales that bfloat16 holds are not rounded again by any kernel.
        scale = (blocks.amax((-3, -1)).float() / _FP8_LARGEST).clamp(min=2**-100).bfloat16().float()
        data = weight.detach() / _spread(_spread(scale, -2, FP8_BLOCK, n), -1, FP8_BLOCK, k)
        data = data.clamp_(-_FP8_LARGEST, _FP8_LARGEST).to(torch.float8_e4m3fn)
        return cls(data, scale, quantize_activations=quantize_activations)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        n, k = self.data.shape[-2:]
        scale = self.scale if self.scale.shape[-2] == n else _spread(self.scale, -2, FP8_BLOCK, n)
        wide = torch.promote_types(dtype, torch.float32)
        return (self.data.to(wide) * _spread(scale.to(wide), -1, FP8_BLOCK, k)).to(dtype)


def _unpack(words: Tensor, order: tuple[int, ...]) -> Tensor:
    """int32 [..., n] to uint8 [..., 8n]."""
    pairs = words.contiguous().view(torch.uint8)
    nibbles = torch.stack((pairs & 15, pairs >> 4), dim=-1).view(*words.shape, 8)
    return nibbles[..., [order.index(i) for i in range(8)]].flatten(-2)


def int4_group(depth: int, group_size: int) -> int:
    """The size of the groups that hold groups of `group_size`: a power of two, or a whole row."""
    return depth if group_size >= depth else group_size & -group_size


@dataclass(frozen=True, eq=False)
class Int4Weight:
    """Weights in int4, with a scale and a zero point per row and group of columns.

    Make one with a class method. The layout of its tensors is private, and may change.
    """

    _data: Tensor
    _scale: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._data.shape[:-1], 2 * self._data.shape[-1])

    @classmethod
    def _pack(
        cls, name: str, values: Tensor, zeros: Tensor, scales: Tensor, group_size: int
    ) -> "Int4Weight":
        """From uint8 [..., N, K], and zero points and scales [..., N, groups]."""
        depth = values.shape[-1]
        group = int4_group(depth, group_size)
        _require(
            depth % 32 == 0 and group % 32 == 0,
            name,
            f"32 must divide K and the group size, got {depth} and {group_size}",
        )
        nibbles = values.unflatten(-1, (-1, 8))[..., list(_INTERLEAVED)].flatten(-2)
        data = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
        words = scales.float().contiguous().view(torch.int32) & ~15 | zeros
        words = _spread(words, -1, max(group_size // group, 1), math.ceil(depth / group))
        return cls(data.contiguous(), words.contiguous().view(torch.float32))

    @classmethod
    def _from_packed(
        cls, name: str, values: Tensor, zeros: Tensor, scales: Tensor, group_size: int | None
    ) -> "Int4Weight":
        """From [..., K, N], and zero points and scales [..., groups, N]."""
        depth, count = values.shape[-2], scales.shape[-2]
        if group_size is None:
            group_size = (
                depth // count if depth % (32 * count) == 0 else 1 << (depth // count).bit_length()
            )
        group_size = depth if group_size == -1 else group_size
        wanted = (*values.shape[:-2], math.ceil(depth / max(group_size, 1)), values.shape[-1])
        _require(
            zeros.shape == scales.shape == wanted,
            name,
            f"scales and the unpacked qzeros must have shape {list(wanted)}, "
            f"got {list(scales.shape)} and {list(zeros.shape)}",
        )
        return cls._pack(name, values.mT, zeros.mT, scales.mT, group_size)

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        *,
        group_size: int | None = None,
        v2: bool = False,
    ) -> "Int4Weight":
        """Repack GPTQ's tensors, which may then be dropped. All may have leading dimensions.

        Args:
            qweight: int32 [K / 8, N].
            qzeros: int32 [groups, N / 8].
            scales: [groups, N].
            g_idx: [K], each column's group. Columns out of order (act-order) are refused.
            group_size: By default it follows from the shapes.
            v2: For the format "gptq_v2". The original stores each zero point less one.
        """
        name = "Int4Weight.from_gptq"
        _require_packed(name, qweight, qzeros, scales)
        is_in_order = g_idx is None or bool((g_idx.diff() >= 0).all())
        _require(is_in_order, name, "g_idx must not fall, but these weights are in act-order")
        zeros = (_unpack(qzeros, _IN_ORDER) + (not v2)) & 15
        return cls._from_packed(name, _unpack(qweight.mT, _IN_ORDER).mT, zeros, scales, group_size)

    @classmethod
    def from_awq(
        cls, qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int | None = None
    ) -> "Int4Weight":
        """As `from_gptq`, for AWQ's "gemm" layout, whose `qweight` is int32 [K, N / 8]."""
        _require_packed("Int4Weight.from_awq", qweight, qzeros, scales)
        values, zeros = (_unpack(words, _INTERLEAVED) for words in (qweight, qzeros))
        return cls._from_packed("Int4Weight.from_awq", values, zeros, scales, group_size)

    @classmethod
    def quantize(
        cls, weight: Tensor, *, group_size: int = 128, symmetric: bool = False
    ) -> "Int4Weight":
        """Round to nearest over each group's range. Calibrated checkpoints are more accurate."""
        name = "Int4Weight.quantize"
        _require_matrices(name, weight)
        _require(group_size > 0, name, f"group_size must be positive, got {group_size}")
        depth = weight.shape[-1]
        groups = F.pad(weight.detach().float(), (0, -depth % group_size)).unflatten(
            -1, (-1, group_size)
        )
        low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
        span = torch.maximum(high / 7, low / -8) if symmetric else (high - low) / 15
        scales = span.clamp(min=2**-100).bfloat16().float()
        zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round().clamp(0, 15)
        values = ((groups / scales).round() + zeros).clamp(0, 15).byte().flatten(-2)[..., :depth]
        return cls._pack(name, values, zeros[..., 0].byte(), scales[..., 0], group_size)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        depth, count = self.shape[-1], self._scale.shape[-1]
        group = 1 << (math.ceil(depth / count) - 1).bit_length()
        words = _spread(self._scale.view(torch.int32), -1, group, depth)
        values = _unpack(
            self._data.clone(memory_format=torch.contiguous_format).view(torch.int32), _INTERLEAVED
        )
        return ((values - (words & 15)) * (words & ~15).view(torch.float32)).to(dtype)


def _require_packed(name: str, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> None:
    for label, t in (("qweight", qweight), ("qzeros", qzeros), ("scales", scales)):
        is_right = t.is_floating_point() if t is scales else t.dtype == torch.int32
        _require(
            is_right and t.ndim >= 2 and t.numel() > 0,
            name,
            f"{label} must be matrices of {'floats' if t is scales else 'int32'}, "
            f"got {t.dtype} {list(t.shape)}",
        )


Weight = Tensor | Fp8Weight | Int4Weight
W = TypeVar("W", bound=Weight)


def parts_of(weight: Weight | None) -> tuple[Any, Tensor | None, bool]:
    """What an operator takes: the data, the scale, and whether activations may be quantised."""
    if isinstance(weight, Fp8Weight):
        return rows(weight.data), rows(weight.scale), weight.quantize_activations
    if isinstance(weight, Int4Weight):
        return rows(weight._data), rows(weight._scale), False
    return rows(weight), None, False


def map_tensors(weight: W, f: Any) -> W:
    """The same kind of weight, with `f` applied to its data and its scale."""
    if isinstance(weight, Tensor):
        changed: W = f(weight)
        return changed
    tensors = {name: f(t) for name, t in vars(weight).items() if isinstance(t, Tensor)}
    return replace(weight, **tensors)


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
