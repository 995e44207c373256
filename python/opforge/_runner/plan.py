"""What the scheduler asks of one step, and what comes of it."""

from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

from opforge._runner.prefixes import Prefix, Score
from opforge._runner.sequence import Sequence

Copies = list[tuple[int, int]]
"""Sources and destinations."""


class Chunk(NamedTuple):
    sequence: Sequence
    slot: int
    positions: range
    rotary_rows: range
    blocks: list[list[int]]  # For each window, those that the positions lie in.
    tokens: list[int]  # Empty where the one token is still on the device, in row `row`.
    row: int
    scored: range  # The positions whose next token is to be scored.
    completed: list[Prefix]  # Those whose blocks it fills.
    lag: int  # Its positions may be so much later, by drafts that the step before accepts.


class Draw(NamedTuple):
    sequence: Sequence
    slot: int
    token: int  # The one in this step whose logits are drawn from.
    number: int


class TableEntries(NamedTuple):
    window: int  # Its place among the windows.
    slot: int
    first: int
    blocks: list[int]


@dataclass
class Plan:
    tokens: int = 0
    started: list[tuple[Sequence, int]] = field(default_factory=list)  # With their slots.
    entries: list[TableEntries] = field(default_factory=list)
    restored_states: Copies = field(default_factory=list)  # Before the step.
    chunks: list[Chunk] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    drafts: int = 0  # Of each chunk, whose last positions they take.
    allowed: list[int] = field(default_factory=list)  # The most of them that each may accept.
    rests: bool = False  # Whether the MTP head only fills its cache, as the next step takes none.
    # After the step.
    state_copies: Copies = field(default_factory=list)
    block_copies: dict[int, Copies] = field(default_factory=dict)  # By the window's place.


class Outcome(NamedTuple):
    """Of a plan: its draws, their scores if any was asked for, and those of its chunks."""

    tokens: list[int]
    scores: list[Score]
    prompt_scores: list[Score]
    guesses: int = 0  # That the drafter made for each sequence,
    hits: tuple[int, ...] = ()  # and how many of its first ones were right.

    def kept(self, plan: Plan) -> list[range]:
        """The rows of each sequence's draws that stand: its first, and one for each draft."""
        firsts = range(0, len(self.tokens), 1 + plan.drafts)
        accepted = map(min, self.hits, plan.allowed) if plan.drafts else repeat(0)
        return [range(first, first + 1 + n) for first, n in zip(firsts, accepted, strict=False)]
