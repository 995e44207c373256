"""Packed integers with a scale and a zero point for each row and group of columns."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge._fields import Kind
from opforge._models.formats.matrix import Format, Matrix, require_whole_runs
from opforge._models.weights import Stored, Tensors, covering
from opforge._native import ops
from opforge._ops.weights import Int4Weight, Weight
from opforge._ops.weights.int4 import Int4Layout, act_order, int4_group

WORDS = ("I32",)

GROUP_SIZE = Kind(
    "-1 or a multiple of 32", lambda x: type(x) is int and (x == -1 or (x > 0 and x % 32 == 0))
)


class Packed(NamedTuple):
    """A module's tensors, in the shapes that `pack_int4` describes."""

    layout: Int4Layout
    shape: tuple[int, int]
    group_size: int
    codes: Stored
    zeros: Stored | None  # Symmetric weights need none.
    scales: Stored
    bits: int = 4

    @property
    def parts(self) -> tuple[Stored, ...]:
        return (self.codes, self.scales, *filter(None, [self.zeros]))

    def fetch(self, rows: range, device: torch.device) -> tuple[Tensor, Tensor | None, Tensor]:
        """The codes, zero points and scales of rows that start a word."""

        def part(stored: Stored, along_n: range) -> Tensor:
            if len(rows) == self.shape[0]:
                return stored.view().to(device)
            if self.layout == "compressed_tensors":
                return stored.view(along_n).to(device)
            return stored.view(range(stored.shape[0]), along_n).to(device)

        words = covering(rows, 32 // self.bits)
        codes = part(self.codes, words if self.layout == "awq" else rows)
        return codes, self.zeros and part(self.zeros, words), part(self.scales, rows)


class Int4Matrix(Matrix):
    """Repacked once, on the device that will hold it."""

    def __init__(self, packed: Packed, order: Tensor | None = None) -> None:
        self.packed, self.order, self.parts = packed, order, packed.parts
        self.format = Format("int4", 1, int4_group(packed.shape[1], packed.group_size))

    def _pack(self, rows: range, out: Int4Weight) -> None:
        packed, device = self.packed, out._data.device
        order = None if self.order is None else self.order.to(device)
        tensors = packed.fetch(rows, device)
        ops.pack_int4(out._data, out._scale, *tensors, packed.layout, packed.group_size, order)

    def read(self, rows: range, columns: range, out: Weight) -> None:
        depth, group = self.packed.shape[1], self.format.block_columns
        is_whole = rows.start % 8 == 0 and len(columns) == depth
        if is_whole and isinstance(out, Int4Weight) and out._scale.shape[1] == -(-depth // group):
            return self._pack(rows, out)

        assert isinstance(out, Tensor | Int4Weight)
        device, skipped = (out if isinstance(out, Tensor) else out._data).device, rows.start % 8
        whole = Int4Weight._empty((skipped + len(rows), depth), group, device)
        self._pack(range(rows.start - skipped, rows.stop), whole)
        if isinstance(out, Tensor):
            plain = whole.dequantize()[skipped:]
            plain = plain if self.order is None else plain[:, self.order.argsort()]
            out.copy_(plain[:, columns.start : columns.stop])
        else:
            out._data.copy_(whole._data[skipped:, columns.start // 2 : columns.stop // 2])
            out._scale.copy_(whole._scale[skipped:, [c // group for c in columns[:: out._group]]])


def are_alike(matrices: Sequence[Matrix]) -> bool:
    """Whether `read_together` takes them."""
    kinds = set()
    for matrix in matrices:
        if not isinstance(matrix, Int4Matrix) or matrix.order is not None:
            return False
        layout, shape, group_size, _, zeros, *_ = matrix.packed
        kinds.add((layout, shape, group_size, zeros is None))
    return len(kinds) == 1 and shape[0] % 8 == 0


def read_together(matrices: Sequence[Any], out: Int4Weight) -> None:
    """As one tall matrix, by one copy from pinned memory. Alone, a small expert's copies and
    launch take longer than reading it."""
    packs, device = [matrix.packed for matrix in matrices], out._data.device
    first = packs[0]
    along_n = 0 if first.layout == "compressed_tensors" else 1

    def fetch(parts: list[Stored], dtype: torch.dtype) -> Tensor:
        shape = list(parts[0].shape)
        shape[along_n] *= len(parts)
        staged = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
        torch.cat([part.view() for part in parts], along_n, out=staged)
        return staged.to(device, non_blocking=True)

    codes = fetch([packed.codes for packed in packs], torch.int32)
    zeros = first.zeros and fetch([packed.zeros for packed in packs], torch.int32)
    scales = fetch([packed.scales for packed in packs], torch.float32)
    ops.pack_int4(out._data, out._scale, codes, zeros, scales, first.layout, first.group_size, None)


class Unpacked(Matrix):
    """What no kernel takes, dequantised as it loads: 8 bits, or groups of uneven sizes."""

    def __init__(self, packed: Packed, g_idx: Tensor) -> None:
        self._packed, self._g_idx, self.parts = packed, g_idx, packed.parts

    def read(self, rows: range, columns: range, out: Weight) -> None:
        assert isinstance(out, Tensor)
        packed, bits, skipped = self._packed, self._packed.bits, rows.start % 8
        tensors = packed.fetch(range(rows.start - skipped, rows.stop), out.device)
        codes, zeros, scales = tensors
        if packed.layout != "compressed_tensors":
            codes, zeros, scales = codes.T, None if zeros is None else zeros.T, scales.T
        shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=out.device)

        def unpack(words: Tensor) -> Tensor:
            return (words[..., None] >> shifts & (1 << bits) - 1).flatten(1)

        groups = self._g_idx[columns.start : columns.stop].to(out.device)
        values = unpack(codes)[:, columns.start : columns.stop]
        if zeros is None:
            values = values - 2 ** (bits - 1)
        else:
            borrowed = (2**32 - 1) // (2**bits - 1) * (packed.layout == "gptq")
            values = values - unpack(zeros.T + borrowed).T[: len(values), groups]
        out.copy_((values * scales.float()[:, groups])[skipped:])


def groups_in(depth: int, group_size: int) -> tuple[int, int]:
    """Their size and their number. A size of -1 means one group."""
    size = depth if group_size == -1 else group_size
    return size, math.ceil(depth / size)


def packed_matrix(packed: Packed, tensors: Tensors, g_idx_name: str | None = None) -> Matrix:
    """A stored `g_idx` decides the columns' groups, whatever the config says of act-order."""
    depth = packed.shape[1]
    require_whole_runs(tensors, packed.codes.name, depth)
    if g_idx_name is None or not tensors.has(g_idx_name):
        if packed.bits == 4:
            return Int4Matrix(packed)
        return Unpacked(packed, torch.arange(depth, device="cpu") // packed.group_size)

    g_idx = tensors.claim(g_idx_name, (depth,), dtypes=("I32", "I64")).view()
    if packed.bits == 4:
        with suppress(ValueError):
            return Int4Matrix(packed, act_order(g_idx, packed.group_size))
    _, count = groups_in(depth, packed.group_size)
    if not 0 <= g_idx.min() <= g_idx.max() < count:
        raise ValueError(f"{tensors.full_name(g_idx_name)} must name groups from 0 to {count - 1}")
    return Unpacked(packed, g_idx.clone())
