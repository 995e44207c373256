"""Runs planned steps on the device. It never waits for one, so the host can plan the next."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from opforge._models.layers import BLOCK_SIZE, Step
from opforge._models.model import Model
from opforge._ops.elementwise import gather_rows
from opforge._ops.reduce import reduce_max
from opforge._runner import memory
from opforge._runner.caches import Caches, copy_units
from opforge._runner.capacity import Capacity
from opforge._runner.description import Columns, Shape, describe, graph_size
from opforge._runner.plan import Outcome, Plan
from opforge._runner.sampler import Sampler, Scores, as_list, score_prompts
from opforge._runner.staging import download, upload
from opforge._runtime import override

NOT_FINITE = -1
"""In place of a token that was drawn from logits with a NaN or an infinity."""

_MOST_SCORED_AT_ONCE = 512


class Executor:
    """Owns the block tables, and a CUDA graph for each shape of decode step that has come up."""

    def __init__(
        self,
        model: Model,
        caches: Caches,
        capacity: Capacity,
        chunk_tokens: int,
        batch_invariant: bool,
    ) -> None:
        self._batch_invariant = batch_invariant
        self.model, self.caches, self.capacity = model, caches, capacity
        self._device, rows, windows = model.ranks.device, capacity.sequences, len(model.windows)

        def empty(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=self._device)

        self._rotary_table = model.arch.rope.table(capacity.longest * BLOCK_SIZE).to(self._device)
        self._block_tables = empty(windows, capacity.slots, capacity.longest, dtype=torch.int32)
        self._sampler = Sampler(capacity, model.vocab_size, self._device)
        # The latest draws, the largest logit of each, a -1, and then the description of a step.
        tokens = max(chunk_tokens, rows)
        largest = Shape(tokens, rows, rows, windows, penalizes=True, scored=tokens)
        self._buffer = empty(2 * rows + 1 + sum(largest.lengths()), dtype=torch.int64).fill_(-1)
        self._results, self._description = self._buffer[: 2 * rows], self._buffer[2 * rows + 1 :]
        # By the time that prompts are scored, the layers' share of the workspace is free.
        spare = memory.workspace_bytes(model, chunk_tokens, 0) // 2
        self._scored_at_once = min(
            max(spare // memory.logits_bytes(model), 1), _MOST_SCORED_AT_ONCE
        )
        # Of the latest step.
        self.shape = Shape(0, 0, 0, windows)
        self.logits = empty(rows, model.vocab_size, dtype=torch.float32)
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}

    def launch(self, plan: Plan) -> Callable[[], Outcome]:
        """Start a step, and return what waits for it."""
        for window, slot, first, blocks in plan.entries:
            if blocks:
                upload(self._block_tables[window, slot, first:], blocks)
        copy_units(self.caches.states, plan.restored_states)
        self._sampler.prepare(plan)
        shape = Shape.of(plan, len(self.model.windows))
        if is_graphed := shape.is_decode and self.model.ranks.can_capture:
            size = min(graph_size(shape.tokens), self.capacity.sequences)
            shape = shape._replace(tokens=size, sequences=size, draws=size)
        self.shape, no_token = shape, len(self._results)
        upload(self._description, describe(plan, shape, no_token + 1, no_token))
        prompt_scores = None
        if is_graphed:
            self.graph(shape).replay()
        else:
            prompt_scores = self.run(shape)
        copy_units(self.caches.states, plan.state_copies)
        for place, copies in plan.block_copies.items():
            copy_units(self.caches.paged[place], copies)
        scores = None if shape.top is None else self._sampler.scores(shape)
        return self._fetch(len(plan.draws), scores, prompt_scores)

    def run(self, shape: Shape) -> Scores | None:
        """The step that the buffer describes. Returns the scores of its prompts."""
        model, c = self.model, Columns.within(self._description, shape)
        tokens = self._tokens_at(c.sources)
        last = self._tokens_at(c.counted_sources) if shape.penalizes else None
        sequences = (c.seq_lens, None if shape.is_decode else c.cu_seqlens, c.slots, c.has_state)
        steps = [
            Step(
                c.positions,
                slot_mapping,
                gather_rows(table, c.slots),
                *sequences,
                self._rotary_table,
            )
            for slot_mapping, table in zip(
                c.slot_mappings.view(shape.windows, -1), self._block_tables, strict=True
            )
        ]
        logits, scores = self.logits[: shape.draws], None
        with override(constant_weights=True, batch_invariant=self._batch_invariant):
            of_blocks = ([steps[place] for place in model.window_places], self.caches.of_blocks)
            hidden = model.transform(
                model.embed(tokens), *of_blocks, None if shape.is_decode else c.picks
            )
            if shape.scored:
                scores = score_prompts(
                    model, hidden[shape.draws :], c.targets, shape.prompt_top, self._scored_at_once
                )
            if shape.draws:
                model.logits(hidden[: shape.draws], logits)
        self._sampler.draw(logits, shape, c, last, self._buffer[: shape.draws])
        reduce_max(logits, out=self._peaks(self._results)[: shape.draws])
        return scores

    def _tokens_at(self, sources: Tensor) -> Tensor:
        return gather_rows(self._buffer[:, None], sources)[:, 0]

    def _peaks(self, results: Tensor) -> Tensor:
        return results[self.capacity.sequences :].view(torch.float32)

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

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def _fetch(self, count: int, *scores: Scores | None) -> Callable[[], Outcome]:
        results = download(self._results)
        of_draws, of_prompts = ([download(column) for column in some or ()] for some in scores)
        on_gpu = self._device.type == "cuda"
        arrived = torch.cuda.current_stream(self._device).record_event() if on_gpu else None

        def wait() -> Outcome:
            if arrived is not None:
                arrived.synchronize()
            rows = zip(results[:count].tolist(), self._peaks(results)[:count].tolist(), strict=True)
            tokens = [token if math.isfinite(peak) else NOT_FINITE for token, peak in rows]
            return Outcome(tokens, as_list(of_draws), as_list(of_prompts))

        return wait
