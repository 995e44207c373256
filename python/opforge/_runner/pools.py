"""Which blocks of the KV cache and slots of states are in use, and which still hold a prefix."""

from collections import OrderedDict
from collections.abc import Iterable

from opforge._models.layers import BLOCK_SIZE
from opforge._runner.prefixes import Prefix
from opforge._runner.sequence import blocks_for


class Pool:
    """Of numbered units. One that holds a prefix stays as it is until no other is free."""

    def __init__(self, size: int) -> None:
        self._free, self._users = list(reversed(range(size))), [0] * size
        self._idle = OrderedDict[int, None]()  # The one to go first, first.
        self._prefixes: dict[int, Prefix] = {}
        self.units: dict[Prefix, int] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def count_idle(self, units: Iterable[int]) -> int:
        return sum(unit in self._idle for unit in units)

    def take(self) -> int:
        if self._free:
            return self.hold(self._free.pop())
        unit = next(iter(self._idle))
        del self.units[self._prefixes.pop(unit)]
        return self.hold(unit)

    def hold(self, unit: int) -> int:
        self._idle.pop(unit, None)
        self._users[unit] += 1
        return unit

    def drop(self, unit: int) -> None:
        self._users[unit] -= 1
        if self._users[unit] == 0 and unit in self._prefixes:
            self._idle[unit] = None
        elif self._users[unit] == 0:
            self._free.append(unit)

    def remember(self, prefix: Prefix, unit: int) -> None:
        if prefix not in self.units:
            self.units[prefix], self._prefixes[unit] = unit, prefix


def most_held(blocks: int, window: int | None) -> int:
    """Of a sequence's `blocks`, between steps."""
    return blocks if window is None else min(blocks, blocks_for(window - 1) + 1)


class BlockPool(Pool):
    """For all the layers that have one window, or none."""

    def __init__(self, size: int, window: int | None) -> None:
        super().__init__(size)
        self.window = window

    def first_seen(self, position: int) -> int:
        """The number of the first block that a query there sees."""
        return 0 if self.window is None else max(position - self.window + 1, 0) // BLOCK_SIZE


class Pools:
    def __init__(self, slots: int, blocks: dict[int | None, int], has_states: bool) -> None:
        self.slots, self.has_states = Pool(slots), has_states
        self.blocks = [BlockPool(size, window) for window, size in blocks.items()]

    def find(self, path: list[Prefix]) -> tuple[int, int]:
        """The most blocks of a path after which a sequence could go on: by its keys and values
        alone, and with its state too."""
        counts = range(1, len(path) + 1)
        usable = set(counts)
        for pool in self.blocks:
            last_missing = -1
            for count, prefix in zip(counts, path, strict=True):
                if prefix not in pool.units:
                    last_missing = count - 1
                if last_missing >= min(pool.first_seen(count * BLOCK_SIZE), count - 1):
                    usable.discard(count)
        saved = (n for n in usable if not self.has_states or path[n - 1] in self.slots.units)
        return max(usable, default=0), max(saved, default=0)
