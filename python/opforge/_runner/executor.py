"""Runs planned steps on the device. It never waits for one, so the host can plan the next."""

import math
from collections.abc import Callable
from functools import cached_property
from itertools import takewhile
from operator import eq

import torch
from torch import Tensor

from opforge._models.layers import BLOCK_SIZE, Step
from opforge._models.layers.prompts import plan_prompts
from opforge._models.model import Model
from opforge._ops.elementwise import gather_rows
from opforge._ops.reduce import reduce_max
from opforge._runner import memory
from opforge._runner.caches import Caches, copy_units
from opforge._runner.capacity import Capacity
from opforge._runner.description import Columns, Layout, Shape, describe, graph_size
from opforge._runner.drafters import Taken, drafter_of
from opforge._runner.plan import Outcome, Plan
from opforge._runner.sampler import Sampler, Scores, as_list, score_prompts
from opforge._runner.staging import download, upload
from opforge._runner.tape import Tape
from opforge._runtime import current_settings, override

NOT_FINITE = -1
"""In place of a token that was drawn from logits with a NaN or an infinity."""

_MOST_SCORED_AT_ONCE = 512
_MOST_TAPED_TOKENS = 4  # A tape keeps all its activations, and with more tokens gains little.


def _count_equal(first: list[int], second: list[int]) -> int:
    """At the start of both."""
    return sum(takewhile(bool, map(eq, first, second)))


