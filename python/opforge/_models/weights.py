"""From stored tensors to the operators' weights, without ever holding a second copy."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

_PIECE_BYTES = 8 << 20


class Part(NamedTuple):
    """Some of a stored tensor: a range of each of its first dimensions."""

    name: str
    shape: tuple[int, ...]
    ranges: tuple[range, ...]


class Source(Protocol):
    def has(self, name: str) -> bool: ...
    def check(self, part: Part) -> None: ...
    def read(self, part: Part, out: Tensor) -> None: ...


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path} must hold a JSON object, got a {type(document).__name__}")
    return document


class Safetensors:
    """A folder of one file or of shards. Every file's header and length are checked at once."""

    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        names = read_json(index).get("weight_map", {}).values() if index.exists() else ()
        files = [folder / name for name in sorted(set(names) or {"model.safetensors"})]
        self._folder = folder
        self._entries: dict[str, tuple[Path, str, tuple[int, ...], str]] = {}
        for file in files:
            opened = self._open(file)
            for name in opened.keys():  # noqa: SIM118
                stored = opened.get_slice(name)
                short = name.replace("language_model.model.", "").replace("language_model.", "")
                entry = (file, name, tuple(stored.get_shape()), stored.get_dtype())
                self._entries[short.removeprefix("model.")] = entry
        # What has been read of an open file stays resident, so it is closed every so often.
        self._allowance = max(sum(file.stat().st_size for file in files) // 100, _PIECE_BYTES)
        self._opened: dict[Path, Any] = {}
        self._resident = 0

    @staticmethod
    def _open(file: Path) -> Any:
        from safetensors import SafetensorError, safe_open

        if not file.is_file():
            raise ValueError(f"the weights {file} are missing")
        try:
            return safe_open(file, "pt")
        except SafetensorError as error:
            raise ValueError(f"the weights {file} are truncated or damaged: {error}") from None

    def has(self, name: str) -> bool:
        return name in self._entries

    def check(self, part: Part) -> None:
        if not self.has(part.name):
            raise ValueError(f"the weights in {self._folder} lack {part.name}")
        file, name, shape, dtype = self._entries[part.name]
        if shape != part.shape or dtype not in ("F32", "F16", "BF16"):
            raise ValueError(
                f"{name} in {file} must be unquantised with the config's shape {list(part.shape)}, "
                f"got {dtype} {list(shape)}"
            )

    def read(self, part: Part, out: Tensor) -> None:
        file, name, _, _ = self._entries[part.name]
        if self._resident >= self._allowance:
            self._opened, self._resident = {}, 0
        if file not in self._opened:
            self._opened[file] = self._open(file)
        self._resident += out.nbytes
        index = tuple(slice(r.start, r.stop) for r in part.ranges)
        out.copy_(self._opened[file].get_slice(name)[index])


class RandomWeights:
    """For timing. The embeddings dominate every layer's input, which makes routing uniform."""

    def has(self, name: str) -> bool:
        return True

    def check(self, part: Part) -> None:
        pass

    def read(self, part: Part, out: Tensor) -> None:
        mean = 1.0 if part.name.endswith("norm.weight") else 0.0
        out.normal_(mean, 16.0 if part.name == "embed_tokens.weight" else 0.02)


class Loader:
    """Layers ask for their weights and get them empty; `load` then fills them all."""

    def __init__(self, source: Source, dtype: torch.dtype, device: torch.device) -> None:
        self.source, self.dtype, self.device = source, dtype, device
        self.total_bytes = 0
        self._jobs: list[tuple[Part, Tensor]] = []

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        self.total_bytes += tensor.nbytes
        return tensor

    def fill(self, out: Tensor, name: str, shape: tuple[int, ...], *ranges: range) -> Tensor:
        part = Part(name, shape, ranges or (range(shape[0]),))
        self.source.check(part)
        self._jobs.append((part, out))
        return out

    def take(
        self, name: str, shape: tuple[int, ...], *ranges: range, dtype: torch.dtype | None = None
    ) -> Tensor:
        out = self.empty(*map(len, ranges), *shape[len(ranges) :], dtype=dtype)
        return self.fill(out, name, shape, *ranges)

    def stack(
        self, row: tuple[int, ...], *parts: tuple[str, int, range], multiple: int = 1
    ) -> Tensor:
        """Rows of several tensors, each given by its name, its length and the rows to take, and
        then zeros up to a multiple."""
        counts = [len(rows) for _, _, rows in parts]
        padding = -sum(counts) % multiple
        out = self.empty(sum(counts) + padding, *row)
        *pieces, rest = out.split([*counts, padding])
        for piece, (name, length, rows) in zip(pieces, parts, strict=True):
            self.fill(piece, name, (length, *row), rows)
        rest.zero_()
        return out

    def load(self) -> Iterator[int]:
        """Yields the bytes of each piece that it has read."""
        for part, out in self._jobs:
            rows, *others = part.ranges
            step = max(_PIECE_BYTES // (math.prod(out.shape[1:]) * out.itemsize or 1), 1)
            for first in range(0, len(rows), step):
                piece = out[first : first + step]
                self.source.read(part._replace(ranges=(rows[first : first + step], *others)), piece)
                yield piece.nbytes
