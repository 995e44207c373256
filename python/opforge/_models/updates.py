"""New values for a loaded model's weights, written in place as they come."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

import torch
from torch import Tensor

from opforge._models.loader import Job, Loader
from opforge._models.source import EMBEDDINGS, HEAD
from opforge._models.weights import DTYPES, short_name

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

# Mixtral's checkpoints, and transformers' model of them.
_SYNONYMS = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


def _canonical(name: str) -> str:
    return ".".join(_SYNONYMS.get(word, word) for word in short_name(name).split("."))


class Updater:
    """Tensors are named as in the checkpoint, or as in transformers' model. A quantised matrix is
    written once all its tensors have come, which may take several calls."""

    def __init__(self, loader: Loader, is_tied: bool) -> None:
        self._loader, self._store, self._is_tied = loader, loader.source.tensors, is_tied

    @cached_property
    def _names(self) -> dict[str, str]:
        """The stored ones, by their canonical forms."""
        names = {_canonical(name): name for name in self._store.claims}
        either = names.get(EMBEDDINGS) or names.get(HEAD)
        return {EMBEDDINGS: either, HEAD: either} | names if self._is_tied and either else names

    @cached_property
    def _jobs(self) -> dict[str, list[Job]]:
        jobs = defaultdict(list)
        for job in self._loader.jobs:
            for name in {part.name for part in job.parts}:
                jobs[name].append(job)
        return dict(jobs)

    def _read_with(self, name: str) -> set[str]:
        return {part.name for job in self._jobs.get(name, ()) for part in job.parts}

    def whole(self, tensors: NamedTensors) -> list[tuple[str, Tensor]]:
        """All of them checked, with no quantised matrix given in part."""
        pairs = tensors.items() if isinstance(tensors, Mapping) else tensors
        stored = dict(pair for name, tensor in pairs for pair in self.checked(name, tensor))
        for name in stored:
            if lacking := self._read_with(name) - stored.keys():
                raise ValueError(f"{name!r} must come with {min(lacking)!r}")
        return list(stored.items())

    def checked(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """The stored tensors that this one stands for."""
        key = _canonical(name)
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise ValueError(f"{name!r} must be a tensor with values, got {tensor!r:.60}")
        if stored := self._names.get(key):
            shape, dtypes = self._store.claims[stored]
            if tensor.shape != shape or tensor.dtype not in map(DTYPES.get, dtypes):
                raise ValueError(
                    f"{name!r} must be {' or '.join(dtypes)} {list(shape)}, "
                    f"got {tensor.dtype} {list(tensor.shape)}"
                )
            if stored.endswith("g_idx") and not torch.equal(
                tensor.cpu(), self._store.view(stored, ())
            ):
                raise ValueError(
                    f"{name!r} must stay as it is, since it decides the weights' layout"
                )
            yield stored, tensor
        elif (stacked := _STACKED.fullmatch(key)) and tensor.ndim == 3:
            words = stacked[2].split("_")
            if f"{stacked[1]}.{len(tensor)}.{words[0]}_proj.weight" in self._names:
                raise ValueError(f"{name!r} must hold every expert, got {len(tensor)}")
            for expert, matrix in enumerate(tensor):
                for word, rows in zip(words, matrix.tensor_split(len(words)), strict=True):
                    yield from self.checked(f"{stacked[1]}.{expert}.{word}_proj.weight", rows)
        elif not self._store.is_harmless(key) and not key.endswith((".qzeros", "_zero_point")):
            raise ValueError(f"the model has no weight named {name!r}")

    def write(self, checked: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in checked:
            self._write(name, tensor)
        if self._loader.device.type == "cuda":  # The next step loads its weights early.
            torch.cuda.synchronize(self._loader.device)

    @torch.inference_mode()
    def _write(self, name: str, tensor: Tensor) -> None:
        given, together = self._store.given, self._read_with(name)
        if not together:  # It is another rank's, or only describes the layout.
            return
        given[name] = tensor
        if not together <= given.keys():
            given[name] = tensor.clone()  # The caller may fill the same memory with the next.
            return
        try:
            for job in self._jobs[name]:
                for _ in job.run():
                    pass
        finally:
            for done in together:
                del given[done]
