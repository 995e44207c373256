"""4-bit integers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from opforge._native import ops
from opforge._ops.weights.common import (
    INTERLEAVED,
    codes_in,
    described,
    require,
    require_matrices,
    spread,
)

Int4Layout = Literal["gptq", "gptq_v2", "awq", "compressed_tensors"]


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
            require(
                is_right and t.ndim >= 2 and t.numel() > 0 and t.shape[:-2] == codes.shape[:-2],
                name,
                f"{label} must be matrices of {'floats' if t is scales else 'int32'}, "
                f"got {described(t)}",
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
            require(got == wanted, name, f"{label} must have shape {wanted}, got {got}")

        order = None
        if g_idx is not None:
            complaint = f"g_idx must have {depth} columns, got shape {list(g_idx.shape)}"
            require(g_idx.shape[-1:] == (depth,), name, complaint)
            orders = [act_order(row, group_size) for row in g_idx.reshape(-1, depth)]
            if (order := next((order for order in orders if order is not None), None)) is not None:
                require(codes.ndim == 2, name, "weights in act-order must be one matrix")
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
        require_matrices(name, weight)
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

        nibbles = values.unflatten(-1, (-1, 8))[..., list(INTERLEAVED)].flatten(-2)
        data = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
        words = (scales.view(torch.int32) | zeros.int())[..., 0]
        group = int4_group(depth, group_size)
        words = spread(words, -1, max(group_size // group, 1), math.ceil(depth / group))
        return cls(data.contiguous(), words.contiguous().view(torch.float32))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        words = spread(self._scale.view(torch.int32), -1, self._group, self.shape[-1])
        values = codes_in(self._data)
        packed: Tensor = ((values - (words & 15)) * (words & ~15).view(torch.float32)).to(dtype)
        return packed if self._order is None else packed[..., self._order.argsort()]


def _require_groups(name: str, depth: int, group_size: int) -> None:
    require(group_size > 0, name, f"group_size must be positive, got {group_size}")
    require(
        depth % 32 == 0 and int4_group(depth, group_size) % 32 == 0,
        name,
        f"32 must divide K and the group size, got {depth} and {group_size}",
    )
