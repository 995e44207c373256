"""A decoder of any supported family."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opforge._models.architecture import Architecture
from opforge._models.layers import Block, Layer, Step
from opforge._models.loader import Loader
from opforge._models.ranks import Ranks
from opforge._ops.elementwise import gather_rows
from opforge._ops.gemm import linear
from opforge._ops.norm import residual_rms_norm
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

        self.blocks: list[Block] = []
        for index in range(config.num_hidden_layers):
            layer = Layer(index, self.hidden_size, arch.norm_options, loader, ranks, cache_dtype)
            self.blocks += arch.blocks(layer)

        self.norm_weight = loader.take("norm.weight", (self.hidden_size,))
        self.head: Weight = self.embeddings
        if head != embeddings or self.ranks.size > 1:
            tokens, height = self.ranks.share_equally(self.vocab_size)
            self.head = loader.matrix([(head, shape[0], tokens)], shape[1], height=height)

    def __call__(
        self,
        tokens: Tensor,
        step: Step,
        pools: Sequence[Sequence[Tensor]],
        picks: Tensor | None,
        logits: Tensor,
    ) -> None:
        """Write the `logits` that follow the tokens numbered in `picks`, or else all of them."""
        x, residual = gather_rows(self.embeddings, tokens), None
        if self.ranks.size > 1:
            x = self.ranks.concatenate(x, self.hidden_size)
        for block, own in zip(self.blocks, pools, strict=True):
            x, residual = block(x, residual, step, own)
            self.ranks.add(x)
        if len(logits) == 0:
            return
        if picks is not None and residual is not None:
            x, residual = gather_rows(x, picks), gather_rows(residual, picks)
        x, _ = residual_rms_norm(x, residual, self.norm_weight, **self.arch.norm_options)
        if self.ranks.size == 1:
            linear(x, self.head, out=logits)
        else:
            self.ranks.concatenate(linear(x, self.head), self.vocab_size, out=logits)
