"""Where weights come from."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

PIECE_BYTES = 8 << 20

SCALE = "_scale_inv"
"""Added to the name of a quantised matrix, it names its scales."""

_STORED = {None: ("F32", "F16", "BF16"), torch.float8_e4m3fn: ("F8_E4M3",), torch.int32: ("I32",)}


class Format(NamedTuple):
    """Of a quantised matrix."""

    dtype: torch.dtype
    per_element: int  # Weights in each element of its data.
    block_rows: int  # Of one scale.
    block_columns: int
    quantizes_activations: bool = False


class Part(NamedTuple):
    """Some of a stored tensor: a range of each of its first dimensions."""

    name: str
    shape: tuple[int, ...]
    ranges: tuple[range, ...]
    dtype: torch.dtype | None = None  # By default, any float of 16 bits or more.
    matrix: tuple[int, ...] | None = None  # The shape of the quantised weights that it belongs to.


class Source(Protocol):
    def has(self, name: str) -> bool: ...
    def format(self, name: str, depth: int) -> Format | None: ...
    def check(self, part: Part) -> None: ...
    def read(self, part: Part, out: Tensor) -> None: ...


def covering(items: range, size: int) -> range:
    """The runs of `size` that `items` touch."""
    return range(items.start // size, math.ceil(items.stop / size))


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
        self._allowance = max(sum(file.stat().st_size for file in files) // 100, PIECE_BYTES)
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

    def format(self, name: str, depth: int) -> None:
        return None

    def check(self, part: Part) -> None:
        if not self.has(part.name):
            raise ValueError(f"the weights in {self._folder} lack {part.name}")
        file, name, shape, dtype = self._entries[part.name]
        if shape != part.shape or dtype not in _STORED[part.dtype]:
            raise ValueError(
                f"{name} in {file} must be {' or '.join(_STORED[part.dtype])} "
                f"{list(part.shape)} to match the config, "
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

    def format(self, name: str, depth: int) -> None:
        return None

    def check(self, part: Part) -> None:
        pass

    def read(self, part: Part, out: Tensor) -> None:
        mean = 1.0 if part.name.endswith("norm.weight") else 0.0
        out.normal_(mean, 16.0 if part.name == "embed_tokens.weight" else 0.02)
