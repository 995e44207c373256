"""Which tokens each step takes. All of this is bookkeeping on the host.

A sequence gets all the blocks that it can come to need when it starts, so none is ever evicted. A
step is planned before the tokens of the one before it are known.
"""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from opforge._models.layers import BLOCK_SIZE


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(eq=False)
class Sequence:
    prompt_index: int
    sample_index: int
    prompt: list[int]
    max_new_tokens: int
    seed: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: frozenset[int] = frozenset()
    long_after: int | None = None  # As in `Rope`. On growing past it, a sequence is recomputed.
    generated: list[int] = field(default_factory=list)
    finish_reason: str | None = None

    slot: int = -1
    blocks: list[int] = field(default_factory=list)
    forks: list["Sequence"] = field(default_factory=list)  # Those that wait for its prompt.
    cached: int = 0  # Tokens that steps have taken.
    drawn: int = 0  # Tokens that steps have drawn or will, of which `generated` has those known.
    row: int = -1  # Of its latest draw, among those of that step.

    @property
    def length(self) -> int:
        return len(self.prompt) + self.drawn

    @property
    def backlog(self) -> int:
        """Tokens that no step has taken. The very last one need not be."""
        return self.length - self.cached if self.drawn < self.max_new_tokens else 0

    @property
    def blocks_needed(self) -> int:
        return -(-(len(self.prompt) + self.max_new_tokens - 1) // BLOCK_SIZE)

    @property
    def blocks_shared(self) -> int:
        """With other samples of its prompt. A sequence that may be recomputed shares none."""
        may_be_recomputed = 0 <= (self.long_after or 0) - len(self.prompt) < self.max_new_tokens - 1
        return 0 if may_be_recomputed else len(self.prompt) // BLOCK_SIZE

    def known_tokens(self, begin: int, end: int) -> list[int]:
        """Those in this range that have reached the host."""
        skip = len(self.prompt)
        if begin >= skip:
            return self.generated[begin - skip : end - skip]
        return self.prompt[begin:end] + self.generated[: max(end - skip, 0)]


class Chunk(NamedTuple):
    sequence: Sequence
    positions: range
    rotary_rows: range
    tokens: list[int]  # Empty where the one token is still on the device, in row `row`.
    row: int


class Draw(NamedTuple):
    sequence: Sequence
    token: int  # The one in this step whose logits are drawn from.
    number: int


@dataclass
class Plan:
    started: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    # Sources and destinations, to copy after the step.
    block_copies: list[tuple[int, int]] = field(default_factory=list)
    state_copies: list[tuple[int, int]] = field(default_factory=list)


class Scheduler:
    def __init__(
        self,
        sequences: Iterable[Sequence],
        num_slots: int,
        num_blocks: int,
        chunk_tokens: int,
    ) -> None:
        """Samples of one prompt come together. Each sequence must fit the pools alone."""
        self._waiting, self._running = deque(sequences), list[Sequence]()
        self._free_slots, self._free_blocks = list(range(num_slots)), list(range(num_blocks))
        self._users = Counter[int]()
        self._chunk_tokens = chunk_tokens

    def plan(self) -> Plan | None:
        plan, used = Plan(), 0
        # Decoding goes first, so that a long prompt holds nothing up.
        ready: deque[Sequence] = deque()
        prefilling: list[Sequence] = []
        for running in self._running:
            if backlog := running.backlog:
                (ready if running.drawn and backlog == 1 else prefilling).append(running)
        ready += prefilling
        while used < self._chunk_tokens and (
            sequence := ready.popleft() if ready else self._start_next(plan)
        ):
            used += self._advance(sequence, plan, used)
        return plan if used else None

    def commit(self, plan: Plan, tokens: list[int]) -> list[Sequence]:
        """Take a step's draws, and return the sequences that they made longer."""
        grown = []
        for (sequence, _, _), token in zip(plan.draws, tokens, strict=True):
            if sequence.finish_reason:  # It stopped after this step was planned.
                continue
            sequence.generated.append(token)
            grown.append(sequence)
            stops = token in sequence.stop_tokens
            if stops or len(sequence.generated) == sequence.max_new_tokens:
                sequence.finish_reason = "stop" if stops else "length"
                self._release(sequence)
        return grown

    def _start_next(self, plan: Plan) -> Sequence | None:
        """With as many more samples of its prompt as there is room for."""
        if not self._waiting or not self._try_to_start(self._waiting[0], [], plan):
            return None
        first = self._waiting.popleft()
        shared = first.blocks[: first.blocks_shared]
        while (
            self._waiting
            and self._waiting[0].prompt_index == first.prompt_index
            and self._try_to_start(self._waiting[0], shared, plan)
        ):
            first.forks.append(self._waiting.popleft())
        self._running.append(first)
        return first

    def _try_to_start(self, sequence: Sequence, shared: list[int], plan: Plan) -> bool:
        count = sequence.blocks_needed - len(shared)
        if not self._free_slots or count > len(self._free_blocks):
            return False
        sequence.slot = self._free_slots.pop()
        sequence.blocks = shared + [self._free_blocks.pop() for _ in range(count)]
        self._users.update(sequence.blocks)
        plan.started.append(sequence)
        return True

    def _release(self, sequence: Sequence) -> None:
        """A step still in flight may use them, but it comes before any that they are given to."""
        self._running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self._users.subtract(sequence.blocks)
        self._free_blocks += [block for block in sequence.blocks if self._users[block] == 0]

    def _advance(self, sequence: Sequence, plan: Plan, used: int) -> int:
        begin, length, long_after = sequence.cached, sequence.length, sequence.long_after
        tokens = sequence.known_tokens(begin, begin + self._chunk_tokens - used)
        count = len(tokens) or 1
        sequence.cached = end = begin + count
        positions = rotary_rows = range(begin, end)
        if long_after and length > long_after:
            rotary_rows = range(long_after + begin, long_after + end)
        plan.chunks.append(Chunk(sequence, positions, rotary_rows, tokens, sequence.row))
        if end < length:
            return count

        for fork in sequence.forks:
            fork.cached = end
            plan.state_copies.append((sequence.slot, fork.slot))
            own = slice(sequence.blocks_shared, -(-end // BLOCK_SIZE))
            plan.block_copies += zip(sequence.blocks[own], fork.blocks[own], strict=True)
        for each in (sequence, *sequence.forks):
            each.row = len(plan.draws)
            plan.draws.append(Draw(each, used + count - 1, each.drawn))
            each.drawn += 1
            if end == long_after:
                each.cached = 0
        self._running += sequence.forks
        sequence.forks = []
        return count
