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
    most_drafts: int = 0

    generated: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    finish_reason: str | None = None
    cached_tokens: int = 0  # Of its prompt, which it did not compute.
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    # One for each block of the prompt that may be shared, and one for the rest, which has the token
    # to draw from.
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
    unsettled: int = 0  # Drafts that steps may yet accept. `computed` and `drawn` leave them out.

    @property
    def length(self) -> int:
        return len(self.prompt) + self.drawn

    @property
    def most_blocks(self) -> int:
        """The last token is never taken, but drafts may go past it."""
        return blocks_for(len(self.prompt) + max(self.max_new_tokens - 1, 0) + self.most_drafts)

    def may_accept(self, number: int) -> int:
        """Of drafts after its draw of that number. Some draws need the host to act: the last, the
        first that may stop, and the one that makes it long. No doubt may reach those."""
        numbers = [self.max_new_tokens - 1, self.penalties.min_new_tokens if self.penalties else -1]
        numbers += [] if self.long_after is None else [self.long_after - len(self.prompt)]
        return max(min(n for n in numbers if n >= number) - number - self.unsettled - 2, 0)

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
