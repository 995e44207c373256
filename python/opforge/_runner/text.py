"""The text of a sequence while it grows."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any


class GrowingText:
    """The text of a growing list of tokens. A token can end inside a character, and its spelling
    can depend on the one before, so each is decoded with its neighbour and may be held back."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int] = ()) -> None:
        """With `prompt`, the text is what the tokens add to it, such as a space before a word."""
        self._tokenizer, self._text = tokenizer, ""
        self._shown = 0  # A count of tokens.
        self._context = self._end_of(list(prompt)) if tokenizer is not None else []

    def _end_of(self, prompt: list[int]) -> list[int]:
        """A few tokens that start at a character, which takes at most four."""
        for count in range(4, 8):
            if self._decode(prompt[-count:])[:1] not in ("", "\ufffd"):
                return prompt[-count:]
        return prompt

    def _decode(self, tokens: list[int]) -> str:
        return str(
            self._tokenizer.decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )

    def update(self, tokens: list[int], is_last: bool) -> str:
        """Each result begins with the one before."""
        if self._tokenizer is None:
            return ""
        new = tokens[self._shown :]
        known, whole = self._decode(self._context), self._decode(self._context + new)
        # Only a prompt can end inside a character, which then belongs to this text.
        same = known if self._shown else list(takewhile(bool, map(str.__eq__, known, whole)))
        added = whole[len(same) :]
        if added and (is_last or not added.endswith("\ufffd")):
            self._text += added
            self._context, self._shown = new, len(tokens)
        return self._text


class StopStrings:
    """Finds the first of them in a growing text."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._safe = stops, 0  # No match starts before so many characters.

    def cut(self, text: str, is_last: bool) -> tuple[str, bool]:
        """What can be shown for good, and whether a match has ended it."""
        starts = [at for stop in self._stops if (at := text.find(stop, self._safe)) >= 0]
        if starts or is_last or not self._stops:
            return text[: min(starts, default=None)], bool(starts)
        while not any(stop.startswith(text[self._safe :]) for stop in self._stops):
            self._safe += 1
        return text[: self._safe], False
