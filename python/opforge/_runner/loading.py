"""Builds a checkpoint's model on a device, once it is known to fit there."""

from typing import NamedTuple

import torch

from opforge._fields import warn_of
from opforge._models.architecture import Architecture
from opforge._models.layers import Caching
from opforge._models.loader import Loader
from opforge._models.model import Model
from opforge._models.ranks import Ranks
from opforge._models.source import Source
from opforge._models.weights import RandomWeights
from opforge._runner import memory
from opforge._runner.capacity import cache_bytes, least_capacity
from opforge._runner.checkpoint import Checkpoint
from opforge._runner.memory import Memory, size_text


def load(
    arch: Architecture,
    source: Source,
    ranks: Ranks,
    dtype: torch.dtype,
    caching: Caching,
    progress: bool = False,
) -> tuple[Model, Loader]:
    loader = Loader(source, dtype, ranks.device)
    model = Model(arch, loader, ranks, caching)
    warn_of("these tensors of the checkpoint are not used", source.tensors.unused())
    warn_of(
        f"no kernel takes these weights as they are stored, so they are {loader.dtype}",
        loader.dequantised,
    )
    pieces = loader.load()
    if progress and ranks.rank == 0:
        from opforge._terminal import bytes_progress

        pieces = bytes_progress(pieces, loader.total_bytes, "Loading")
    for _ in pieces:
        pass
    return model, loader


class Loading(NamedTuple):
    checkpoint: Checkpoint
    ranks: Ranks
    dtype: torch.dtype
    caching: Caching
    chunk_tokens: int
    max_sequences: int

    def _measure(self, source: Source, free: int) -> Memory:
        """This checks every tensor too."""
        try:
            weights = Loader(source, self.dtype, torch.device("meta"))
            outline = Model(self.checkpoint.arch, weights, self.ranks, self.caching)
            workspace = memory.workspace_bytes(outline, self.chunk_tokens, self.max_sequences)
            sizes = Memory(weights.total_bytes, 0, workspace)
            needed = sum(sizes) + cache_bytes(outline, least_capacity(outline, 1))
            if needed > free:
                raise ValueError(
                    f"too little memory: the model needs {size_text(needed)} on "
                    f"{self.ranks.device}, {size_text(sizes.weights)} of it for weights, "
                    f"and {size_text(free)} is free"
                )
        except ValueError as error:
            arch = self.checkpoint.arch
            defaults = ", ".join(f"{key}={getattr(arch.config, key)}" for key in arch.assumed)
            note = f" (config.json lacks fields, which default to {defaults})" if defaults else ""
            raise ValueError(f"{error}{note}") from None
        return sizes

    def run(self, quantize: str | None, progress: bool) -> tuple[Model, Loader, Memory, int]:
        """With its loader, its sizes, and the bytes that are left for caches."""
        scheme, free = self.checkpoint.scheme(quantize), memory.available_bytes(self.ranks.device)
        source = Source(RandomWeights(), scheme)
        # Only a quantised checkpoint's size is unknown until its weights are fetched.
        if not (self.checkpoint.quantization and self.checkpoint.folder):
            sizes = self._measure(source, free)
        if stored := self.checkpoint.weights():
            source = Source(stored, scheme)
            sizes = self._measure(source, free)
        arch = self.checkpoint.arch
        model, loader = load(arch, source, self.ranks, self.dtype, self.caching, progress)
        return model, loader, sizes, free - sum(sizes)
