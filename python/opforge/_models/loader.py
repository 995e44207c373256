"""From stored tensors to the operators' weights, without ever holding a second copy."""

import math
from collections.abc import Iterator, Sequence
from operator import itemgetter

import torch
from torch import Tensor

from opforge._models.weights import PIECE_BYTES, SCALE, Part, Source, covering
from opforge._ops.weights import FP8_BLOCK, Fp8Weight, Int4Weight, Weight, map_tensors, parts_of

Rows = tuple[str, int, range]
"""A stored tensor's name, its length, and the rows to take of it."""


class Loader:
    """Layers ask for their weights and get them empty; `load` then fills them all."""

    def __init__(self, source: Source, dtype: torch.dtype, device: torch.device) -> None:
        self.source, self.dtype, self.device = source, dtype, device
        self.total_bytes = 0
        self._jobs: list[tuple[Part, Tensor, range | None]] = []

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        self.total_bytes += tensor.nbytes
        return tensor

    def fill(self, out: Tensor, name: str, shape: tuple[int, ...], *ranges: range) -> Tensor:
        self._add(Part(name, shape, ranges or (range(shape[0]),)), out)
        return out

    def _add(self, part: Part, out: Tensor, rows: range | None = None) -> None:
        """With `rows`, the part is blocks' scales, and `out` gets one for each of those rows."""
        self.source.check(part)
        self._jobs.append((part, out, rows))

    def take(
        self, name: str, shape: tuple[int, ...], *ranges: range, dtype: torch.dtype | None = None
    ) -> Tensor:
        out = self.empty(*map(len, ranges), *shape[len(ranges) :], dtype=dtype)
        return self.fill(out, name, shape, *ranges)

    def stack(self, row: tuple[int, ...], *parts: Rows, multiple: int = 1) -> Tensor:
        """Rows of several tensors, each given by its name, its length and the rows to take, and
        then zeros up to a multiple."""
        counts = [len(rows) for _, _, rows in parts]
        padding = -sum(counts) % multiple
        out = self.empty(sum(counts) + padding, *row)
        *pieces, rest = out.split([*counts, padding])
        for piece, (name, length, rows) in zip(pieces, parts, strict=True):
            self.fill(piece, name, (length, *row), rows)
        rest.zero_()
        return out

    def matrix(
        self, parts: Sequence[Rows], depth: int, columns: range | None = None, multiple: int = 1
    ) -> Weight:
        """As `stack`, for some columns of weights that share a format."""
        weight = self._allocate(parts, depth, columns or range(depth), multiple)
        self._fill_matrix(weight, parts, depth, columns or range(depth))
        return weight

    def experts(self, parts: Sequence[Rows], depth: int, own: range, count: int) -> Weight:
        """A matrix for each of `own`. Names have {} for the expert, or else stack all `count`."""
        named = [[(name.format(expert), n, rows) for name, n, rows in parts] for expert in own]
        weight = self._allocate(named[0], depth, range(depth), 1, len(own))
        for index, expert in enumerate(own):
            stacked = None if "{}" in parts[0][0] else (count, expert)
            self._fill_matrix(
                map_tensors(weight, itemgetter(index)), named[index], depth, range(depth), stacked
            )
        return weight

    def _allocate(
        self, parts: Sequence[Rows], depth: int, columns: range, multiple: int, *leading: int
    ) -> Weight:
        taken = sum(len(rows) for _, _, rows in parts)
        height, form = taken + -taken % multiple, self.source.format(parts[0][0], depth)
        if form is None:
            plain = self.empty(*leading, height, len(columns))
            plain[..., taken:, :].zero_()
            return plain
        is_one_group = form.block_columns >= depth and form.per_element > 1
        if columns.start % (32 if is_one_group else form.block_columns) or (
            form.per_element > 1 and len(columns) % 32
        ):
            raise ValueError(
                f"{parts[0][0]} cannot be cut at columns {columns.start} and {columns.stop}, "
                f"since its scales are for groups of {form.block_columns}: use fewer ranks"
            )
        # Where blocks would not line up, each row gets its own copy of its scales.
        edges = [rows.start for _, _, rows in parts] + [len(rows) for _, _, rows in parts[:-1]]
        block_rows = 1 if any(edge % form.block_rows for edge in edges) else form.block_rows
        data = self.empty(*leading, height, len(columns) // form.per_element, dtype=form.dtype)
        scale_shape = (math.ceil(height / block_rows), math.ceil(len(columns) / form.block_columns))
        scale = self.empty(*leading, *scale_shape, dtype=torch.float32).zero_()
        data[..., taken:, :].view(torch.uint8).zero_()
        if form.per_element > 1:
            return Int4Weight(data, scale)
        return Fp8Weight(data, scale, quantize_activations=form.quantizes_activations)

    def _fill_matrix(
        self,
        weight: Weight,
        parts: Sequence[Rows],
        depth: int,
        columns: range,
        stacked: tuple[int, int] | None = None,
    ) -> None:
        """`stacked` gives the length of a leading dimension of the stored tensors, and an index."""
        data, scale, _ = parts_of(weight)
        lead, index = ((stacked[0],), (range(stacked[1], stacked[1] + 1),)) if stacked else ((), ())
        first = 0
        for name, length, rows in parts:
            form, matrix = self.source.format(name, depth), (*lead, length, depth)
            if (form.dtype if form else self.dtype) != data.dtype:
                raise ValueError(
                    f"{name} must be quantised in the same way as the weights beside it"
                )
            out = data[first : first + len(rows)]
            if form is None or scale is None:
                self._add(Part(name, matrix, (*index, rows, columns)), out)
            else:
                elements = covering(columns, form.per_element)
                self._add(Part(name, matrix, (*index, rows, elements), form.dtype, matrix), out)
                height, width = form.block_rows, form.block_columns
                shape = (*lead, math.ceil(length / height), math.ceil(depth / width))
                ranges = (*index, covering(rows, height), covering(columns, width))
                part = Part(name + SCALE, shape, ranges, None, matrix)
                if len(scale) == len(data) and form.block_rows > 1:
                    self._add(part, scale[first : first + len(rows)], rows)
                else:
                    self._add(part, scale[first // form.block_rows :][: len(ranges[-2])])
            first += len(rows)

    def load(self) -> Iterator[int]:
        """Yields the bytes of each piece that it has read."""
        for part, out, spread_over in self._jobs:
            blocks = (
                out if spread_over is None else out.new_empty([len(r) for r in part.ranges[-2:]])
            )
            # A job with more ranges than dimensions takes one expert of many.
            depth = max(len(part.ranges) - out.ndim, 0)
            before, rows, after = part.ranges[:depth], part.ranges[depth], part.ranges[depth + 1 :]
            row_bytes = math.prod(out.shape[1:]) * out.itemsize
            if part.matrix:  # Count the weights that a row may be made from, as floats.
                row_bytes = 4 * part.matrix[-1] * part.matrix[-2] // part.shape[-2]
            step = max(PIECE_BYTES // max(row_bytes, 1), 1)
            for first in range(0, len(rows), step):
                piece = blocks[first : first + step]
                ranges = (*before, rows[first : first + step], *after)
                self.source.read(part._replace(ranges=ranges), piece[None] if depth else piece)
                yield piece.nbytes
            if spread_over is not None:
                by_row = blocks.repeat_interleave(FP8_BLOCK, 0)
                out.copy_(by_row[spread_over.start % FP8_BLOCK :][: len(out)])