class Executor:
    """Owns the block tables, and a CUDA graph or a tape for each shape of decode so far."""

    def __init__(self, model: Model, caches: Caches, capacity: Capacity, chunk_tokens: int) -> None:
        self.model, self.caches, self.capacity = model, caches, capacity
        self._chunk_tokens = chunk_tokens
        self._device, rows, windows = model.ranks.device, capacity.sequences, len(model.windows)

        def empty(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=self._device)

        self._rotary_table = model.arch.rope.table(capacity.longest * BLOCK_SIZE).to(self._device)
        self._block_tables = empty(windows, capacity.slots, capacity.longest, dtype=torch.int32)
        drafter, drafts = model.caching.drafter, model.caching.drafts or 0
        self._sampler = Sampler(capacity, 1 + drafts, model.vocab_size, self._device)
        self._drafter = drafter_of(model, capacity, caches, self._sampler)
        tokens = max(chunk_tokens, rows * (1 + drafts))
        largest = Shape(tokens, rows, rows, windows, penalizes=True, scored=tokens)
        largest = largest._replace(drafter=drafter, drafts=drafts, lags=drafts > 0)
        self._layout = layout = Layout.of(largest.rows)
        self._buffer = empty(layout.description + sum(largest.lengths()), dtype=torch.int64).fill_(
            -1
        )
        self._description = self._buffer[layout.description :]
        # By the time that prompts are scored, the layers' share of the workspace is free.
        spare = memory.workspace_bytes(model, chunk_tokens, 0) // 2
        self._scored_at_once = min(
            max(spare // memory.logits_bytes(model), 1), _MOST_SCORED_AT_ONCE
        )
        # Of the latest step.
        self.shape = Shape(0, 0, 0, windows)
        self._chunks: list[range] = []
        self.logits = empty(largest.rows, model.vocab_size, dtype=torch.float32)
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
        self._tapes: dict[Shape, Tape] = {}
        self._taped_settings: object = None

    def follow_settings(self) -> None:
        """Before a call. A tape has those under which it was recorded."""
        if (settings := (current_settings(), torch.get_num_threads())) != self._taped_settings:
            self._tapes, self._taped_settings = {}, settings

    def launch(self, plan: Plan) -> Callable[[], Outcome]:
        """Start a step, and return what waits for it."""
        for window, slot, first, blocks in plan.entries:
            if blocks:
                upload(self._block_tables[window, slot, first:], blocks)
        copy_units(self.caches.states, plan.restored_states)
        self._sampler.prepare(plan)
        if self._drafter:
            self._drafter.prepare(plan)
        self.shape = shape = Shape.of(plan, self.model)
        if is_graphed := shape.is_decode and self.model.ranks.can_capture:
            size = min(graph_size(shape.sequences), self.capacity.sequences)
            self.shape = shape = shape._replace(
                tokens=size * shape.width, sequences=size, draws=size
            )
        upload(self._description, describe(plan, shape, self._layout))
        self._chunks = [chunk.positions for chunk in plan.chunks]
        prompt_scores = None
        if is_graphed:
            self.graph(shape).replay()
        elif self._is_taped(shape):
            self._run_taped(shape)
        else:
            prompt_scores = self.run(shape)
        copy_units(self.caches.states, plan.state_copies)
        for place, copies in plan.block_copies.items():
            copy_units(self.caches.paged[place], copies)
        scores = None if shape.top is None else self._sampler.scores(shape)
        return self._fetch(shape, len(plan.draws), scores, prompt_scores)

    def run(self, shape: Shape) -> Scores | None:
        """The step that the buffer describes. Returns the scores of its prompts."""
        model, c, drafter = self.model, self._columns(shape), self._drafter
        draws, drafts = (self._rows(at, shape) for at in (self._layout.draws, self._layout.drafts))
        steps, logits, scores = self._steps(shape, c), self.logits[: shape.rows], None
        picks = None if shape.is_decode else c.picks
        with override(constant_weights=True, batch_invariant=model.is_batch_invariant):
            if drafter and drafter.guesses(shape):
                drafter.draft(shape, c, steps, drafts)
            tokens = self._at(c.sources)
            last = self._at(c.counted_sources) if shape.penalizes else None
            of_blocks = ([steps[place] for place in model.window_places], self.caches.of_blocks)
            every = model.decode(tokens, *of_blocks, None if model.mtp else picks)
            hidden = gather_rows(every, picks) if model.mtp and picks is not None else every
            if shape.scored:
                scores = score_prompts(
                    model, hidden[shape.rows :], c.targets, shape.prompt_top, self._scored_at_once
                )
            if shape.draws:
                model.logits(hidden[: shape.rows], logits)
            self._sampler.draw(logits, shape, c, last, drafts, draws)
            reduce_max(logits, out=self._peaks(self._buffer)[: shape.rows])
            if drafter:
                following = draws.flatten() if shape.is_decode else self._at(c.next_sources)
                latest = self._accept(shape, c, draws, drafts)
                drafter.follow(shape, c, Taken(steps, every, following, draws, latest))
        return scores

    def _accept(self, shape: Shape, c: Columns, draws: Tensor, drafts: Tensor) -> Tensor | None:
        """Leaves the counts for the next step, and returns `Taken.last`."""
        if not shape.drafts:
            return None if shape.is_decode else c.picks[: shape.draws]
        hits = (draws == drafts)[:, :-1].cumprod(1).sum(1)
        accepted = self._rows(self._layout.accepted, shape)[:, 0]
        return c.picks + torch.minimum(hits, c.allowed, out=accepted)

    def _columns(self, shape: Shape) -> Columns:
        columns = Columns.within(self._description, shape)
        if not shape.lags:
            return columns
        self._description[: len(columns.lags)].add_(self._at(columns.lags))
        return columns._replace(slot_mappings=self._at(columns.slot_mappings))

    def _steps(self, shape: Shape, c: Columns) -> list[Step]:
        """One for each window."""
        mappings = c.slot_mappings.view(shape.windows, -1)
        tables = [gather_rows(table, c.slots) for table in self._block_tables]
        prompts = None
        if self.model.expands_prompts and not (shape.is_decode or self.model.is_batch_invariant):
            counts, lengths = zip(*((len(p), p.stop) for p in self._chunks), strict=True)
            prompts = plan_prompts(counts, lengths, tables[0], BLOCK_SIZE, self._chunk_tokens)
        return [
            Step(
                c.positions,
                slot_mapping,
                table,
                c.seq_lens[shape.drafts :: shape.width],
                None if shape.is_decode and not shape.drafts else c.cu_seqlens,
                c.slots,
                self._rotary_table,
                c.has_state,
                is_even=shape.is_decode,
                prompts=prompts,
            )
            for slot_mapping, table in zip(mappings, tables, strict=True)
        ]

    def _at(self, sources: Tensor) -> Tensor:
        return gather_rows(self._buffer[:, None], sources)[:, 0]

    def _rows(self, first: int, shape: Shape) -> Tensor:
        return self._buffer[first : first + shape.rows].view(shape.draws, shape.width)

    def _peaks(self, buffer: Tensor) -> Tensor:
        return buffer[self._layout.peaks : self._layout.drafts].view(torch.float32)

    def graph(self, shape: Shape) -> torch.cuda.CUDAGraph:
        if shape not in self._graphs:
            # Graphs never run at once and keep no results, so they can share their memory.
            pool = next((graph.pool() for graph in self._graphs.values()), None)
            graph = torch.cuda.CUDAGraph()
            with memory.CAPTURE_LOCK, torch.cuda.stream(self._capture_stream):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self.run(shape)
                finally:
                    graph.capture_end()
            self._graphs[shape] = graph
        return self._graphs[shape]

    def _is_taped(self, shape: Shape) -> bool:
        is_small = shape.is_decode and shape.tokens <= _MOST_TAPED_TOKENS and not shape.scored
        return is_small and self._device.type == "cpu" and self.model.ranks.size == 1

    def _run_taped(self, shape: Shape) -> None:
        if tape := self._tapes.get(shape):
            return tape.replay()
        with Tape() as tape:
            self.run(shape)
        self._tapes[shape] = tape

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def _fetch(self, shape: Shape, count: int, *scores: Scores | None) -> Callable[[], Outcome]:
        results, rows = download(self._buffer[: self._layout.accepted]), count * shape.width
        guesses = self._drafter.guesses(shape) if self._drafter else 0
        of_draws, of_prompts = ([download(column) for column in some or ()] for some in scores)
        on_gpu = self._device.type == "cuda"
        arrived = torch.cuda.current_stream(self._device).record_event() if on_gpu else None

        def wait() -> Outcome:
            if arrived is not None:
                arrived.synchronize()
            pairs = zip(results[:rows].tolist(), self._peaks(results)[:rows].tolist(), strict=True)
            tokens = [token if math.isfinite(peak) else NOT_FINITE for token, peak in pairs]
            drafts = results[self._layout.drafts :][:rows].tolist() if guesses else []
            hits = tuple(
                _count_equal(tokens[first : first + guesses], drafts[first : first + guesses])
                for first in range(0, len(drafts), shape.width)
            )
            return Outcome(tokens, as_list(of_draws), as_list(of_prompts), guesses, hits)

        return wait
