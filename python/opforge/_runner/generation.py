"""What a caller gets of a sequence."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from opforge._runner.sequence import Sequence
from opforge._runner.text import GrowingText, StopStrings


@dataclass(frozen=True)
class Generation:
    """One continuation of one prompt.

    Attributes:
        text: A chat's reply, or else what the tokens add to the prompt's text, without special
            tokens, and up to the stop token or string. Empty if the checkpoint has no tokenizer.
        token_ids: The new tokens, with the one that stopped it.
        finish_reason: "stop" or "length", or `None` while it is being streamed.
        prompt_tokens: The length of the prompt, with its chat template.
        logprobs: If asked for, that of each new token under the model's own distribution.
        top_logprobs: Beside each, those of the likeliest tokens, best first.
        prompt_logprobs: With `prompt_top_logprobs`, the same of the prompt. The first is `None`.
        cached_tokens: Those of the prompt that another sequence had computed.
        drafted_tokens: With `speculate`, the drafts that were verified, of which `accepted_tokens`
            are among the new tokens.
    """

    text: str
    token_ids: list[int]
    finish_reason: str | None
    prompt_index: int
    sample_index: int
    prompt_tokens: int
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    cached_tokens: int = field(default=0, compare=False)
    drafted_tokens: int = field(default=0, compare=False)
    accepted_tokens: int = field(default=0, compare=False)


class Report:
    """Follows one sequence."""

    def __init__(self, sequence: Sequence, text: GrowingText, stops: StopStrings) -> None:
        self._sequence, self._growing, self._stops, self._text = sequence, text, stops, ""

    def meets_a_stop_string(self) -> bool:
        """Takes in its latest token."""
        s = self._sequence
        shown, is_last = (
            s.generated[: len(s.generated) - (s.finish_reason == "stop")],
            bool(s.finish_reason),
        )
        self._text, is_met = self._stops.cut(self._growing.update(shown, is_last), is_last)
        return is_met

    @cached_property
    def _of_prompt(self) -> tuple[Any, Any]:
        if self._sequence.prompt_logprobs is None:
            return None, None
        scores = [
            score
            for prefix in self._sequence.prefixes
            for _, score in sorted(prefix.scores.items())
        ]
        return [None, *(s.logprob for s in scores)], [None, *(dict(s.top) for s in scores)]

    def so_far(self) -> Generation:
        s = self._sequence
        is_scored = s.logprobs is not None
        return Generation(
            self._text,
            list(s.generated),
            s.finish_reason,
            s.prompt_index,
            s.sample_index,
            len(s.prompt),
            [score.logprob for score in s.scores] if is_scored else None,
            [score.top for score in s.scores] if is_scored else None,
            *self._of_prompt,
            s.cached_tokens,
            s.drafted_tokens,
            s.accepted_tokens,
        )
