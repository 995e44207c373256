"""Runs planned steps on the device. It never waits for one, so the host can plan the next."""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import accumulate, chain, repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opforge._models.layers import BLOCK_SIZE, Step
from opforge._models.model import Model
from opforge._ops.cache import block_copy
from opforge._ops.elementwise import gather_rows
from opforge._ops.reduce import reduce_max
from opforge._ops.sampling import sample
from opforge._runner.memory import CAPTURE_LOCK, Capacity
from opforge._runner.scheduler import Chunk, Plan, Sampling
from opforge._runtime import override

NOT_FINITE = -1
"""In place of a token that was drawn from logits with a NaN or an infinity."""


class Shape(NamedTuple):
    """Of a step. In decode, each sequence takes one token and draws one."""

    tokens: int
    sequences: int
    draws: int
    is_decode: bool

    def lengths(self) -> list[int]:
        """Of the columns in `_describe`."""
        return [self.tokens] * 4 + [self.sequences] * 3 + [self.sequences + 1] + [self.draws] * 3


def graph_size(count: int) -> int:
    """The least of 1 to 8, 10, 12, 14, 16, 20, 24 and so on that holds `count` sequences."""
    step = 1 << max(count.bit_length() - 3, 0)
    return -(-count // step) * step


def _cache_slots(chunk: Chunk) -> Iterator[range]:
    begin, end = chunk.positions.start, chunk.positions.stop
    for first in range(begin - begin % BLOCK_SIZE, end, BLOCK_SIZE):
        shift = chunk.sequence.blocks[first // BLOCK_SIZE] * BLOCK_SIZE - first
        yield range(shift + max(first, begin), shift + min(first + BLOCK_SIZE, end))


def _describe(plan: Plan, shape: Shape, first_given: int) -> list[int]:
    """Columns of numbers, end to end, each padded to its length with what the operators ignore."""
    given: list[int] = []
    sources: list[int] = []  # Places in the buffer: among the latest draws, or among the given.
    for chunk in plan.chunks:
        first = first_given + len(given)
        sources += range(first, first + len(chunk.tokens)) or [chunk.row]
        given += chunk.tokens
    chunks, draws = plan.chunks, plan.draws
    slot_mapping = list(chain.from_iterable(run for c in chunks for run in _cache_slots(c)))
    columns = [
        (given, 0),
        (sources, -1),
        (list(chain.from_iterable(c.rotary_rows for c in chunks)), 0),
        (slot_mapping, -1),
        ([c.sequence.slot for c in chunks], -1),
        ([c.positions.stop for c in chunks], 0),
        ([int(c.positions.start > 0) for c in chunks], 0),
        ([0, *accumulate(len(c.positions) for c in chunks)], 0),
        ([d.token for d in draws], 0),
        ([d.sequence.seed for d in draws], 0),
        ([d.number for d in draws], 0),
    ]
    numbers: list[int] = []
    for (column, padding), length in zip(columns, shape.lengths(), strict=True):
        numbers += column + [padding] * (length - len(column))
    return numbers


class Executor:
    """Owns the caches, and a CUDA graph for each size of decode step that has come up."""

    def __init__(self, model: Model, capacity: Capacity, chunk_tokens: int) -> None:
        self.model, self.capacity, self._device = model, capacity, model.ranks.device
        slots = capacity.slots

        def empty(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=self._device)

        self._paged: list[Tensor] = []
        self._states: list[Tensor] = []
        self._pools: list[list[Tensor]] = [[] for _ in model.blocks]
        for own, block in zip(self._pools, model.blocks, strict=True):
            for is_paged, shape, dtype in block.pools:
                own.append(empty(capacity.blocks if is_paged else slots, *shape, dtype=dtype))
                (self._paged if is_paged else self._states).append(own[-1])
        self._rotary_table = model.arch.rope.table(capacity.longest * BLOCK_SIZE).to(self._device)
        self._block_tables = empty(slots, capacity.longest, dtype=torch.int32)
        self._sampling = [
            empty(slots, dtype=dtype)
            for dtype in (torch.float32, torch.int64, torch.float32, torch.float32)
        ]
        self._row_sampling: list[Sampling] = []
        # The latest draws, the largest logit of each, and then the description of a step.
        largest = Shape(max(chunk_tokens, slots), slots, slots, False)
        self._buffer = empty(2 * slots + sum(largest.lengths()), dtype=torch.int64)
        self._results, self._description = self._buffer[: 2 * slots], self._buffer[2 * slots :]
        # Of the latest step.
        self.shape = Shape(0, 0, 0, False)
        self.logits = empty(slots, model.vocab_size, dtype=model.dtype)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def _set_sampling(self, rows: list[Sampling]) -> None:
        """Most calls have one setting for all, which is written once."""
        if rows == self._row_sampling[: len(rows)]:
            return
        self._row_sampling = rows + rows[-1:] * (self.capacity.slots - len(rows))
        for values, column in zip(
            self._sampling, zip(*self._row_sampling, strict=True), strict=True
        ):
            typecode = "f" if values.is_floating_point() else "q"
            values.copy_(self._staged(column, typecode), non_blocking=True)

    def launch(self, plan: Plan) -> Callable[[], list[int]]:
        """Start a step, and return what waits for its draws."""
        for sequence in plan.started:
            row = self._block_tables[sequence.slot, : len(sequence.blocks)]
            row.copy_(self._staged(sequence.blocks, "i"), non_blocking=True)
        self._set_sampling([draw.sequence.sampling for draw in plan.draws])
        count, slots = len(plan.chunks), self.capacity.slots
        tokens = sum(len(chunk.positions) for chunk in plan.chunks)
        is_decode = tokens == count and [d.token for d in plan.draws] == list(range(count))
        shape = Shape(tokens, count, len(plan.draws), is_decode)
        is_graphed = is_decode and self.model.ranks.can_capture
        if is_graphed:
            size = min(graph_size(count), slots)
            shape = Shape(size, size, size, True)
        self.shape = shape
        numbers = self._staged(_describe(plan, shape, len(self._results)))
        self._description[: len(numbers)].copy_(numbers, non_blocking=True)
        self.graph(shape).replay() if is_graphed else self.run(shape)
        for pools, pairs in ((self._paged, plan.block_copies), (self._states, plan.state_copies)):
            if pools and pairs:
                mapping = self._staged(list(chain.from_iterable(pairs))).view(-1, 2)
                block_copy(pools, None, mapping.to(self._device, non_blocking=True))
        return self._fetch(len(plan.draws))

    def run(self, shape: Shape) -> None:
        """The step that the buffer describes."""
        lengths = shape.lengths()
        _, *columns = self._description[: sum(lengths)].split(lengths)
        sources, positions, slot_mapping, slots, seq_lens, has_state, offsets, *draws = columns
        picks, seeds, steps = draws
        tokens = gather_rows(self._buffer[:, None], sources)[:, 0]
        block_table = gather_rows(self._block_tables, slots)
        cu_seqlens = None if shape.is_decode else offsets
        step = Step(
            positions,
            slot_mapping,
            block_table,
            seq_lens,
            cu_seqlens,
            slots,
            has_state,
            self._rotary_table,
        )
        logits = self.logits[: shape.draws]
        with override(constant_weights=True):
            x, drawn = self.model.embed(tokens), None if shape.is_decode else picks
            hidden = self.model.transform(x, repeat(step), self._pools, drawn)
            if shape.draws:
                self.model.logits(hidden, logits)
        temperature, top_k, top_p, min_p = (values[: shape.draws] for values in self._sampling)
        sample(
            logits,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            seeds=seeds,
            steps=steps,
            out=self._buffer[: shape.draws],
        )
        reduce_max(logits, out=self._peaks(self._results)[: shape.draws])

    def _peaks(self, results: Tensor) -> Tensor:
        return results[self.capacity.slots :].view(self.model.dtype)

    def graph(self, shape: Shape) -> torch.cuda.CUDAGraph:
        if shape.tokens not in self._graphs:
            # Graphs never run at once and keep no results, so they can share their memory.
            pool = next((graph.pool() for graph in self._graphs.values()), None)
            graph = torch.cuda.CUDAGraph()
            with CAPTURE_LOCK, torch.cuda.stream(self._capture_stream):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self.run(shape)
                finally:
                    graph.capture_end()
            self._graphs[shape.tokens] = graph
        return self._graphs[shape.tokens]

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def _staged(self, values: Iterable[float], typecode: str = "q") -> Tensor:
        """An array converts a long list several times as fast as PyTorch does."""
        tensor = torch.from_numpy(np.asarray(array(typecode, values)))
        return tensor.pin_memory() if self._device.type == "cuda" else tensor

    def _fetch(self, count: int) -> Callable[[], list[int]]:
        on_host = self._results.to("cpu", non_blocking=True, copy=True)
        on_gpu = self._device.type == "cuda"
        arrived = torch.cuda.current_stream(self._device).record_event() if on_gpu else None

        def wait() -> list[int]:
            if arrived is not None:
                arrived.synchronize()
            rows = zip(on_host[:count].tolist(), self._peaks(on_host)[:count].tolist(), strict=True)
            return [token if math.isfinite(peak) else NOT_FINITE for token, peak in rows]

        return wait
