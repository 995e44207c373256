"""A plan as columns of numbers, which reach the device in one copy."""

from collections.abc import Iterator
from itertools import accumulate, chain
from typing import NamedTuple

from torch import Tensor

from opforge._models.layers import BLOCK_SIZE
from opforge._runner.plan import Chunk, Plan


def graph_size(count: int) -> int:
    """The least of 1 to 8, 10, 12, 14, 16, 20, 24 and so on that holds `count` sequences."""
    step = 1 << max(count.bit_length() - 3, 0)
    return -(-count // step) * step


class Shape(NamedTuple):
    """All that a step's launches depend on. In decode, each sequence takes and draws a token."""

    tokens: int
    sequences: int
    draws: int
    windows: int
    is_decode: bool = False
    penalizes: bool = False
    top: int | None = None  # Of the draws' scores, if there are any.
    scored: int = 0  # Tokens of prompts.
    prompt_top: int = 0

    @staticmethod
    def of(plan: Plan, windows: int) -> "Shape":
        count, drawing = len(plan.chunks), [draw.sequence for draw in plan.draws]
        scored = [chunk for chunk in plan.chunks if chunk.scored]
        return Shape(
            plan.tokens,
            count,
            len(drawing),
            windows,
            plan.tokens == count and [draw.token for draw in plan.draws] == list(range(count)),
            any(s.penalties for s in drawing),
            max((s.logprobs for s in drawing if s.logprobs is not None), default=None),
            sum(len(chunk.scored) for chunk in scored),
            max((chunk.sequence.prompt_logprobs or 0 for chunk in scored), default=0),
        )

    def lengths(self) -> list[int]:
        """Of the `Columns`."""
        return [
            *[self.tokens] * 3,
            self.tokens * self.windows,
            *[self.sequences] * 3,
            self.sequences + 1,
            self.draws + self.scored,
            self.scored,
            *[self.draws] * 2,
            *[self.draws * self.penalizes] * 2,
        ]


class Columns(NamedTuple):
    """A *source* is a place in the executor's buffer: among the latest draws, or in `given`."""

    given: Tensor
    sources: Tensor
    positions: Tensor
    slot_mappings: Tensor  # One for each window, end to end.
    slots: Tensor
    seq_lens: Tensor
    has_state: Tensor
    cu_seqlens: Tensor
    picks: Tensor  # The tokens that are drawn from, and then those that are scored.
    targets: Tensor
    seeds: Tensor
    steps: Tensor
    penalized_slots: Tensor
    counted_sources: Tensor  # Of the token that each draw's penalties have yet to count.

    @staticmethod
    def within(numbers: Tensor, shape: Shape) -> "Columns":
        lengths = shape.lengths()
        return Columns(*numbers[: sum(lengths)].split(lengths))


def _cache_slots(chunk: Chunk, place: int) -> Iterator[range]:
    begin, end = chunk.positions.start, chunk.positions.stop
    firsts = range(begin - begin % BLOCK_SIZE, end, BLOCK_SIZE)
    for first, block in zip(firsts, chunk.blocks[place], strict=True):
        shift = block * BLOCK_SIZE - first
        yield range(shift + max(first, begin), shift + min(first + BLOCK_SIZE, end))


def describe(plan: Plan, shape: Shape, first_given: int, no_token: int) -> list[int]:
    """The `Columns` end to end, each padded with what the operators ignore. The two numbers are
    sources: of the first given token, and of a -1."""
    chunks, draws = plan.chunks, plan.draws
    given: list[int] = []
    sources: list[int] = []
    picks, targets = [draw.token for draw in draws], list[int]()
    for chunk in chunks:
        if scored := chunk.scored:
            picks += range(len(sources), len(sources) + len(scored))
            targets += chunk.sequence.prompt[scored.start + 1 : scored.stop + 1]
        first = first_given + len(given)
        sources += range(first, first + len(chunk.tokens)) or [chunk.row]
        given += chunk.tokens
    slot_mappings: list[int] = []
    for place in range(shape.windows):
        slot_mappings += chain.from_iterable(run for c in chunks for run in _cache_slots(c, place))
        slot_mappings += [-1] * (shape.tokens - plan.tokens)
    penalized = draws if shape.penalizes else []
    columns = [
        (given, 0),
        (sources, -1),
        (list(chain.from_iterable(c.rotary_rows for c in chunks)), 0),
        (slot_mappings, -1),
        ([c.slot for c in chunks], -1),
        ([c.positions.stop for c in chunks], 0),
        ([int(c.positions.start > 0) for c in chunks], 0),
        ([0, *accumulate(len(c.positions) for c in chunks)], 0),
        (picks, 0),
        (targets, 0),
        ([d.sequence.seed for d in draws], 0),
        ([d.number for d in draws], 0),
        ([d.slot if d.sequence.penalties else -1 for d in penalized], -1),
        ([sources[d.token] if d.number else no_token for d in penalized], no_token),
    ]
    numbers: list[int] = []
    for (column, padding), length in zip(columns, shape.lengths(), strict=True):
        numbers += column + [padding] * (length - len(column))
    return numbers
