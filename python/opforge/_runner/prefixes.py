"""The tree of all prompts' beginnings, with a node for each block of tokens."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from opforge._models.layers import BLOCK_SIZE


class Score(NamedTuple):
    logprob: float
    top: dict[int, float]


@dataclass(eq=False)
class Prefix:
    """The tokens up to the end of a block. It lives while a sequence or a cache refers to it."""

    parent: "Prefix | None" = field(repr=False)
    scores: dict[int, Score] = field(default_factory=dict)  # Of the token after each position.


class PrefixTree:
    def __init__(self, looks_ahead: bool = False) -> None:
        """An MTP head's keys and values depend on the next token too."""
        self._looks_ahead = looks_ahead
        self._nodes = WeakValueDictionary[Hashable, Prefix]()

    def path(self, prompt: list[int], top: int | None, is_long: bool) -> list[Prefix]:
        """Prompts that are scored, with so many `top` tokens, share their scores too. A block's
        last score is of the next token, which must then be the same as well."""
        path: list[Prefix] = []
        parent, reach = None, BLOCK_SIZE + (top is not None or self._looks_ahead)
        for first in range(0, len(prompt) - BLOCK_SIZE, BLOCK_SIZE):
            key = (id(parent), top, is_long, *prompt[first : first + reach])
            path.append(parent := self._nodes.setdefault(key, Prefix(parent)))
        return [*path, Prefix(parent)]
