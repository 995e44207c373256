"""Quantised weights, which the products take in place of a tensor [..., N, K]."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import product
from typing import Any, Literal, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from opforge._native import ops
from opforge._ops.tensors import result, results, rows

__all__ = ["Fp8Weight", "Int4Weight", "quantize_fp8"]

FP8_BLOCK = 128
_FP8_LARGEST = 448

# Which of eight neighbours each nibble of a word holds, from the lowest.
_INTERLEAVED = (0, 2, 4, 6, 1, 3, 5, 7)

Int4Layout = Literal["gptq", "gptq_v2", "awq", "compressed_tensors"]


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


def int4_group(depth: int, group_size: int) -> int:
    """The size of the groups that hold groups of `group_size`: a power of two, or a whole row."""
    return depth if group_size >= depth else group_size & -group_size


def act_order(g_idx: Tensor, group_size: int) -> Tensor | None:
    """The columns group by group, or `None` if they are so already. Raises for uneven groups."""
    in_order = torch.arange(len(g_idx), dtype=g_idx.dtype, device=g_idx.device) // group_size
    if torch.equal(g_idx, in_order):
        return None
    groups, order = g_idx.sort(stable=True)
    if not torch.equal(groups, in_order):
        raise ValueError(f"g_idx must give {group_size} columns to each group")
    return order.int()


@dataclass(frozen=True, eq=False)
class Int4Weight:
    """Weights in int4, with a scale and a zero point per row and group of columns.

    Make one with a class method. The layout of its tensors is private, and may change.
    """

    _data: Tensor
    _scale: Tensor
    _order: Tensor | None = None  # In act-order, the column that each packed one stands for.

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._data.shape[:-1], 2 * self._data.shape[-1])

    @property
    def _group(self) -> int:
        return 1 << (math.ceil(self.shape[-1] / self._scale.shape[-1]) - 1).bit_length()

    @classmethod
    def _empty(cls, shape: Sequence[int], group_size: int, device: torch.device) -> "Int4Weight":
        *rows, depth = shape
        count = math.ceil(depth / int4_group(depth, group_size))
        return cls(
            torch.empty((*rows, depth // 2), dtype=torch.uint8, device=device),
            torch.empty((*rows, count), dtype=torch.float32, device=device),
        )

    @classmethod
    def _repack(
        cls,
        name: str,
        layout: Int4Layout,
        stored: dict[str, Tensor],
        g_idx: Tensor | None,
        group_size: int | None,
    ) -> "Int4Weight":
        """`stored` has the codes, the scales and perhaps the zero points, by the caller's names."""
        codes, scales, zeros = (*stored.values(), None)[:3]
        assert codes is not None and scales is not None
        for label, t in stored.items():
            is_right = t.is_floating_point() if t is scales else t.dtype == torch.int32
            _require(
                is_right and t.ndim >= 2 and t.numel() > 0 and t.shape[:-2] == codes.shape[:-2],
                name,
                f"{label} must be matrices of {'floats' if t is scales else 'int32'}, "
                f"got {t.dtype} {list(t.shape)}",
            )
        step = -1 if layout == "compressed_tensors" else 1
        (down, across), (count, _) = codes.shape[-2:][::step], scales.shape[-2:][::step]
        depth, height = (down, 8 * across) if layout == "awq" else (8 * down, across)
        if group_size is None:
            is_even = depth % (32 * count) == 0
            group_size = depth // count if is_even else 1 << (depth // count).bit_length()
        group_size = depth if group_size == -1 else group_size
        _require_groups(name, depth, group_size)
        count = math.ceil(depth / group_size)
        for label, width in zip(list(stored)[1:], (height, math.ceil(height / 8)), strict=False):
            wanted, got = [count, width][::step], list(stored[label].shape[-2:])
            _require(got == wanted, name, f"{label} must have shape {wanted}, got {got}")

        order = None
        if g_idx is not None:
            complaint = f"g_idx must have {depth} columns, got shape {list(g_idx.shape)}"
            _require(g_idx.shape[-1:] == (depth,), name, complaint)
            orders = [act_order(row, group_size) for row in g_idx.reshape(-1, depth)]
            if (order := next((order for order in orders if order is not None), None)) is not None:
                _require(codes.ndim == 2, name, "weights in act-order must be one matrix")
                order = order.to(codes.device)
        weight = cls._empty((*codes.shape[:-2], height, depth), group_size, codes.device)
        scales = scales.detach().float()
        for i in product(*map(range, codes.shape[:-2])):
            tensors = (codes[i], None if zeros is None else zeros[i], scales[i])
            ops.pack_int4(weight._data[i], weight._scale[i], *tensors, layout, group_size, order)
        return replace(weight, _order=order)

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
        sym: bool = False,
    ) -> "Int4Weight":
        """Repack GPTQ's tensors, which may then be dropped. All may have leading dimensions.

        Args:
            qweight: int32 [K / 8, N].
            qzeros: int32 [groups, N / 8].
            scales: [groups, N].
            g_idx: [K], each column's group. In act-order, the weights must be one matrix, and
                only `linear` and `norm_linear` take them.
            group_size: By default it follows from the shapes.
            v2: For the format "gptq_v2". The original stores each zero point less one.
            sym: The config's. Every zero point is then 8, whatever `qzeros` holds.
        """
        stored = {"qweight": qweight, "scales": scales, **({} if sym else {"qzeros": qzeros})}
        layout: Int4Layout = "gptq_v2" if v2 else "gptq"
        return cls._repack("Int4Weight.from_gptq", layout, stored, g_idx, group_size)

    @classmethod
    def from_awq(
        cls, qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int | None = None
    ) -> "Int4Weight":
        """As `from_gptq`, for AWQ's "gemm" layout, whose `qweight` is int32 [K, N / 8]."""
        stored = {"qweight": qweight, "scales": scales, "qzeros": qzeros}
        return cls._repack("Int4Weight.from_awq", "awq", stored, None, group_size)

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: Tensor,
        weight_scale: Tensor,
        weight_zero_point: Tensor | None = None,
        weight_g_idx: Tensor | None = None,
        *,
        group_size: int | None = None,
    ) -> "Int4Weight":
        """As `from_gptq`, for the format "pack-quantized", whose matrices are [N, ...]."""
        stored = {"weight_packed": weight_packed, "weight_scale": weight_scale}
        if weight_zero_point is not None:
            stored["weight_zero_point"] = weight_zero_point
        name = "Int4Weight.from_compressed_tensors"
        return cls._repack(name, "compressed_tensors", stored, weight_g_idx, group_size)

    @classmethod
    def quantize(
        cls, weight: Tensor, *, group_size: int = 128, symmetric: bool = False
    ) -> "Int4Weight":
        """Round to nearest over each group's range. Calibrated checkpoints are more accurate."""
        name = "Int4Weight.quantize"
        _require_matrices(name, weight)
        depth = weight.shape[-1]
        _require_groups(name, depth, group_size)
        groups = F.pad(weight.detach().float(), (0, -depth % group_size)).unflatten(
            -1, (-1, group_size)
        )
        low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
        span = torch.maximum(high / 7, low / -8) if symmetric else (high - low) / 15
        scales = span.clamp(min=2**-100).bfloat16().float()
        zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round().clamp(0, 15)
        values = ((groups / scales).round() + zeros).clamp(0, 15).byte().flatten(-2)[..., :depth]

        nibbles = values.unflatten(-1, (-1, 8))[..., list(_INTERLEAVED)].flatten(-2)
        data = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
        words = (scales.view(torch.int32) | zeros.int())[..., 0]
        group = int4_group(depth, group_size)
        words = _spread(words, -1, max(group_size // group, 1), math.ceil(depth / group))
        return cls(data.contiguous(), words.contiguous().view(torch.float32))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        words = _spread(self._scale.view(torch.int32), -1, self._group, self.shape[-1])
        nibbles = torch.stack((self._data & 15, self._data >> 4), dim=-1).flatten(-2)
        places = [_INTERLEAVED.index(column) for column in range(8)]
        values = nibbles.unflatten(-1, (-1, 8))[..., places].flatten(-2)
        packed: Tensor = ((values - (words & 15)) * (words & ~15).view(torch.float32)).to(dtype)
        return packed if self._order is None else packed[..., self._order.argsort()]


def _require_groups(name: str, depth: int, group_size: int) -> None:
    _require(group_size > 0, name, f"group_size must be positive, got {group_size}")
    _require(
        depth % 32 == 0 and int4_group(depth, group_size) % 32 == 0,
        name,
        f"32 must divide K and the group size, got {depth} and {group_size}",
    )


Weight = Tensor | Fp8Weight | Int4Weight
W = TypeVar("W", bound=Weight)


def parts_of(weight: Weight | None) -> tuple[Any, Tensor | None, bool]:
    """What an operator takes: the data, the scale, and whether activations may be quantised."""
    if isinstance(weight, Fp8Weight):
        return rows(weight.data), rows(weight.scale), weight.quantize_activations
    if isinstance(weight, Int4Weight):
        if weight._order is not None:
            raise ValueError("weights in act-order must go to linear or norm_linear")
        return rows(weight._data), rows(weight._scale), False
    return rows(weight), None, False


def bytes_of(weight: Weight) -> int:
    parts = vars(weight).values() if isinstance(weight, Fp8Weight | Int4Weight) else [weight]
    return sum(part.nbytes for part in parts if isinstance(part, Tensor))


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
