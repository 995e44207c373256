"""A decoder of any supported family."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opforge._models.architecture import Architecture
from opforge._models.layers import Caching, Step
from opforge._models.loader import Loader
from opforge._models.mtp import MtpHead, rough_copy
from opforge._models.ranks import Ranks
from opforge._models.stack import Stack
from opforge._ops.elementwise import gather_rows, scale
from opforge._ops.gemm import linear
from opforge._ops.weights import Weight


class Model:
    """Ranks share out the embeddings by channel, and the output layer by token."""

    def __init__(self, arch: Architecture, loader: Loader, ranks: Ranks, caching: Caching) -> None:
        self.arch, self.ranks, self.dtype, config = arch, ranks, loader.dtype, arch.config
        self.caching, self.is_batch_invariant = caching, False
        self.vocab_size, self.hidden_size = shape = (config.vocab_size, config.hidden_size)
        embeddings, head = loader.source.ends(shape, config.tie_word_embeddings)
        self.embeddings = loader.table(embeddings, shape, *self.ranks.share_equally(shape[1]))
        root = torch.tensor(self.hidden_size**0.5, dtype=self.dtype, device="cpu")
        self._embedding_scale = float(root) if arch.scales_embeddings else None

        self.mtp = MtpHead(arch, loader, ranks, caching) if caching.drafter == "mtp" else None
        count = config.num_hidden_layers
        lenders: dict[str, Any] = {}
        layers = (
            replace(arch.layer(index, loader, ranks, caching), lenders=lenders)
            for index in range(count)
        )
        blocks = (block for layer in layers for block in arch.blocks(layer))
        self.decoder = Stack(arch, loader, ranks, blocks, "norm")
        self.layer_inputs = arch.layer_inputs(loader)
        loader.source.tensors.unread |= {f"layers.{count + i}." for i in range(arch.draft_layers)}

        self.blocks = self.decoder.blocks + (self.mtp.stack.blocks if self.mtp else [])
        pools = [(block.window, pool.is_paged) for block in self.blocks for pool in block.pools]
        self.has_states = not all(is_paged for _, is_paged in pools)
        self.expands_prompts = any(block.expands_prompts for block in self.blocks)
        # Layers with the same window share a block table.
        self.windows = list(dict.fromkeys(window for window, is_paged in pools if is_paged)) or [
            None
        ]
        places = {window: place for place, window in enumerate(self.windows)}
        self.window_places = [places.get(block.window, 0) for block in self.blocks]

        self.head: Weight = self.embeddings
        if head != embeddings or self.ranks.size > 1:
            tokens, height = self.ranks.share_equally(self.vocab_size)
            self.head = loader.matrix([(head, shape[0], tokens)], shape[1], height=height)
        self.draft_head = self.head
        if self.mtp:
            self.draft_head = rough_copy(self.head, loader.source.matrix(head, shape).parts, loader)
        self.bytes = loader.total_bytes

    def embed(self, tokens: Tensor) -> Tensor:
        x = gather_rows(self.embeddings, tokens)
        if self._embedding_scale is not None:
            scale(x, self._embedding_scale, out=x)
        return self.ranks.concatenate(x, self.hidden_size) if self.ranks.size > 1 else x

    def decode(
        self,
        tokens: Tensor,
        steps: Iterable[Step],
        pools: Iterable[Sequence[Tensor]],
        picks: Tensor | None = None,
    ) -> Tensor:
        """As `Stack.__call__`, from the tokens."""
        x = self.embed(tokens)
        layer_inputs = self.layer_inputs(tokens, x) if self.layer_inputs else None
        return self.decoder(x, steps, pools, picks, layer_inputs)

    def logits(self, hidden: Tensor, out: Tensor | None = None, is_draft: bool = False) -> Tensor:
        """In float32."""
        head = self.draft_head if is_draft else self.head
        own = linear(
            hidden, head, out=out if self.ranks.size == 1 else None, out_dtype=torch.float32
        )
        if self.arch.logit_softcap:
            scale(own, softcap=self.arch.logit_softcap, out=own)
        return (
            own if self.ranks.size == 1 else self.ranks.concatenate(own, self.vocab_size, out=out)
        )
