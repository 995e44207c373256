"""From stored tensors to the operators' weights, without ever holding a second copy."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opforge._models.formats.int4 import Unpacked, are_alike, read_together
from opforge._models.formats.matrix import PLAIN, Format, Matrix, common_format
from opforge._models.source import Source
from opforge._models.weights import PIECE_BYTES, Place, Shape, Stored, fill_randomly
from opforge._ops.weights import Fp4Weight, Fp8Weight, Int4Weight, Weight, parts_of
from opforge._ops.weights.fp8 import FP8_BLOCK

Rows = tuple[str, int, range]
"""A stored tensor's name, its length, and the rows to take of it."""


class Job(NamedTuple):
    """Fills some weights from `parts`, and yields the bytes of each piece."""

    parts: tuple[Stored, ...]
    run: Callable[[], Iterator[int]]


def _rows_of(weight: Weight, lead: tuple[int, ...], first: int, count: int) -> Weight:
    rows: tuple[int | slice, ...] = (*lead, slice(first, first + count))
    if isinstance(weight, Tensor):
        return weight[rows]
    if isinstance(weight, Int4Weight | Fp4Weight):
        return type(weight)(weight._data[rows], weight._scale[rows])
    height = 1 if weight.scale.shape[-2] == weight.shape[-2] else FP8_BLOCK
    blocks = (*rows[:-1], slice(first // height, math.ceil((first + count) / height)))
    return Fp8Weight(weight.data[rows], weight.scale[blocks])


class Loader:
    """Layers ask for their weights and get them empty; `load` then fills them all."""

    def __init__(self, source: Source, dtype: torch.dtype, device: torch.device) -> None:
        self.source, self.dtype, self.device = source, dtype, device
        self.total_bytes = 0
        self.dequantised: list[str] = []
        self.jobs: list[Job] = []
        self._first_load: list[Callable[[], Iterator[int]]] = []  # The same, some of them joined.

    def add(self, parts: tuple[Stored, ...], run: Callable[[], Iterator[int]]) -> None:
        self.jobs.append(Job(parts, run))
        self._first_load.append(run)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        self.total_bytes += tensor.nbytes
        return tensor

    def take(
        self,
        name: str,
        shape: Shape,
        rows: range | None = None,
        dtype: torch.dtype | None = None,
        arrange: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """A small tensor, or some rows of it."""
        rows = rows or range(shape[0])
        out = self.empty(len(rows), *shape[1:], dtype=dtype)
        stored = self.source.tensors.claim(name, shape)._replace(arrange=arrange)
        self.add((stored,), partial(self._read, stored, rows, out))
        return out

    def stack(self, row: Shape, *parts: Rows, multiple: int = 1) -> Tensor:
        """Rows of several small tensors, and then zeros up to a multiple."""
        counts = [len(rows) for _, _, rows in parts]
        padding = -sum(counts) % multiple
        out = self.empty(sum(counts) + padding, *row).zero_()
        for piece, (name, length, rows) in zip(out.split([*counts, padding]), parts, strict=False):
            stored = self.source.tensors.claim(name, (length, *row))
            self.add((stored,), partial(self._read, stored, rows, piece))
        return out

    def table(self, name: str, shape: tuple[int, int], columns: range, width: int) -> Tensor:
        """Some columns of a matrix, dequantised if need be, in rows of `width`."""
        out, parts = self.empty(shape[0], width), [(name, shape[0], range(shape[0]))]
        self._fill(out[:, : len(columns)], (), [self.source.matrix(name, shape)], parts, columns)
        return out

    def matrix(
        self,
        parts: Sequence[Rows],
        depth: int,
        columns: range | None = None,
        *,
        multiple: int = 1,
        height: int = 0,
    ) -> Weight:
        """Rows of several matrices, and then zeros up to a multiple, or up to `height`."""
        columns, taken = columns or range(depth), sum(len(rows) for _, _, rows in parts)
        matrices = [self.source.matrix(name, (length, depth)) for name, length, _ in parts]
        form = self._choose_format([matrices], parts, depth, columns)
        shape = (max(taken + -taken % multiple, height), len(columns))
        weight = self._allocate(form, shape, taken, [matrices[0].order])
        self._fill(weight, (), matrices, parts, columns)
        return weight

    def experts(
        self,
        parts: Sequence[Rows],
        depth: int,
        own: range,
        count: int,
        is_interleaved: bool = False,
    ) -> Weight:
        """A matrix for each of `own`. Names have {} for the expert, or else stack all `count`.
        Every rank looks at all experts, so that all make the same of them. Interleaved parts are
        gpt-oss's: their rows take turns in one tensor, transposed unless it is quantised."""

        def matrix(expert: int, turn: int, name: str, height: int) -> Matrix:
            place = (
                Place(count, expert, turn, len(parts), True)
                if is_interleaved
                else Place(count, expert)
            )
            return self.source.matrix(
                name.format(expert), (height, depth), None if "{}" in name else place
            )

        experts = [[matrix(e, i, *part[:2]) for i, part in enumerate(parts)] for e in range(count)]
        form = self._choose_format(experts, parts, depth, range(depth))
        taken, orders = sum(n for _, n, _ in parts), [experts[e][0].order for e in own]
        weight = self._allocate(form, (len(own), taken, depth), taken, orders)
        start = len(self._first_load)
        for index, expert in enumerate(own):
            self._fill(weight, (index,), experts[expert], parts, range(depth))
        matrices = [matrix for expert in own for matrix in experts[expert]]
        together = PIECE_BYTES // (parts[0][1] * depth // 2 or 1)
        can_join = together > 1 and are_alike(matrices) and matrices[0].format == form
        if can_join and isinstance(weight, Int4Weight):
            self._first_load[start:] = [partial(self._read_together, matrices, together, weight)]
        elif self.source.tensors.is_random and form.block_rows > 1:
            self._first_load[start:] = [partial(self._quantize_noise, weight)]
        return weight

    def _choose_format(
        self, experts: list[list[Matrix]], parts: Sequence[Rows], depth: int, columns: range
    ) -> Format:
        """The one that all share. What no quantised format can hold is dequantised."""
        matrices = [matrix for expert in experts for matrix in expert]
        form = common_format(list({matrix.format for matrix in matrices}))
        is_cut = len(columns) < depth
        if any(not e[0].goes_with(m) for e in experts for m in e[1:]) or (
            is_cut and any(matrix.order is not None for matrix in matrices)
        ):
            form = PLAIN
        if form == PLAIN and any(m.format != PLAIN or isinstance(m, Unpacked) for m in matrices):
            self.dequantised += [name.replace("{}", "*") for name, _, _ in parts]

        group = form.block_columns
        splits_a_group = columns.start % group != 0 and group < depth
        if is_cut and (
            splits_a_group or (form.kind == "int4" and (columns.start | columns.stop) % 32)
        ):
            raise ValueError(
                f"{parts[0][0]} cannot be cut at columns {columns.start} and {columns.stop}, "
                f"since its scales are for groups of {group}: use fewer ranks"
            )
        # Where blocks would not line up, each row gets its own copy of its scales.
        edges = [rows.start for _, _, rows in parts] + [len(rows) for _, _, rows in parts[:-1]]
        return form._replace(block_rows=1) if any(e % form.block_rows for e in edges) else form

    def _allocate(
        self, form: Format, shape: Shape, taken: int, orders: list[Tensor | None]
    ) -> Weight:
        """With zeros in the rows past `taken`."""
        *leading, height, depth = shape
        if form.kind == "plain":
            plain = self.empty(*shape)
            plain[..., taken:, :].zero_()
            return plain
        if form.kind in ("mxfp4", "nvfp4"):
            weight = Fp4Weight._empty(shape, form.kind == "nvfp4", self.device)
            self.total_bytes += weight._data.nbytes + weight._scale.zero_().nbytes
            weight._data[..., taken:, :].zero_()
            return weight
        is_fp8 = form.kind == "fp8"
        data = self.empty(*leading, height, depth if is_fp8 else depth // 2, dtype=torch.uint8)
        data[..., taken:, :].zero_()
        across = math.ceil(depth / (FP8_BLOCK if is_fp8 else form.block_columns))
        down = math.ceil(height / form.block_rows)
        scale = self.empty(*leading, down, across, dtype=torch.float32).zero_()
        if is_fp8:
            values = data.view(torch.float8_e4m3fn)
            return Fp8Weight(values, scale, quantize_activations=form.quantizes_activations)
        if all(order is None for order in orders):
            return Int4Weight(data, scale)
        in_order = torch.arange(depth, dtype=torch.int32, device="cpu")
        stacked = torch.stack([in_order if order is None else order for order in orders])
        order = self.empty(*leading, depth, dtype=torch.int32)
        return Int4Weight(data, scale, order.copy_(stacked.view(order.shape)))

    def _fill(
        self,
        weight: Weight,
        lead: tuple[int, ...],
        matrices: list[Matrix],
        parts: Sequence[Rows],
        columns: range,
    ) -> None:
        # Whole blocks of scales. On their way, all but 4-bit weights may be float32.
        row_bytes = (
            columns.stop // 2 if isinstance(weight, Int4Weight | Fp4Weight) else 4 * columns.stop
        )
        step = max(PIECE_BYTES // (max(row_bytes, 1) * FP8_BLOCK), 1) * FP8_BLOCK

        def read(matrix: Matrix, rows: range, first: int) -> Iterator[int]:
            for skipped in range(0, len(rows), step):
                piece = rows[skipped : skipped + step]
                out = _rows_of(weight, lead, first + skipped, len(piece))
                matrix.read(piece, columns, out)
                yield sum(t.nbytes for t in parts_of(out)[:2] if t is not None)

        first = 0
        for matrix, (_, _, rows) in zip(matrices, parts, strict=True):
            self.add(matrix.parts, partial(read, matrix, rows, first))
            first += len(rows)

    @staticmethod
    def _read(stored: Stored, rows: range, out: Tensor) -> Iterator[int]:
        stored.read(out, rows)
        yield out.nbytes

    @staticmethod
    def _read_together(matrices: list[Matrix], count: int, weight: Int4Weight) -> Iterator[int]:
        data, scale = (
            t.view(len(matrices), -1, t.shape[-1]) for t in (weight._data, weight._scale)
        )
        for first in range(0, len(matrices), count):
            run = slice(first, first + count)
            out = Int4Weight(data[run].flatten(0, 1), scale[run].flatten(0, 1))
            read_together(matrices[run], out)
            yield out._data.nbytes + out._scale.nbytes

    def _quantize_noise(self, weight: Weight) -> Iterator[int]:
        """One expert at a time, random weights would take longer than real ones."""
        assert isinstance(weight, Fp8Weight)
        count = max(16 * PIECE_BYTES // (4 * weight.data[0].numel()), 1)
        for data, scale in zip(weight.data.split(count), weight.scale.split(count), strict=True):
            made = Fp8Weight.quantize(fill_randomly(scale.new_empty(data.shape)))
            yield data.copy_(made.data).nbytes + scale.copy_(made.scale).nbytes

    def load(self) -> Iterator[int]:
        """Yields the bytes of each piece that it has read."""
        for job in self._first_load:
            yield from job()
