"""A loaded model with its caches, which runs one call at a time."""

from collections.abc import Callable

import torch

from opforge._models.model import Model
from opforge._runner import memory
from opforge._runner.caches import Caches
from opforge._runner.call import Call
from opforge._runner.capacity import Capacity, cache_bytes, least_capacity, plan_capacity
from opforge._runner.executor import Executor
from opforge._runner.generation import Report
from opforge._runner.pace import Costs, Pace
from opforge._runner.pools import Pools
from opforge._runner.prefixes import Prefix, PrefixTree
from opforge._runner.scheduler import Scheduler
from opforge._runner.sequence import Sequence


class Engine:
    """Its methods need the model's lock."""

    def __init__(
        self, model: Model, max_sequences: int, chunk_tokens: int, budget: int, keeps_prefixes: bool
    ) -> None:
        self.model, self._budget, self._keeps_prefixes = model, budget, keeps_prefixes
        self._max_sequences, self._chunk_tokens = max_sequences, chunk_tokens
        self.executor: Executor | None = None
        self._tree = PrefixTree(model.mtp is not None)
        self._costs = Costs(model) if model.caching.drafter else None
        self.make_pace: Callable[[Costs], Pace] = Pace
        self._kept: Pools | None = None  # What the executor's caches hold, between calls.
        self._call: Call | None = None

    @property
    def cache_bytes(self) -> int:
        return cache_bytes(self.model, self.executor.capacity) if self.executor else 0

    def make_way(self, forgets_prefixes: bool = False) -> None:
        if self._call is not None:
            self._call.make_way()
        if forgets_prefixes or not (self._call and self._call.has_ended):
            self._kept, self._tree = None, PrefixTree(self.model.mtp is not None)

    def set_batch_invariant(self, wanted: bool) -> None:
        """Pools, graphs and cached prefixes are of one setting."""
        if wanted != self.model.is_batch_invariant:
            self.make_way(forgets_prefixes=True)
            self.release()
            self.model.is_batch_invariant = wanted

    def start(
        self, sequences: list[Sequence], report_of: Callable[[Sequence], Report], is_streamed: bool
    ) -> Call:
        self.make_way(not self._keeps_prefixes)
        for s in sequences:
            if len(sequences) == 1 and not self._keeps_prefixes:
                path = [Prefix(None)]  # Nothing could share it.
            elif s.sample_index == 0:
                path = self._tree.path(s.prompt, s.prompt_logprobs, s.is_long)
            s.prefixes = path
        limits = (self._max_sequences, self._chunk_tokens, self._budget, self._keeps_prefixes)
        executor, capacity = self._reserve(
            self._agreed(plan_capacity(self.model, sequences, *limits))
        )
        executor.follow_settings()
        blocks = dict(zip(self.model.windows, capacity.blocks, strict=True))
        pools = self._kept or Pools(capacity.slots, blocks, self.model.has_states)
        pace = self.make_pace(self._costs) if self._costs else None
        scheduler = Scheduler(
            sequences, pools, capacity.sequences, self._chunk_tokens, self._keeps_prefixes, pace
        )
        self._call = Call(scheduler, executor, report_of, is_streamed)
        self._kept = pools if self._keeps_prefixes else None
        return self._call

    def _agreed(self, capacity: Capacity) -> Capacity:
        least = self.model.ranks.least
        sequences, slots, *blocks = map(least, (*capacity[:2], *capacity.blocks))
        return capacity._replace(sequences=sequences, slots=slots, blocks=tuple(blocks))

    def _reserve(self, wanted: Capacity) -> tuple[Executor, Capacity]:
        """An executor, and how much of it the call may use. It stays for later calls that fit."""
        caches = None
        if self.executor and self._keeps_prefixes:
            has = self.executor.capacity
            same_caches = wanted._replace(
                sequences=has.sequences, slots=has.slots, blocks=has.blocks
            )
            if self.model.ranks.least(self._is_worth_keeping(same_caches, wanted)):
                wanted, caches = same_caches, self.executor.caches
        if caches is None:
            self._kept = None
        # Pools that are kept must be as large as their caches.
        is_reused = (
            self.executor
            and (caches or not self._keeps_prefixes)
            and self.executor.capacity.holds(wanted)
        )
        if self.executor is None or not is_reused:
            self.release()
            with torch.inference_mode():
                caches = caches or Caches(self.model, wanted)
                self.executor = Executor(self.model, caches, wanted, self._chunk_tokens)
        return self.executor, wanted

    def _is_worth_keeping(self, capacity: Capacity, wanted: Capacity) -> bool:
        """For its prefixes, if it has most of the room that the call would get anew."""
        least = least_capacity(self.model, wanted.longest).blocks
        blocks = tuple(
            max(low, 3 * high // 4) for low, high in zip(least, wanted.blocks, strict=True)
        )
        enough = Capacity(3 * wanted.sequences // 4, 1, blocks, wanted.longest)
        return capacity.holds(enough) and cache_bytes(self.model, capacity) <= self._budget

    def release(self) -> None:
        with memory.CAPTURE_LOCK:
            self.executor = None
            memory.release(self.model.ranks.device)
