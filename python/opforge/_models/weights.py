"""The tensors that a checkpoint stores, and which of them have been used."""

import json
import math
import mmap
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from opforge._fields import TEXT, Kind
from opforge._models.folder import Folder

PIECE_BYTES = 8 << 20

Shape = tuple[int, ...]
FLOATS = ("F32", "F16", "BF16")
DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}

MTP_INPUT = "mtp.fc.weight"

# The vision tower, tables that are computed here, and the scales of activations that stay in 16
# bits.
_HARMLESS = re.compile(
    r"^(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\."
    r"|(inv_freq|cos_cached|sin_cached|\.(input|input_global|q|prob)_scale|input_zero_point)$"
)
INSIDE = Kind(
    "a file in the checkpoint's folder",
    lambda name: TEXT.accepts(name) and not name.startswith("/") and ".." not in name.split("/"),
)


class Stored(NamedTuple):
    """A tensor whose shape and dtype have been checked, or with `lead`, one slice of it."""

    store: "Store"
    name: str
    shape: Shape
    lead: tuple[int, ...] = ()
    arrange: Callable[[Tensor], Tensor] | None = None  # From how that lies to `shape`.

    def view(self, *ranges: range) -> Tensor:
        """In the stored dtype. It may be the file's own memory."""
        inside = tuple(slice(r.start, r.stop) for r in ranges)
        index: tuple[Any, ...] = self.lead if self.arrange else (*self.lead, *inside)
        given = self.store.given.get(self.name)
        part = self.store.view(self.name, index) if given is None else given[index]
        return self.arrange(part)[inside] if self.arrange else part

    @property
    def is_random(self) -> bool:
        return self.store.is_random and self.name not in self.store.given

    def read(self, out: Tensor, *ranges: range) -> None:
        if self.is_random:
            fill_randomly(out, self.name)
        else:
            out.copy_(self.view(*ranges))


def fill_randomly(out: Tensor, name: str = "") -> Tensor:
    if name == "embed_tokens.weight":
        return out.normal_(0, 16)  # They dominate every layer's input, which makes routing uniform.
    return out.normal_(float(name.endswith("norm.weight")), 0.02)


class Tensors(Protocol):
    """Names have no "model." or "language_model." before them."""

    def has(self, name: str) -> bool: ...
    def full_name(self, name: str) -> str: ...
    def claim(self, name: str, *shapes: Shape, dtypes: Sequence[str] = FLOATS) -> Stored:
        """Marks a tensor as used. It must have one of `shapes`."""


class Store(Tensors):
    """All of a model's tensors."""

    is_random = False

    def __init__(self) -> None:
        # Each with its shape, and the dtypes that it may have.
        self.claims: dict[str, tuple[Shape, Sequence[str]]] = {}
        self.given: dict[str, Tensor] = {}  # New values, which stand in while they are read.
        self.unread: set[str] = set()  # The starts of names that a family stores and never uses.

    def is_harmless(self, name: str) -> bool:
        """Whether leaving it unread changes no result."""
        if name.startswith("mtp.") and "mtp.norm.weight" not in self.claims:
            return True
        return bool(_HARMLESS.search(name)) or name.startswith(tuple(self.unread))

    def view(self, name: str, index: tuple[int | slice, ...]) -> Tensor:
        raise NotImplementedError

    def unused(self) -> list[str]:
        return []


def short_name(name: str) -> str:
    inner = name.replace("language_model.model.", "").replace("language_model.", "")
    return inner.removeprefix("model.")


