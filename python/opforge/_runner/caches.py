"""The memory of the KV cache and the recurrent states. It outlives the graphs that use it."""

from itertools import chain

import torch
from torch import Tensor

from opforge._models.model import Model
from opforge._ops.cache import block_copy
from opforge._runner.capacity import Capacity, pools_of
from opforge._runner.plan import Copies
from opforge._runner.staging import uploaded


class Caches:
    def __init__(self, model: Model, capacity: Capacity) -> None:
        self.states: list[Tensor] = []
        self.paged: list[list[Tensor]] = [[] for _ in model.windows]
        self.of_blocks: list[list[Tensor]] = [[] for _ in model.blocks]
        pools = pools_of(model, capacity.slots)
        for own, wanted, place in zip(self.of_blocks, pools, model.window_places, strict=True):
            for is_paged, shape, dtype in wanted:
                count = capacity.blocks[place] if is_paged else capacity.slots
                own.append(torch.empty((count, *shape), dtype=dtype, device=model.ranks.device))
                (self.paged[place] if is_paged else self.states).append(own[-1])
        for own, block in zip(self.of_blocks, model.blocks, strict=True):
            if block.lender:
                own += self.of_blocks[model.blocks.index(block.lender)]


def copy_units(pools: list[Tensor], copies: Copies) -> None:
    if pools and copies:
        block_copy(pools, None, uploaded(chain.from_iterable(copies), pools[0].device).view(-1, 2))
