"""Which tokens each step takes. All of this is bookkeeping on the host.

A sequence takes blocks as it grows. When they run out, the youngest gives its own back, and is
computed again later. A step is planned before the tokens of the one before it are known, and so
before the number of its drafts that were accepted.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from opforge._models.layers import BLOCK_SIZE
from opforge._runner.pace import Pace
from opforge._runner.plan import Chunk, Draw, Outcome, Plan, TableEntries
from opforge._runner.pools import Pools, most_held
from opforge._runner.prefixes import Prefix, Score
from opforge._runner.sequence import Sequence, blocks_for


def _cut(score: Score, top: int) -> Score:
    return score._replace(top=dict(list(score.top.items())[:top]))


class Scheduler:
    def __init__(
        self,
        sequences: Iterable[Sequence],
        pools: Pools,
        max_sequences: int,
        chunk_tokens: int,
        keeps_prefixes: bool = False,
        pace: Pace | None = None,
    ) -> None:
        """Samples of one prompt come together. Each sequence must fit the pools alone."""
        self._waiting, self._running = deque(sequences), list[Sequence]()
        self._pools, self._keeps_prefixes, self._pace = pools, keeps_prefixes, pace
        self._room, self._chunk_tokens = max_sequences, chunk_tokens  # Room for more sequences.
        self._shares = not pools.has_states or pools.slots.available > max_sequences
        self._wanted = Counter(prefix for s in self._waiting for prefix in s.shareable)

    def plan(self) -> Plan | None:
        plan, coming = Plan(), set[Prefix]()
        # Decoding goes first, so that a long prompt holds nothing up.
        has_room = True
        for sequence in sorted(self._running, key=lambda s: s.length - s.computed > 1):
            if sequence.slot < 0 or plan.tokens == self._chunk_tokens:
                continue
            if sequence.computed < len(sequence.prompt):
                coming.update(sequence.shareable[sequence.computed // BLOCK_SIZE :])
            has_room &= self._make_room(sequence, plan)
            self._advance(sequence, plan)
        if has_room:
            self._start_more(plan, coming)
        if self._pace and plan.chunks and all(chunk.row >= 0 for chunk in plan.chunks):
            self._add_drafts(plan, self._pace.choose(len(plan.chunks)))
            plan.rests = self._pace.rests
        self._close(plan)
        return plan if plan.chunks else None

    def commit(self, plan: Plan, outcome: Outcome) -> Iterator[Sequence]:
        """Take a step's results, and yield a sequence each time it gains a token or finishes."""
        scores = iter(outcome.prompt_scores)
        for chunk in plan.chunks:
            s = chunk.sequence
            for position in chunk.scored:
                prefix = s.prefixes[min(position // BLOCK_SIZE, len(s.prefixes) - 1)]
                prefix.scores[position] = _cut(next(scores), s.prompt_logprobs or 0)
            if s.max_new_tokens == 0 and chunk.positions.stop == len(s.prompt):
                s.finish_reason = "length"
                yield s
        if self._pace:
            self._pace.observe(outcome.hits, outcome.guesses)
        for index, ((s, *_), rows) in enumerate(zip(plan.draws, outcome.kept(plan), strict=True)):
            if plan.drafts and not s.finish_reason:
                self._settle(s, plan.allowed[index], len(rows) - 1)
            for row in rows:
                if s.finish_reason:  # It stopped after this step was planned.
                    break
                s.accepted_tokens += row < rows[-1]
                s.generated.append(token := outcome.tokens[row])
                if s.logprobs is not None:
                    s.scores.append(_cut(outcome.scores[row], s.logprobs))
                if token in s.stop_tokens:
                    self.stop(s)
                elif len(s.generated) == s.max_new_tokens:
                    s.finish_reason = "length"
                yield s

    def _settle(self, s: Sequence, drafts: int, accepted: int) -> None:
        s.unsettled, s.drafted_tokens = s.unsettled - drafts, s.drafted_tokens + drafts
        s.computed, s.drawn = s.computed + accepted, s.drawn + accepted
        if s.slot >= 0:
            self._slide(s)

    def stop(self, sequence: Sequence) -> None:
        sequence.finish_reason = "stop"
        if sequence.slot >= 0:
            self._release(sequence)
        elif sequence.drawn < sequence.max_new_tokens:
            self._waiting.remove(sequence)
            self._wanted.subtract(sequence.shareable)

    def _start_more(self, plan: Plan, coming: set[Prefix]) -> None:
        """In order, but past those that wait for a prefix or for their last token."""
        passed: list[Sequence] = []
        while self._waiting and len(passed) < self._room and plan.tokens < self._chunk_tokens:
            sequence = self._waiting[0]
            path = sequence.shareable if self._shares else []
            matched, found = self._pools.find(path)
            if len(sequence.generated) < sequence.drawn or not coming.isdisjoint(path[found:]):
                passed.append(self._waiting.popleft())
            elif self._fits(sequence, path[:found]):
                self._start(self._waiting.popleft(), path, matched, found, plan)
                coming.update(path[found:])
                self._advance(sequence, plan)
            else:
                break
        self._waiting.extendleft(reversed(passed))

    def _lacks(self, sequence: Sequence, place: int, tokens: int) -> int:
        """The blocks that it must still take to reach so many tokens, or its last one."""
        pool, count = self._pools.blocks[place], min(blocks_for(tokens), sequence.most_blocks)
        held = len(sequence.blocks[place]) - pool.first_seen(sequence.computed)
        return max(most_held(count, pool.window) - held, 0)

    def _spare_blocks(self, place: int) -> int:
        """Once every running sequence has room for what it has, and a block more."""
        lacking = sum(self._lacks(s, place, s.length + BLOCK_SIZE) for s in self._running)
        return self._pools.blocks[place].available - lacking

    def _fits(self, sequence: Sequence, found: list[Prefix]) -> bool:
        for place, pool in enumerate(self._pools.blocks):
            units = [pool.units[p] for p in found[pool.first_seen(len(found) * BLOCK_SIZE) :]]
            needed = most_held(blocks_for(sequence.length), pool.window) - len(units)
            if self._running and needed + pool.count_idle(units) > self._spare_blocks(place):
                return False
        slots = self._pools.slots  # A state that is restored in this step is not free before it.
        return slots.available > slots.count_idle(
            slots.units[p] for p in found[-1:] if p in slots.units
        )

    def _seat(self, sequence: Sequence, plan: Plan) -> None:
        sequence.slot, self._room = self._pools.slots.take(), self._room - 1
        self._wanted.subtract(sequence.shareable)
        plan.started.append((sequence, sequence.slot))

    def _start(
        self, sequence: Sequence, path: list[Prefix], matched: int, found: int, plan: Plan
    ) -> None:
        """After `found` blocks of its path, with as many more samples as there is room for."""
        pools, sequence.computed, sequence.row = self._pools, found * BLOCK_SIZE, -1
        if sequence.drawn == 0:
            sequence.cached_tokens = sequence.computed
        state = (
            pools.slots.hold(pools.slots.units[path[found - 1]])
            if found and pools.has_states
            else -1
        )
        self._seat(sequence, plan)
        if state >= 0:
            plan.restored_states.append((state, sequence.slot))
        sequence.blocks = []
        for place, pool in enumerate(pools.blocks):
            first = pool.first_seen(sequence.computed)
            held = [pool.hold(pool.units[prefix]) for prefix in path[first:found]]
            sequence.blocks.append([-1] * first + held)
            plan.entries.append(TableEntries(place, sequence.slot, first, held))
        self._running.append(sequence)
        while self._waiting and self._can_fork(sequence, self._waiting[0]):
            sequence.forks.append(fork := self._waiting.popleft())
            self._seat(fork, plan)
            tail = len(sequence.prompt) % BLOCK_SIZE > 0
            fork.blocks = [[pool.take()] if tail else [] for pool in pools.blocks]

        # A state is saved where waiting prompts part from this one, and where later calls may.
        wanted = [self._wanted[prefix] for prefix in path]
        pairs = enumerate(zip_longest(wanted, wanted[1:], fillvalue=0), 1)
        counts = {count for count, (here, further) in pairs if here > further}
        counts |= {matched, len(path)} if self._keeps_prefixes else set()
        sequence.snapshots = sorted(
            n * BLOCK_SIZE for n in counts if n > found and pools.has_states
        )

    def _can_fork(self, sequence: Sequence, other: Sequence) -> bool:
        return (
            other.prompt_index == sequence.prompt_index
            and other.drawn == sequence.drawn == 0 < sequence.max_new_tokens
            and min(self._room, self._pools.slots.available) > 0
            and all(self._spare_blocks(place) > 0 for place in range(len(self._pools.blocks)))
        )

    def _reach(self, sequence: Sequence) -> int:
        """The tokens that it could hold with all the blocks that are free."""
        pairs = zip(sequence.blocks, self._pools.blocks, strict=True)
        return BLOCK_SIZE * min(len(own) + pool.available for own, pool in pairs)

    def _make_room(self, sequence: Sequence, plan: Plan) -> bool:
        """For its next token, at the cost of younger ones. Returns whether there was some."""
        had_room = True
        while sequence.computed % BLOCK_SIZE == 0 and self._reach(sequence) <= sequence.computed:
            had_room, youngest = False, self._running[-1]
            if youngest is sequence or any(s is youngest for s, *_ in (*plan.chunks, *plan.draws)):
                break
            self._preempt(youngest)
        return had_room

    def _preempt(self, sequence: Sequence) -> None:
        for each in (*reversed(sequence.forks), sequence):
            self._release(each)
            self._waiting.appendleft(each)
            self._wanted.update(each.shareable)
        sequence.forks = []

    def _release(self, sequence: Sequence) -> None:
        """A step still in flight may use them, but it comes before any that they are given to."""
        if sequence in self._running:
            self._running.remove(sequence)
        self._pools.slots.drop(sequence.slot)
        sequence.slot, self._room = -1, self._room + 1
        for own, pool in zip(sequence.blocks, self._pools.blocks, strict=True):
            for block in reversed(own):
                if block >= 0:
                    pool.drop(block)

    def _advance(self, s: Sequence, plan: Plan) -> None:
        begin, length, budget = s.computed, s.length, self._chunk_tokens - plan.tokens
        end = min(length, begin + budget, self._reach(s) - s.unsettled, *s.snapshots[:1])
        if end <= begin:
            return
        shift = s.long_after if s.long_after and s.is_long else 0
        is_scored = s.prompt_logprobs is not None and s.drawn == 0
        plan.chunks.append(
            Chunk(
                s,
                s.slot,
                range(begin, end),
                range(shift + begin, shift + end),
                self._blocks_between(s, begin, end + s.unsettled, plan),
                s.known_tokens(begin, end),
                s.row,
                range(begin, min(end, length - 1) if is_scored else begin),
                s.shareable[begin // BLOCK_SIZE : end // BLOCK_SIZE]
                if begin < len(s.prompt)
                else [],
                s.unsettled,
            )
        )
        s.computed, plan.tokens = end, plan.tokens + end - begin
        if end == length and s.max_new_tokens > 0:
            for each in (s, *self._fork(s, plan)):
                each.row = len(plan.draws)
                plan.draws.append(Draw(each, each.slot, plan.tokens - 1, each.drawn))
                each.drawn += 1

    def _blocks_between(self, s: Sequence, begin: int, end: int, plan: Plan) -> list[list[int]]:
        """For each window. It takes those that it lacks."""
        count = blocks_for(end)
        for place, (own, pool) in enumerate(zip(s.blocks, self._pools.blocks, strict=True)):
            if len(own) < count:
                new = [pool.take() for _ in range(len(own), count)]
                plan.entries.append(TableEntries(place, s.slot, len(own), new))
                own += new
        return [own[begin // BLOCK_SIZE : count] for own in s.blocks]

    def _add_drafts(self, plan: Plan, count: int) -> None:
        """To a step of nothing but decode, if there is room."""
        if (count := min(count, self._chunk_tokens // plan.tokens - 1)) == 0:
            return
        allowed = [min(count, s.may_accept(number)) for s, _, _, number in plan.draws]
        ends = [(s, s.computed + s.unsettled + count) for s, *_ in plan.chunks]
        lacking = sum(max(blocks_for(end) - len(s.blocks[0]), 0) for s, end in ends)
        if not any(allowed) or any(lacking > pool.available for pool in self._pools.blocks):
            return
        plan.drafts, plan.allowed, plan.tokens = count, allowed, plan.tokens * (1 + count)
        for index, (chunk, (s, end)) in enumerate(zip(plan.chunks, ends, strict=True)):
            begin, first_row = chunk.positions.start, chunk.rotary_rows.start
            plan.chunks[index] = chunk._replace(
                positions=range(begin, begin + 1 + count),
                rotary_rows=range(first_row, first_row + 1 + count),
                blocks=self._blocks_between(s, begin, end, plan),
            )
            s.row, s.unsettled = index * (1 + count), s.unsettled + allowed[index]
            plan.draws[index] = plan.draws[index]._replace(token=s.row)

    def _slide(self, sequence: Sequence) -> None:
        """Gives back the blocks that have left its windows."""
        for own, pool in zip(sequence.blocks, self._pools.blocks, strict=True):
            first = end = pool.first_seen(sequence.computed)
            while first > 0 and own[first - 1] >= 0:
                first -= 1
            for number in range(first, end):
                pool.drop(own[number])
                own[number] = -1

    def _fork(self, sequence: Sequence, plan: Plan) -> list[Sequence]:
        """The other samples share its whole blocks, and get copies of the last and of its state."""
        forks, sequence.forks = sequence.forks, []
        whole = sequence.computed // BLOCK_SIZE
        for fork in forks:
            fork.computed = fork.cached_tokens = sequence.computed
            plan.state_copies.append((sequence.slot, fork.slot))
            for place, pool in enumerate(self._pools.blocks):
                theirs, tail = sequence.blocks[place], fork.blocks[place]
                plan.block_copies.setdefault(place, []).extend(
                    zip(theirs[whole:], tail, strict=True)
                )
                first = pool.first_seen(sequence.computed)
                fork.blocks[place] = [-1] * min(first, whole) + [
                    *map(pool.hold, theirs[first:whole]),
                    *tail,
                ]
                plan.entries.append(TableEntries(place, fork.slot, 0, list(fork.blocks[place])))
        self._running += forks
        return forks

    def _close(self, plan: Plan) -> None:
        """What the step computes can be shared from the next on, and what it frees used."""
        slots = self._pools.slots
        for state, _ in plan.restored_states:
            slots.drop(state)
        saved = []
        for chunk in plan.chunks:
            s = chunk.sequence
            if s.snapshots[:1] == [s.computed]:
                prefix = s.prefixes[s.snapshots.pop(0) // BLOCK_SIZE - 1]
                if prefix not in slots.units and slots.available:
                    saved.append(unit := slots.take())
                    slots.remember(prefix, unit)
                    plan.state_copies.append((s.slot, unit))
            for written, pool in zip(chunk.blocks, self._pools.blocks, strict=True):
                for prefix, block in zip(chunk.completed, written, strict=False):
                    pool.remember(prefix, block)
            self._slide(s)
        for unit in saved:
            slots.drop(unit)
        for s, *_ in plan.chunks:
            if s.max_new_tokens == 0 and s.computed == s.length:
                self._release(s)
        for s, *_ in plan.draws:
            if s.drawn == s.max_new_tokens:
                self._release(s)
            elif s.length - 1 == s.long_after:
                self._preempt(s)
