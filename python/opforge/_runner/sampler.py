"""From the last hidden states to tokens and their log probabilities, all on the device."""

import math
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from opforge._models.model import Model
from opforge._ops.sampling import apply_penalties, sample, token_logprobs
from opforge._runner.capacity import Capacity
from opforge._runner.description import Columns, Shape
from opforge._runner.plan import Plan
from opforge._runner.prefixes import Score
from opforge._runner.sequence import Penalties, Sequence
from opforge._runner.staging import upload, uploaded

Scores = tuple[Tensor, Tensor, Tensor]
"""As `token_logprobs` gives them."""


_NO_PENALTIES = Penalties()


def empty_scores(rows: int, top: int, device: torch.device) -> Scores:
    return (
        torch.empty(rows, dtype=torch.float32, device=device),
        torch.empty((rows, top), dtype=torch.int64, device=device),
        torch.empty((rows, top), dtype=torch.float32, device=device),
    )


def as_list(scores: list[Tensor]) -> list[Score]:
    rows = zip(*(column.tolist() for column in scores), strict=True)
    return [Score(logprob, dict(zip(ids, best, strict=True))) for logprob, ids, best in rows]


def score_prompts(model: Model, hidden: Tensor, targets: Tensor, top: int, step: int) -> Scores:
    """With the logits of only `step` tokens at once."""
    chosen, ids, best = scores = empty_scores(len(hidden), top, hidden.device)
    for first in range(0, len(hidden), step):
        rows = slice(first, first + step)
        out = (chosen[rows], ids[rows], best[rows])
        token_logprobs(model.logits(hidden[rows]), targets[rows], top=top, out=out)
    return scores


def _set_row(row: Tensor, values: Mapping[int, float]) -> None:
    row.zero_()
    if values:
        row[uploaded(values, row.device)] = uploaded(values.values(), row.device, row.dtype)


class Sampler:
    """Holds each draw's options, and each slot's penalties, where a CUDA graph finds them."""

    def __init__(
        self, capacity: Capacity, width: int, vocab_size: int, device: torch.device
    ) -> None:
        """A sequence draws up to `width` tokens in a step."""

        def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        rows = capacity.sequences
        # The fields of `Sampling`, and the first three of `Penalties`.
        self._options = [
            empty(rows, dtype=torch.int64 if i == 1 else torch.float32) for i in range(7)
        ]
        self._written: list[tuple[float, ...]] = []
        self._counts, self._bias = empty(2, capacity.slots * capacity.penalizes, vocab_size)
        self._scores = empty_scores(rows * width, capacity.top, device)

    def prepare(self, plan: Plan) -> None:
        for sequence, slot in plan.started:
            if sequence.penalties:  # Its next draw counts its last token.
                counts = dict.fromkeys(sequence.prompt, -1) | Counter(sequence.generated[:-1])
                _set_row(self._counts[slot], counts)
                self._set_bias(sequence, slot, len(sequence.generated))
        for sequence, slot, _, number in plan.draws:
            if sequence.penalties and number == sequence.penalties.min_new_tokens > 0:
                self._set_bias(sequence, slot, number)
        self._set_options([draw.sequence for draw in plan.draws])

    def _set_bias(self, sequence: Sequence, slot: int, number: int) -> None:
        *_, min_new_tokens, bias = sequence.penalties or _NO_PENALTIES
        barred = sequence.stop_tokens if number < min_new_tokens else ()
        known = (token for token in barred if 0 <= token < self._bias.shape[1])
        _set_row(self._bias[slot], {**bias, **dict.fromkeys(known, -math.inf)})

    def _set_options(self, sequences: list[Sequence]) -> None:
        """Most calls have one setting for all, which is written once."""
        rows: list[tuple[float, ...]] = [
            s.sampling + (s.penalties or _NO_PENALTIES)[:3] for s in sequences
        ]
        if rows != self._written[: len(rows)]:
            self._written = rows + rows[-1:] * (len(self._options[0]) - len(rows))
            for out, column in zip(self._options, zip(*self._written, strict=True), strict=True):
                upload(out, column)

    def scores(self, shape: Shape) -> Scores:
        chosen, ids, best = (column[: shape.rows] for column in self._scores)
        return chosen, ids[:, : shape.top], best[:, : shape.top]

    def guess(self, logits: Tensor, shape: Shape, columns: Columns, index: int) -> Tensor:
        """A draft, with the noise of the draw that it will be held against. Its penalties leave
        out the latest tokens, which are not to be counted yet."""
        return self._sample(logits, shape, columns, index, columns.penalized_slots)

    def draw(
        self,
        logits: Tensor,
        shape: Shape,
        columns: Columns,
        last: Tensor | None,
        drafts: Tensor,
        out: Tensor,
    ) -> None:
        """`last` has the tokens that the penalties have yet to count. `drafts` and `out` are
        [draws, width]. A draft is counted once it is accepted, so the draws come in turn."""
        slots, first = columns.penalized_slots, None if shape.drafts else out[:, 0]
        draws = [self._sample(logits[:: shape.width], shape, columns, 0, slots, last, first)]
        for i in range(shape.drafts):
            if shape.penalizes:
                slots = slots.where((draws[i] == drafts[:, i]) & (columns.allowed > i), -1)
            rows = logits[i + 1 :: shape.width]
            draws.append(self._sample(rows, shape, columns, i + 1, slots, draws[i]))
        if shape.drafts:
            torch.stack(draws, 1, out=out)
        if shape.top is not None:
            token_logprobs(logits, out.flatten(), top=shape.top, out=self.scores(shape))

    def _sample(
        self,
        logits: Tensor,
        shape: Shape,
        columns: Columns,
        index: int,
        slots: Tensor,
        counted: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        temperature, top_k, top_p, min_p, repetition, presence, frequency = (
            values[: shape.draws] for values in self._options
        )
        if shape.penalizes:
            penalties = {"repetition": repetition, "presence": presence, "frequency": frequency}
            state = (self._counts, slots, counted)
            logits = apply_penalties(logits, *state, bias=self._bias, **penalties)
        filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        steps = columns.steps[index :: shape.width]
        return sample(logits, **filters, seeds=columns.seeds, steps=steps, out=out)