def covering(items: range, size: int) -> range:
    """The runs of `size` that `items` touch."""
    return range(items.start // size, math.ceil(items.stop / size))


def _find_files(folder: Folder, named: str | None) -> list[Path]:
    """As transformers does: the file that the config names, or a single one, or else shards."""
    first = named or "model.safetensors"
    index = first if first.endswith(".json") else "model.safetensors.index.json"
    names = {first}
    if first == index or (named is None and not folder.find(first) and folder.find(index)):
        listing = folder.fields(index)
        shards = listing.inner("weight_map")
        names = {shards.require(tensor, INSIDE) for tensor in shards.values}
        if not names:
            raise listing.refusal("weight_map", "name the file of each tensor")
    for name in sorted(names):
        if not folder.find(name):
            raise ValueError(f"the weights {folder.path / name} are missing")
    return [folder.path / name for name in sorted(names)]


class _Shard:
    """One safetensors file, mapped once. The library's own tensors cannot give their pages back,
    and opening it again takes as long as reading a hundred experts."""

    def __init__(self, path: Path) -> None:
        from safetensors import SafetensorError, safe_open

        try:
            safe_open(path, "pt")
        except SafetensorError as error:
            raise ValueError(f"the weights {path} are truncated or damaged: {error}") from None
        with path.open("rb") as file:
            self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self.path, self._start = path, 8 + int.from_bytes(self.memory[:8], "little")
        self.header: dict[str, Any] = json.loads(self.memory[8 : self._start])
        self.header.pop("__metadata__", None)

    def tensor(self, name: str) -> Tensor:
        entry = self.header[name]
        dtype, (begin, end) = DTYPES[entry["dtype"]], entry["data_offsets"]
        data = memoryview(self.memory)[self._start + begin : self._start + end]
        is_aligned = (self._start + begin) % dtype.itemsize == 0
        flat = torch.frombuffer(data if is_aligned else bytearray(data), dtype=dtype)
        return flat.view(entry["shape"])


class _Entry(NamedTuple):
    shard: _Shard
    full_name: str
    shape: Shape
    dtype: str


class Safetensors(Store):
    """One file or shards. Every file's header and length are checked at once. Where shards repeat
    a name, the last one's counts, as in transformers."""

    def __init__(self, folder: Folder, named: str | None = None) -> None:
        super().__init__()
        self._folder = folder.path
        self._shards = [_Shard(file) for file in _find_files(folder, named)]
        self._entries: dict[str, _Entry] = {}
        self._shadowed: list[str] = []
        for shard in self._shards:
            for name, stored in sorted(shard.header.items()):
                short = short_name(name)
                if earlier := self._entries.get(short):
                    self._shadowed.append(f"{earlier.full_name} in {earlier.shard.path.name}")
                self._entries[short] = _Entry(shard, name, tuple(stored["shape"]), stored["dtype"])
        # Pages that have been read count as the process's memory, so they go back every so often.
        self._allowance = max(sum(len(shard.memory) for shard in self._shards) // 100, PIECE_BYTES)
        self._resident = 0

    def has(self, name: str) -> bool:
        return name in self._entries

    def full_name(self, name: str) -> str:
        return self._entries[name].full_name

    def claim(self, name: str, *shapes: Shape, dtypes: Sequence[str] = FLOATS) -> Stored:
        if name not in self._entries:
            raise ValueError(
                f"the weights in {self._folder} lack {name}, which they need to match config.json"
            )
        shard, full_name, shape, dtype = self._entries[name]
        if shape not in shapes or dtype not in dtypes:
            wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            raise ValueError(
                f"{full_name} in {shard.path} must be {' or '.join(dtypes)} {wanted} "
                f"to match config.json, got {dtype} {list(shape)}"
            )
        self.claims[name] = (shape, dtypes)
        return Stored(self, name, shape)

    def view(self, name: str, index: tuple[int | slice, ...]) -> Tensor:
        if self._resident >= self._allowance:
            self._resident = 0
            for shard in self._shards:
                shard.memory.madvise(mmap.MADV_DONTNEED)
        shard, full_name, _, _ = self._entries[name]
        whole = shard.tensor(full_name)
        part = whole[index] if index else whole
        # Some columns of a matrix bring in the pages of all its rows.
        self._resident += len(part) * part.stride(0) * part.itemsize if part.ndim else 0
        return part

    def unused(self) -> list[str]:
        """The tensors that nothing has claimed, but for those that can change no result."""
        return self._shadowed + [
            entry.full_name
            for name, entry in self._entries.items()
            if name not in self.claims
            and not self.is_harmless(name)
            and not (name.endswith(".bias") and self._is_zero(name))
        ]

    def _is_zero(self, name: str) -> bool:
        _, _, shape, dtype = self._entries[name]
        return dtype in FLOATS and (0 in shape or not self.view(name, ()).any())


class Place(NamedTuple):
    """Of one expert's matrix, in tensors that hold all experts."""

    num_experts: int
    expert: int
    turn: int = 0  # Its rows take turns with those of so many matrices.
    turns: int = 1
    is_transposed: bool = False  # Unless it is quantised.


class Stacked(NamedTuple):
    """The slices at a place."""

    tensors: Tensors
    place: Place

    def has(self, name: str) -> bool:
        return self.tensors.has(name)

    def full_name(self, name: str) -> str:
        return self.tensors.full_name(name)

    def claim(self, name: str, *shapes: Shape, dtypes: Sequence[str] = FLOATS) -> Stored:
        count, expert, turn, turns, is_transposed = self.place
        if turns == 1 and not is_transposed:
            whole = self.tensors.claim(name, *((count, *s) for s in shapes), dtypes=dtypes)
            return whole._replace(shape=whole.shape[1:], lead=(expert,))
        is_transposed &= dtypes == FLOATS
        joined = [
            (*(turns * n for n in s[:1]), *s[1:])[:: -1 if is_transposed else 1] for s in shapes
        ]
        whole = self.tensors.claim(name, *((count, *s) for s in joined), dtypes=dtypes)
        return whole._replace(
            shape=shapes[joined.index(whole.shape[1:])],
            lead=(expert,),
            arrange=lambda t: (t.T if is_transposed else t)[turn::turns],
        )


class RandomWeights(Store):
    """For timing, for sizing a model before its weights are fetched, and until updates come."""

    is_random = True

    def __init__(self, stacks_experts: bool = True) -> None:
        super().__init__()
        self._lacks = ("_scale",) if stacks_experts else ("_scale", "experts.gate_up_proj")

    def has(self, name: str) -> bool:
        is_packed = name.endswith(("_packed", "qweight"))
        return not (is_packed or name.endswith(self._lacks) or name.startswith("lm_head."))

    def full_name(self, name: str) -> str:
        return name

    def claim(self, name: str, *shapes: Shape, dtypes: Sequence[str] = FLOATS) -> Stored:
        self.claims[name] = (shapes[0], dtypes)
        return Stored(self, name, shapes[0])
