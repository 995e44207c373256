"""Blocks that follow one another on a residual stream, and the norm that ends it."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from torch import Tensor

from opforge._models.architecture import Architecture
from opforge._models.layers import Block, Step
from opforge._models.loader import Loader
from opforge._models.ranks import Ranks
from opforge._ops.elementwise import gather_rows
from opforge._ops.norm import residual_rms_norm, rms_norm, rms_norm_add


class Stack:
    def __init__(
        self, arch: Architecture, loader: Loader, ranks: Ranks, blocks: Iterable[Block], norm: str
    ) -> None:
        before = loader.total_bytes
        self.blocks = list(blocks)
        self.bytes = loader.total_bytes - before
        for block, following in pairwise(self.blocks):
            block.upcoming = following.first_weight
        self._norm_weight = loader.take(f"{norm}.weight", (arch.config.hidden_size,))
        self._ranks, self._norm_options = ranks, arch.norm_options

    def __call__(
        self,
        x: Tensor,
        steps: Iterable[Step],
        pools: Iterable[Sequence[Tensor]],
        picks: Tensor | None = None,
        layer_inputs: Tensor | None = None,
    ) -> Tensor:
        """The last hidden states of the tokens numbered in `picks`, or else of all. Each block has
        its step and its pools. The last, a feed-forward network, need not see the other tokens."""
        residual = None
        for block, step, own in zip(self.blocks, steps, pools, strict=False):
            if block is self.blocks[-1] and picks is not None and residual is not None:
                x, residual = gather_rows(x, picks), gather_rows(residual, picks)
                layer_inputs = None if layer_inputs is None else gather_rows(layer_inputs, picks)
            if layer_inputs is not None:
                step = step._replace(layer_inputs=layer_inputs)
            x, residual = block(x, residual, step, own)
            x = x if block.is_reduced else self._ranks.add(x)
            if block.post_norm is None:
                continue
            if block.stream_factor is None:
                rms_norm(x, block.post_norm, **self._norm_options, out=x)
            else:
                options = {**self._norm_options, "factor": block.stream_factor, "out": x}
                x, residual = rms_norm_add(x, residual, block.post_norm, **options), None
        return residual_rms_norm(x, residual, self._norm_weight, **self._norm_options)[0]
