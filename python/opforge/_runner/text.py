from typing import Any


class GrowingText:
    """The text of a growing list of tokens. A token can end inside a character, and its spelling
    can depend on the one before, so each is decoded with its neighbour and may be held back."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._text = tokenizer, ""
        self._context = self._shown = 0  # Counts of tokens.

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
        known = len(self._decode(tokens[self._context : self._shown]))
        added = self._decode(tokens[self._context :])[known:]
        if added and (is_last or not added.endswith("\ufffd")):
            self._text += added
            self._context, self._shown = self._shown, len(tokens)
        return self._text
