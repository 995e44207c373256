"""What a block is built from, and what it is given at each step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge._models.layers.prompts import Prompts
from opforge._models.loader import Loader
from opforge._models.ranks import Ranks
from opforge._ops.weights import Weight

BLOCK_SIZE = 64
"""The tokens in a block of the KV cache."""
MOST_DRAFTS = 7


class Step(NamedTuple):
    """Where the tokens of one forward pass belong. Without `cu_seqlens` each is a sequence."""

    positions: Tensor  # Rows of `rotary_table`.
    slot_mapping: Tensor
    block_table: Tensor
    seq_lens: Tensor
    cu_seqlens: Tensor | None
    slots: Tensor
    rotary_table: Tensor
    has_state: Tensor | None = None  # For states without a replay buffer.
    is_even: bool = False  # Whether all sequences, padding too, have as many tokens.
    position_axes: Tensor | None = None  # Of each frequency, where `positions` has several rows.
    prompts: Prompts | None = None  # For blocks that expand them, unless under batch invariance.
    layer_inputs: Tensor | None = None  # [tokens, all layers' channels]: per-layer embeddings.


class Pool(NamedTuple):
    """A cache that a block needs, without its first dimension."""

    is_paged: bool  # Indexed by block of tokens, and otherwise by sequence.
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Caching(NamedTuple):
    dtype: torch.dtype  # Of keys and values.
    drafts: int | None = None  # The most that states must be able to take back, if any.
    drafter: str | None = None  # "mtp" needs caches of its own.


class Block(ABC):
    """A norm, and the attention, recurrence or feed-forward network that follows it."""

    pools: Sequence[Pool] = ()
    faster_pools: Sequence[Pool] = ()  # Larger ones that it can take instead.
    lender: "Block | None" = None  # An earlier block, whose pools it reads in place of its own.
    window: int | None = None  # The tokens that it sees of its paged pools.
    expands_prompts = False
    first_weight: Weight  # The largest of those that it reads first.
    upcoming: Weight | None = None  # The next block's, which this one may prefetch.
    post_norm: Tensor | None = None  # The weight of a norm of its output.
    stream_factor: Tensor | None = None  # [1]. It multiplies the residual stream after that.
    is_reduced = False  # Whether it all-reduces its output itself.
    scratch: int  # An upper bound on the values per token that it holds at once.
    routed_bytes, routed_share = 0, 0.0  # Of experts' weights, and what one token reads of them.

    @abstractmethod
    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """From the previous block's output and the residual stream, its own output, which is
        still to be all-reduced, and the new stream."""


@dataclass(frozen=True)
class Layer:
    """One decoder layer while it is being built. Modules are named from inside it."""

    index: int
    hidden_size: int
    norm_options: Mapping[str, Any]
    loader: Loader
    ranks: Ranks
    caching: Caching
    rope_columns: slice  # Of the rotary table.
    prefix: str = ""
    # Shared by a model's layers: the latest block of each kind whose cache a later one may read.
    lenders: dict[str, Any] = field(default_factory=dict)

    def path(self, module: str) -> str:
        return f"{self.prefix}layers.{self.index}.{module}"

    def norm_weight(self, norm: str) -> Tensor:
        return self.loader.take(self.path(f"{norm}.weight"), (self.hidden_size,))

    def then_norm(self, block: Block, norm: str) -> Block:
        block.post_norm = self.norm_weight(norm)
        return block

    def stores(self, module: str) -> bool:
        return self.loader.source.has_matrix(self.path(f"{module}.weight"))
