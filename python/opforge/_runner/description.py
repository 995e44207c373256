"""A plan as columns of numbers, which reach the device in one copy.

A *source* is a place in the executor's buffer. A plan takes it that the step before accepts no
draft. Where it may, the device adds the number accepted to the columns that depend on it.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor

from opforge._models.layers import BLOCK_SIZE, MOST_DRAFTS
from opforge._models.model import Model
from opforge._runner.plan import Chunk, Plan
from opforge._runner.staging import joined

_ZERO = -1
"""A source."""


def graph_size(count: int) -> int:
    """The least of 1 to 8, 10, 12, 14, 16, 20, 24 and so on that holds `count` sequences."""
    step = 1 << max(count.bit_length() - 3, 0)
    return -(-count // step) * step


class Layout(NamedTuple):
    """Of the executor's buffer. The first four parts have a place for each row of logits."""

    draws: int
    peaks: int  # The largest logits, in float32.
    drafts: int  # Each where the draw is that it guesses.
    accepted: int  # Each where its sequence's first draw is.
    no_token: int  # Holds -1.
    description: int

    @staticmethod
    def of(rows: int) -> "Layout":
        return Layout(0, rows, 2 * rows, 3 * rows, 4 * rows, 4 * rows + 1)


class Shape(NamedTuple):
    """All that a step's launches depend on. In decode, each sequence takes a token and its drafts,
    and draws after each."""

    tokens: int
    sequences: int
    draws: int  # Without those after drafts.
    windows: int
    is_decode: bool = False
    penalizes: bool = False
    top: int | None = None  # Of the draws' scores, if there are any.
    scored: int = 0  # Tokens of prompts.
    prompt_top: int = 0
    drafter: str | None = None
    drafts: int = 0
    lags: bool = False  # Whether the step before may have accepted drafts.
    rests: bool = False

    @staticmethod
    def of(plan: Plan, model: Model) -> "Shape":
        count, drawing = len(plan.chunks), [draw.sequence for draw in plan.draws]
        scored = [chunk for chunk in plan.chunks if chunk.scored]
        is_one_each = plan.tokens == count and [d.token for d in plan.draws] == list(range(count))
        return Shape(
            plan.tokens,
            count,
            len(drawing),
            len(model.windows),
            is_one_each or plan.drafts > 0,
            any(s.penalties for s in drawing),
            max((s.logprobs for s in drawing if s.logprobs is not None), default=None),
            sum(len(chunk.scored) for chunk in scored),
            max((chunk.sequence.prompt_logprobs or 0 for chunk in scored), default=0),
            model.caching.drafter,
            plan.drafts,
            any(chunk.lag for chunk in plan.chunks),
            plan.rests,
        )

    @property
    def width(self) -> int:
        return 1 + self.drafts

    @property
    def rows(self) -> int:
        """Of logits."""
        return self.draws * self.width

    def lagging_lengths(self) -> list[int]:
        return [
            *[self.tokens] * 2,
            self.tokens * self.windows,
            self.sequences * self.width,
            self.rows,
            self.rows * (self.drafter == "ngram"),
            self.draws * self.penalizes,
        ]

    def lengths(self) -> list[int]:
        """Of the `Columns`."""
        lagging, looks_ahead = self.lagging_lengths(), self.drafter == "mtp" and not self.is_decode
        cache_slots = self.windows * (self.tokens + self.sequences * MOST_DRAFTS)
        return [
            *lagging,
            sum(lagging) * self.lags,
            self.tokens + self.sequences * looks_ahead + cache_slots * self.lags,
            *[self.sequences] * 2,
            self.sequences + 1,
            self.draws + self.scored,
            self.scored,
            self.draws,
            self.draws * self.penalizes,
            self.draws * (self.drafter is not None),
            self.draws * (self.drafts > 0),
            self.tokens * looks_ahead,
        ]


class Columns(NamedTuple):
    sources: Tensor
    positions: Tensor
    slot_mappings: Tensor  # One for each window, end to end. In a step that lags, their sources.
    seq_lens: Tensor  # With no draft, with one, and so on.
    steps: Tensor
    drawn_positions: Tensor
    counted_sources: Tensor  # Of the token that each draw's penalties have yet to count.
    lags: Tensor  # For each number above, the source of what is to be added to it.

    given: Tensor
    slots: Tensor
    has_state: Tensor
    cu_seqlens: Tensor
    picks: Tensor  # The tokens that are drawn from, and then those that are scored.
    targets: Tensor
    seeds: Tensor
    penalized_slots: Tensor
    drawing_slots: Tensor
    allowed: Tensor
    next_sources: Tensor  # Of the token after each.

    @staticmethod
    def within(numbers: Tensor, shape: Shape) -> "Columns":
        lengths = shape.lengths()
        return Columns(*numbers[: sum(lengths)].split(lengths))


def _cache_slots(chunk: Chunk, place: int) -> Iterator[range]:
    """A range for each run of consecutive blocks."""
    begin, end = chunk.positions.start, chunk.positions.stop + chunk.lag
    blocks = chunk.blocks[place]
    start = blocks[0] * BLOCK_SIZE + begin % BLOCK_SIZE
    for block, following in pairwise(blocks):
        if following != block + 1:
            yield range(start, (block + 1) * BLOCK_SIZE)
            start = following * BLOCK_SIZE
    yield range(start, blocks[-1] * BLOCK_SIZE + (end - 1) % BLOCK_SIZE + 1)


