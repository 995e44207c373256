"""A decoder of any supported family."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from opforge._models.architecture import Architecture
from opforge._models.layers import Block, Step
from opforge._models.loader import Loader
from opforge._models.ranks import Ranks
from opforge._ops.elementwise import gather_rows, scale
from opforge._ops.gemm import linear
from opforge._ops.norm import residual_rms_norm, rms_norm
from opforge._ops.weights import Weight


class Model:
    """Ranks share out the embeddings by channel, and the output layer by token."""

    def __init__(
        self, arch: Architecture, loader: Loader, ranks: Ranks, cache_dtype: torch.dtype
    ) -> None:
        self.arch, self.ranks, self.dtype, config = arch, ranks, loader.dtype, arch.config
        self.vocab_size, self.hidden_size = shape = (config.vocab_size, config.hidden_size)
        embeddings, head = loader.source.ends(shape, config.tie_word_embeddings)
        self.embeddings = loader.table(embeddings, shape, *self.ranks.share_equally(shape[1]))
        root = torch.tensor(self.hidden_size**0.5, dtype=self.dtype, device="cpu")
        self._embedding_scale = float(root) if arch.scales_embeddings else None

        self.blocks: list[Block] = []
        for index in range(config.num_hidden_layers):
            self.blocks += arch.blocks(arch.layer(index, loader, ranks, cache_dtype))
        first = config.num_hidden_layers
        loader.source.tensors.unread_layers = range(first, first + arch.draft_layers)

        for block, following in pairwise(self.blocks):
            block.upcoming = following.first_weight
        pools = [(block.window, pool.is_paged) for block in self.blocks for pool in block.pools]
        self.has_states = not all(is_paged for _, is_paged in pools)
        # Layers with the same window share a block table.
        self.windows = list(dict.fromkeys(window for window, is_paged in pools if is_paged)) or [
            None
        ]
        places = {window: place for place, window in enumerate(self.windows)}
        self.window_places = [places.get(block.window, 0) for block in self.blocks]

        self.norm_weight = loader.take("norm.weight", (self.hidden_size,))
        self.head: Weight = self.embeddings
        if head != embeddings or self.ranks.size > 1:
            tokens, height = self.ranks.share_equally(self.vocab_size)
            self.head = loader.matrix([(head, shape[0], tokens)], shape[1], height=height)

    def embed(self, tokens: Tensor) -> Tensor:
        x = gather_rows(self.embeddings, tokens)
        if self._embedding_scale is not None:
            scale(x, self._embedding_scale, out=x)
        return self.ranks.concatenate(x, self.hidden_size) if self.ranks.size > 1 else x

    def transform(
        self,
        x: Tensor,
        steps: Iterable[Step],
        pools: Iterable[Sequence[Tensor]],
        picks: Tensor | None = None,
    ) -> Tensor:
        """The last hidden states of the tokens numbered in `picks`, or else of all. Each block has
        its step and its pools."""
        residual = None
        for block, step, own in zip(self.blocks, steps, pools, strict=False):
            x, residual = block(x, residual, step, own)
            x = self.ranks.add(x)
            if block.post_norm is not None:
                rms_norm(x, block.post_norm, **self.arch.norm_options, out=x)
        if picks is not None and residual is not None:
            x, residual = gather_rows(x, picks), gather_rows(residual, picks)
        return residual_rms_norm(x, residual, self.norm_weight, **self.arch.norm_options)[0]

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """In float32."""
        own = linear(
            hidden, self.head, out=out if self.ranks.size == 1 else None, out_dtype=torch.float32
        )
        if self.arch.logit_softcap:
            scale(own, softcap=self.arch.logit_softcap, out=own)
        return (
            own if self.ranks.size == 1 else self.ranks.concatenate(own, self.vocab_size, out=out)
        )
