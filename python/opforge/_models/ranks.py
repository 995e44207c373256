"""The processes that share a model, and each one's part of it."""

import atexit
import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from opforge._ops.elementwise import copy, vector_add
from opforge._runtime import is_batch_invariant

T = TypeVar("T")


def _start_group(device: torch.device) -> None:
    # Its default arguments would keep the group alive for ever, if it were imported any later.
    importlib.import_module("torch.distributed.nn")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
    else:
        dist.init_process_group("gloo")
        # A thread of gloo's aborts the process if it frees a tensor while Python shuts down.
        atexit.register(end_group)


def end_group() -> None:
    """NCCL first waits for the graphs that use it to go."""
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    @staticmethod
    def join(device: torch.device) -> "Ranks":
        """Those of torch.distributed's default group, which is started here under torchrun."""
        if not (dist.is_available() and dist.is_initialized()):
            if int(os.environ.get("WORLD_SIZE", "1")) == 1:
                return Ranks(device)
            _start_group(device)
        return Ranks(device, dist.get_rank(), dist.get_world_size())

    @property
    def can_capture(self) -> bool:
        return self.device.type == "cuda" and (self.size == 1 or "nccl" in dist.get_backend())

    def share(self, count: int, what: str) -> range:
        """This rank's part of `count` things."""
        if count < self.size:
            raise ValueError(
                f"there must be at most one rank for each of {count} {what}, got {self.size}"
            )
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def share_width(self, width: int, unit: int) -> range:
        """In whole units where there are enough, as tensor cores and groups of scales need."""
        count = -(-width // unit)
        own = (
            scaled(self.share(count, "units"), unit)
            if count >= self.size
            else self.share(width, "channels")
        )
        return range(width)[own.start : own.stop]

    def share_heads(self, num_groups: int, num_heads: int) -> tuple[range, range]:
        """Of the key heads, and of the heads that use them. Where ranks outnumber key heads,
        several hold the same one and share out its group."""
        group = num_heads // num_groups
        if num_groups >= self.size:
            groups = self.share(num_groups, "key heads")
            return groups, scaled(groups, group)
        self.share(num_heads, "heads")
        owners = [rank * num_groups // self.size for rank in range(self.size)]
        own = owners[self.rank]
        holders = Ranks(self.device, self.rank - owners.index(own), owners.count(own))
        return range(own, own + 1), scaled(holders.share(group, "heads of a group"), 1, own * group)

    def share_equally(self, count: int) -> tuple[range, int]:
        """For `concatenate`: this rank's part, and the size that each is padded to."""
        size = count if self.size == 1 else -(-count // (8 * self.size)) * 8
        return range(count)[self.rank * size :][:size], size

    def add(self, x: Tensor) -> Tensor:
        if self.size > 2 and is_batch_invariant():  # An all-reduce's order follows the size.
            return reduce(vector_add, self.gather(x).unbind())
        return self.all_reduce(x) if self.size > 1 else x

    def all_reduce(self, x: Tensor) -> Tensor:
        dist.all_reduce(x)
        return x

    def gather(self, x: Tensor) -> Tensor:
        parts = x.new_empty((self.size, *x.shape))
        dist.all_gather_into_tensor(parts.flatten(0, 1), x)
        return parts

    def concatenate(self, x: Tensor, width: int, out: Tensor | None = None) -> Tensor:
        """The ranks' columns side by side, cut to `width`."""
        whole = copy(self.gather(x).transpose(0, 1)).flatten(1)[:, :width]
        return whole if out is None else copy(whole, out=out)

    def from_first(self, make: Callable[[], T]) -> T:
        """What `make` returns on the first rank, which alone calls it."""
        box = [make() if self.rank == 0 else None]
        if self.size > 1:
            dist.broadcast_object_list(box, device=self.device)
        return cast(T, box[0])

    def least(self, value: int) -> int:
        if self.size == 1:
            return value
        values = torch.tensor([value], device=self.device)
        dist.all_reduce(values, dist.ReduceOp.MIN)
        return int(values)


def scaled(items: range, size: int, offset: int = 0) -> range:
    """The channels of `items` that each have `size` of them."""
    return range(offset + items.start * size, offset + items.stop * size)
