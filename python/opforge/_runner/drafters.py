"""Where drafts come from. Both kinds stay on the device, and so inside a step's graph."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opforge._models.layers import BLOCK_SIZE, Step
from opforge._models.model import Model
from opforge._ops.elementwise import gather_rows
from opforge._ops.sampling import ngram_drafts
from opforge._runner.caches import Caches
from opforge._runner.capacity import Capacity
from opforge._runner.description import Columns, Shape
from opforge._runner.plan import Plan
from opforge._runner.sampler import Sampler
from opforge._runner.staging import upload


class Taken(NamedTuple):
    """What the model has made of a step's tokens."""

    steps: Sequence[Step]
    hidden: Tensor  # Of every token, if there is an MTP head.
    following: Tensor  # Likewise, the token after each.
    draws: Tensor  # [draws, width]
    last: Tensor | None  # The token that each sequence's latest draw came from, unless all did.


class Drafter(ABC):
    """Its tables have a row for each slot, and then one that padding's -1 writes to."""

    @abstractmethod
    def guesses(self, shape: Shape) -> int:
        """For each sequence. They are its drafts, and any more that come free."""

    @abstractmethod
    def draft(self, shape: Shape, c: Columns, steps: Sequence[Step], out: Tensor) -> None:
        """Into `out` [draws, width], before the model runs."""

    @abstractmethod
    def follow(self, shape: Shape, c: Columns, taken: Taken) -> None:
        """After the model has run."""

    def prepare(self, plan: Plan) -> None:  # noqa: B027
        """Before a step, and outside its graph."""


class NgramDrafter(Drafter):
    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        shape = (capacity.slots + 1, capacity.longest * BLOCK_SIZE + 1)
        self._history = torch.empty(shape, dtype=torch.int64, device=device)

    def guesses(self, shape: Shape) -> int:
        return shape.width * shape.is_decode

    def prepare(self, plan: Plan) -> None:
        for sequence, slot in plan.started:
            upload(self._history[slot], sequence.prompt + sequence.generated)

    def draft(self, shape: Shape, c: Columns, steps: Sequence[Step], out: Tensor) -> None:
        ngram_drafts(self._history, c.seq_lens[:: shape.width], shape.width, slots=c.slots, out=out)

    def follow(self, shape: Shape, c: Columns, taken: Taken) -> None:
        """Draws after a rejected draft lie past the end, until later ones replace them."""
        self._history[c.drawing_slots[:, None], c.drawn_positions.view_as(taken.draws)] = (
            taken.draws
        )


class MtpDrafter(Drafter):
    """The head has its own keys and values, so it follows the model over every token."""

    def __init__(
        self, model: Model, capacity: Capacity, pools: Sequence[Sequence[Tensor]], sampler: Sampler
    ) -> None:
        assert model.mtp is not None
        self._model, self._head, self._sampler = model, model.mtp, sampler
        self._pools = pools[len(model.decoder.blocks) :]
        self._place = model.windows.index(None)
        # What predicts each sequence's first draft.
        self._latest = model.embeddings.new_empty((capacity.slots + 1, model.hidden_size))

    def guesses(self, shape: Shape) -> int:
        return shape.drafts

    def draft(self, shape: Shape, c: Columns, steps: Sequence[Step], out: Tensor) -> None:
        hidden, whole, drafts = gather_rows(self._latest, c.slots), steps[self._place], []
        for i in range(shape.drafts):
            logits = self._model.logits(hidden, is_draft=True)
            drafts.append(self._sampler.guess(logits, shape, c, i))
            if i + 1 < shape.drafts:
                step = whole._replace(
                    positions=whole.positions[i :: shape.width],
                    slot_mapping=whole.slot_mapping[i :: shape.width],
                    seq_lens=c.seq_lens[i :: shape.width],
                    cu_seqlens=None,
                )
                hidden = self._head(self._model.embed(drafts[-1]), hidden, step, self._pools)
        torch.stack(drafts, 1, out=out[:, : shape.drafts])

    def follow(self, shape: Shape, c: Columns, taken: Taken) -> None:
        inputs = (self._model.embed(taken.following), taken.hidden, taken.steps[self._place])
        if shape.rests:
            self._head.fill_cache(*inputs, self._pools)
        else:
            self._latest[c.drawing_slots] = self._head(*inputs, self._pools, taken.last)


def drafter_of(
    model: Model, capacity: Capacity, caches: Caches, sampler: Sampler
) -> Drafter | None:
    if model.mtp:
        return MtpDrafter(model, capacity, caches.of_blocks, sampler)
    return NgramDrafter(capacity, model.ranks.device) if model.caching.drafter else None
