"""How many drafts a step takes: as many as give the most tokens for its cost.

The cost is reckoned from the model's shape and never from a clock, so that every rank and every run
makes the same choices.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from opforge._models.model import Model
from opforge._models.stack import Stack
from opforge._ops.weights import Weight, bytes_of


class _Machine(NamedTuple):
    """Times are in the bytes of weights that could be read meanwhile."""

    ridge: float  # The tokens whose products take as long as reading their weights.
    block: float  # For each block, whatever its size.
    verifying: float  # And more for each, in a step with drafts.


# Estimates, checked against steps on an H200 and, roughly, on two cores with AVX2.
_MACHINES = {"cuda": _Machine(200, 18e6, 12e6), "cpu": _Machine(6, 1e6, 0)}
_MEMORY = 0.9  # The weight that older steps keep in the rate of acceptance.
_LEAST_GAIN = 1.05  # To make up for what the costs leave out.
_PROBING_SHARE = 0.005  # Of the time, for seeing whether drafts have become worth it.


class _Pass(NamedTuple):
    """Through some blocks and an output layer."""

    machine: _Machine
    blocks: int
    dense: int  # Bytes.
    routed: int
    share: float  # Of the routed bytes, for one token.

    @staticmethod
    def of(model: Model, stack: Stack, head: Weight) -> "_Pass":
        routed = sum(block.routed_bytes for block in stack.blocks)
        dense, routed = map(model.ranks.least, (stack.bytes - routed + bytes_of(head), routed))
        share = max(block.routed_share for block in stack.blocks)
        return _Pass(_MACHINES[model.ranks.device.type], len(stack.blocks), dense, routed, share)

    def cost(self, sequences: int, drafts: int = 0) -> float:
        tokens, (ridge, block, verifying) = sequences * (1 + drafts), self.machine
        read = self.dense + self.routed * (1 - (1 - self.share) ** tokens)
        products = tokens * (self.dense + self.routed * self.share) / ridge
        return read + products + self.blocks * (block + verifying * (drafts > 0))


class Costs:
    def __init__(self, model: Model) -> None:
        most = model.caching.drafts or 0
        self.choices = sorted({*range(min(most, 3) + 1), most})  # Each has its own graphs.
        self._target = _Pass.of(model, model.decoder, model.head)
        self._draft = model.mtp and _Pass.of(model, model.mtp.stack, model.draft_head)
        self.has_head = model.mtp is not None
        self.of_choices = cache(self._of_choices)

    def _of_choices(self, sequences: int) -> list[float]:
        """Over that of a step without drafts."""
        draft = self._draft.cost(sequences) if self._draft else 0
        costs = [self._target.cost(sequences, n) + n * draft for n in self.choices]
        return [cost / costs[0] for cost in costs]


class Pace:
    """Of one call. It takes each draft to be accepted at one rate, if those before it were."""

    def __init__(self, costs: Costs) -> None:
        self._costs, self._hits, self._trials = costs, 0.0, 0.0
        self._blind_steps = math.inf  # Since the last guess.
        self.rests = False  # In the latest step. The head then needs another before it can draft.

    def observe(self, hits: Sequence[int], guesses: int) -> None:
        """Each sequence made so many guesses, of which its first `hits` were right."""
        if guesses:
            self._hits = _MEMORY * self._hits + sum(hits)
            self._trials = _MEMORY * self._trials + sum(min(n + 1, guesses) for n in hits)
            self._blind_steps = 0

    def choose(self, sequences: int) -> int:
        wish, has_rested = self.wish(sequences), self.rests
        self.rests = wish == 0 and self._blind_steps > 0 and self._costs.has_head
        if wish == 0 or has_rested:
            self._blind_steps += 1
            return 0
        if self._is_out_of_date(sequences):
            self._hits = self._trials = 0
        self._blind_steps = 0
        return wish

    def wish(self, sequences: int) -> int:
        """Where the rate is not known, a head probes it with one draft. Look-up guesses in every
        step for nothing, so it waits for a hit."""
        has_head = self._costs.has_head
        if (self._trials if has_head else self._hits) and (
            count := self._best_at((self._hits + 0.5) / (self._trials + 1), sequences)
        ):
            return count
        return int(has_head and self._is_out_of_date(sequences) and self._best_at(1, sequences) > 0)

    def _is_out_of_date(self, sequences: int) -> bool:
        probe = self._costs.of_choices(sequences)[1] - 1
        return self._blind_steps * _PROBING_SHARE > max(probe, 0.1)

    def _best_at(self, rate: float, sequences: int) -> int:
        pairs = zip(self._costs.choices[1:], self._costs.of_choices(sequences)[1:], strict=True)
        gain, count = max((sum(rate**i for i in range(n + 1)) / cost, n) for n, cost in pairs)
        return count if gain > _LEAST_GAIN else 0
