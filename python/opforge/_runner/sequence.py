"""One continuation of one prompt: what it asks for, and how far it has come."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from opforge._models.layers import BLOCK_SIZE
from opforge._runner.prefixes import Prefix, Score


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Penalties(NamedTuple):
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_new_tokens: int = 0
    logit_bias: Mapping[int, float] = {}


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


@dataclass(eq=False)
class Sequence:
    prompt_index: int
    sample_index: int
    prompt: list[int]
    max_new_tokens: int
    seed: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: frozenset[int] = frozenset()
    long_after: int | None = None  # As in `Rope`. On growing past it, a sequence is recomputed.
    penalties: Penalties | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    generated: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    finish_reason: str | None = None
    cached_tokens: int = 0  # Of its prompt, which it did not compute.
    # One for each block of the prompt. The last has the token to draw from, so it is not shared.
    prefixes: list[Prefix] = field(default_factory=list)

    slot: int = -1
    blocks: list[list[int]] = field(
        default_factory=list
    )  # For each window. -1 has been given back.
    snapshots: list[int] = field(default_factory=list)  # The lengths at which to save its state.
    forks: list["Sequence"] = field(default_factory=list)  # Samples that wait for its prompt.
    computed: int = 0  # Tokens that steps have taken.
    drawn: int = 0  # Tokens that steps have drawn or will, of which `generated` has those known.
    row: int = -1  # Of its latest draw, among those of that step.

    @property
    def length(self) -> int:
        return len(self.prompt) + self.drawn

    @property
    def most_blocks(self) -> int:
        """The last token is never taken."""
        return blocks_for(len(self.prompt) + max(self.max_new_tokens - 1, 0))

    @property
    def is_long(self) -> bool:
        return self.long_after is not None and self.length > self.long_after

    @property
    def shareable(self) -> list[Prefix]:
        was_long = self.long_after is not None and len(self.prompt) > self.long_after
        return self.prefixes[:-1] if self.is_long == was_long else []

    def known_tokens(self, begin: int, end: int) -> list[int]:
        """Those in this range that have reached the host."""
        skip = len(self.prompt)
        if begin >= skip:
            return self.generated[begin - skip : end - skip]
        return self.prompt[begin:end] + self.generated[: max(end - skip, 0)]