def _padded(numbers: list[int], length: int, padding: int) -> list[int]:
    return numbers + [padding] * (length - len(numbers))


class _Describer:
    def __init__(self, plan: Plan, shape: Shape, layout: Layout) -> None:
        self.plan, self.shape, self.layout = plan, shape, layout
        self.given = array("q")
        self._first_given = layout.description + sum(shape.lagging_lengths()) * (1 + shape.lags)

    def give(self, numbers: Sequence[int]) -> range:
        """Returns their sources."""
        first = self._first_given + len(self.given)
        self.given += array("q", numbers)
        return range(first, first + len(numbers))

    def sources(self) -> Iterator[range]:
        for index, chunk in enumerate(self.plan.chunks):
            yield self.give(chunk.tokens) or range(chunk.row, chunk.row + 1)
            if drafts := self.plan.drafts:
                first = self.layout.drafts + index * (1 + drafts)
                yield range(first, first + drafts)

    def slot_mappings(self) -> Iterator[range | list[int]]:
        padding = self.layout.no_token if self.shape.lags else -1
        for place in range(self.shape.windows):
            for chunk in self.plan.chunks:
                if self.shape.lags:
                    yield self.give(joined(_cache_slots(chunk, place)))[: len(chunk.positions)]
                else:
                    yield from _cache_slots(chunk, place)
            yield [padding] * (self.shape.tokens - self.plan.tokens)

    def next_sources(self, sources: "array[int]", ends: list[int]) -> "array[int]":
        """Of a prompt's samples, which share its cache, the first one's token stands for all."""
        following = sources[1:] + array("q", [_ZERO])
        rows = {draw.token: row for row, draw in reversed(list(enumerate(self.plan.draws)))}
        for (sequence, _, positions, *_), end in zip(self.plan.chunks, ends, strict=True):
            token = sequence.known_tokens(positions.stop, positions.stop + 1) or [-1]
            following[end - 1] = rows[end - 1] if end - 1 in rows else self.give(token)[0]
        return following

    def lags(self) -> list[int]:
        chunks, draws, width = self.plan.chunks, self.plan.draws, self.shape.width
        of_chunks = [self.layout.accepted + c.row if c.lag else _ZERO for c in chunks]
        of_tokens: list[int] = []
        of_sources: list[int] = []
        for chunk, lag in zip(chunks, of_chunks, strict=True):
            of_tokens += [lag] * len(chunk.positions)
            of_sources += _padded([lag], len(chunk.positions), _ZERO)
        of_draws = [of_tokens[draw.token] for draw in draws]
        columns = [
            of_sources,
            of_tokens,
            _padded(of_tokens, self.shape.tokens, _ZERO) * self.shape.windows,
            [lag for lag in of_chunks for _ in range(width)],
            *[[lag for lag in of_draws for _ in range(width)]] * 2,
            of_draws,
        ]
        pairs = zip(columns, self.shape.lagging_lengths(), strict=True)
        return [lag for column, length in pairs for lag in _padded(column[:length], length, _ZERO)]


def describe(plan: Plan, shape: Shape, layout: Layout) -> "array[int]":
    """The `Columns` end to end, each padded with what the operators ignore."""
    chunks, draws, after = plan.chunks, plan.draws, range(shape.width)
    describer, ends = (
        _Describer(plan, shape, layout),
        [*accumulate(len(c.positions) for c in chunks)],
    )
    sources, picks, targets = joined(describer.sources()), [d.token for d in draws], list[int]()
    for chunk, end in zip(chunks, ends, strict=True):
        if scored := chunk.scored:
            picks += range(end - len(chunk.positions), end)[: len(scored)]
            targets += chunk.sequence.prompt[scored.start + 1 : scored.stop + 1]
    nothing = layout.no_token
    # Most steps need few of these.
    columns: list[tuple[Callable[[], Sequence[int]], int]] = [
        (lambda: sources, _ZERO),
        (lambda: joined(c.rotary_rows for c in chunks), 0),
        (lambda: joined(describer.slot_mappings()), 0),
        (lambda: [c.positions.stop - plan.drafts + i for c in chunks for i in after], 0),
        (lambda: [d.number + i for d in draws for i in after], 0),
        (lambda: [len(d.sequence.prompt) + d.number + i for d in draws for i in after], 0),
        (lambda: [sources[d.token] if d.number else nothing for d in draws], nothing),
        (describer.lags, _ZERO),
        (lambda: describer.given, 0),
        (lambda: [c.slot for c in chunks], -1),
        (lambda: [int(c.positions.start > 0) for c in chunks], 0),
        (lambda: [0, *ends], plan.tokens),
        (lambda: picks, 0),
        (lambda: targets, 0),
        (lambda: [d.sequence.seed for d in draws], 0),
        (lambda: [d.slot if d.sequence.penalties else -1 for d in draws], -1),
        (lambda: [d.slot for d in draws], -1),
        (lambda: plan.allowed, 0),
        (lambda: describer.next_sources(sources, ends), 0),
    ]
    lengths = shape.lengths()
    made = [make() if length else [] for (make, _), length in zip(columns, lengths, strict=True)]
    numbers = array("q")
    for column, (_, padding), length in zip(made, columns, lengths, strict=True):
        numbers += array("q", column)
        numbers.fromlist([padding] * (length - len(column)))
    return numbers
