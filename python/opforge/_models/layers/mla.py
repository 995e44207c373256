"""Multi-head latent attention (DeepSeek-V2). The cache holds each token's latent and one rotary
key. Long prompts expand those into every head's keys and values. All else is absorbed: the
matrices that would expand the latent multiply queries and results instead."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge._models.formats.matrix import Matrix
from opforge._models.layers.block import BLOCK_SIZE, Block, Layer, Pool, Step
from opforge._models.layers.linear import ColumnParallelLinear, RowParallelLinear
from opforge._models.layers.prompts import Prompts, Round
from opforge._models.ranks import scaled
from opforge._ops.attention import merge_attention_states, mla_attention, varlen_attention
from opforge._ops.cache import qk_norm_rope_cache
from opforge._ops.elementwise import copy, gather_rows
from opforge._ops.gemm import batched_gemm, linear, norm_linear

_INNER_EPS = 1e-6


class LatentHeads(NamedTuple):
    num_heads: int
    query_rank: int | None  # Without it, queries are projected in one step.
    latent: int
    unrotated: int  # The channels of a query or key that come before its rotary ones.
    rotary: int
    value: int


class LatentAttention(Block):
    """Ranks share out the heads, and each has the whole latent."""

    expands_prompts = True

    def __init__(
        self, layer: Layer, norm: str, module: str, heads: LatentHeads, scale: float, is_neox: bool
    ) -> None:
        name, loader = layer.path(module), layer.loader
        own = layer.ranks.share(heads.num_heads, "heads")
        self.heads, self.num_heads, self.scale = heads, len(own), scale
        self.rope_columns, self.is_neox = layer.rope_columns, is_neox

        def share(size: int) -> tuple[int, range]:
            return heads.num_heads * size, scaled(own, size)

        queries, width = share(heads.unrotated + heads.rotary), heads.latent + heads.rotary
        first, self.q_up = (f"{name}.q_proj", *queries), None
        if rank := heads.query_rank:
            first = (f"{name}.q_a_proj", rank, range(rank))
            weight = loader.matrix([(f"{name}.q_b_proj.weight", *queries)], rank)
            self.q_up = (loader.take(f"{name}.q_a_layernorm.weight", (rank,)), weight)
        rows = [first, (f"{name}.kv_a_proj_with_mqa", width, range(width))]
        self.in_proj, self.widths = ColumnParallelLinear(layer, norm, rows), [len(first[2]), width]
        self.first_weight = self.in_proj.widest
        self.latent_norm = loader.take(f"{name}.kv_a_layernorm.weight", (heads.latent,))

        height, expanded = share(heads.unrotated + heads.value)
        kv_up = loader.source.matrix(f"{name}.kv_b_proj.weight", (height, heads.latent))
        self.to_latent = loader.empty(len(own), heads.latent, heads.unrotated)
        self.from_latent = loader.empty(len(own), heads.value, heads.latent)
        loader.add(kv_up.parts, partial(_split, kv_up, expanded, self.to_latent, self.from_latent))
        self.out_proj = RowParallelLinear(layer, f"{name}.o_proj", *share(heads.value))
        self.pools = [Pool(True, (BLOCK_SIZE, 1, width), layer.caching.dtype)]
        per_head = 2 * (heads.unrotated + heads.rotary + width + heads.value)
        self.scratch = 3 * sum(self.widths) + len(own) * per_head

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        heads, (cache,) = self.heads, pools
        projected, _, residual = self.in_proj(x, residual)
        q, key = projected[:, : sum(self.widths)].split(self.widths, dim=1)
        if self.q_up:
            q = norm_linear(q, None, *self.q_up, eps=_INNER_EPS)[0]
        q = q.unflatten(1, (self.num_heads, -1))
        latent, rotary_key = key[:, None].tensor_split([heads.latent], dim=2)
        latents, rotary_keys = cache.tensor_split([heads.latent], dim=3)
        rotate_and_cache = partial(
            qk_norm_rope_cache,
            q[..., heads.unrotated :],
            rotary_key,
            latent,
            step.positions,
            step.rotary_table[:, self.rope_columns],
            rotary_keys,
            latents,
            step.slot_mapping,
            v_weight=self.latent_norm,
            eps=_INNER_EPS,
            is_neox=self.is_neox,
        )
        batch = (cache[:, :, 0], step.block_table, step.seq_lens)
        if step.prompts:
            copy(rotate_and_cache(), out=q[..., heads.unrotated :])
            out = self._with_prompts(q, step.prompts, *batch)
        else:
            out = self._absorbed(q, rotate_and_cache, *batch, step.cu_seqlens)
        return self.out_proj(out.flatten(1)), residual

    def _absorbed(self, q: Tensor, rotated: Callable[..., Tensor], *batch: Any) -> Tensor:
        """`rotated(out=)` writes the queries' last channels. `batch` is as in `mla_attention`."""
        heads = self.heads
        absorbed = q.new_empty((*q.shape[:2], heads.latent + heads.rotary))
        rotated(out=absorbed[..., heads.latent :])
        _multiply_by_head(q[..., : heads.unrotated], self.to_latent, absorbed[..., : heads.latent])
        mixed = mla_attention(absorbed, *batch, scale=self.scale, value_dim=heads.latent)
        out = q.new_empty((*q.shape[:2], heads.value))
        _multiply_by_head(mixed, self.from_latent, out)
        return out

    def _with_prompts(
        self, q: Tensor, prompts: Prompts, cache: Tensor, table: Tensor, seq_lens: Tensor
    ) -> Tensor:
        def attend(keys: Round, causal: bool) -> tuple[Tensor, Tensor]:
            k, v = self._expand(gather_rows(cache.flatten(1), keys.blocks).to(q.dtype))
            offsets = (prompts.cu_seqlens_q, keys.cu_seqlens_k)
            out, lse = varlen_attention(
                q, k, v, *offsets, scale=self.scale, causal=causal, return_lse=True
            )
            return out, lse

        out, lse = attend(prompts.rounds[0], causal=True)
        for earlier in prompts.rounds[1:]:
            more = attend(earlier, causal=False)
            out, lse = merge_attention_states(out, lse, *more, out=(out, torch.empty_like(lse)))
        if prompts.others:
            tokens, sequences, cu_seqlens = prompts.others
            q = gather_rows(q.flatten(1), tokens).unflatten(1, q.shape[1:])
            rotated = partial(copy, q[..., self.heads.unrotated :])
            batch = (cache, table[sequences], seq_lens[sequences], cu_seqlens)
            out.index_copy_(0, tokens, self._absorbed(q, rotated, *batch))
        return out

    def _expand(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values of every head."""
        heads, count = self.heads, self.num_heads
        cached = blocks.view(-1, 1, heads.latent + heads.rotary)
        latent, rotary_key = cached.expand(-1, count, -1).tensor_split([heads.latent], dim=2)
        keys = cached.new_empty((len(cached), count, heads.unrotated + heads.rotary))
        _multiply_by_head(latent, self.to_latent.mT, keys[..., : heads.unrotated])
        copy(rotary_key, out=keys[..., heads.unrotated :])
        values = linear(latent[:, 0], self.from_latent.flatten(0, 1))
        return keys, values.unflatten(1, (count, -1))


def _multiply_by_head(x: Tensor, weights: Tensor, out: Tensor) -> None:
    batched_gemm(x.transpose(0, 1), weights.mT, out=out.transpose(0, 1))


def _split(kv_up: Matrix, rows: range, to_latent: Tensor, from_latent: Tensor) -> Iterator[int]:
    """Each head's rows make its key and then its value. They are dequantised if need be."""
    num_heads, latent, unrotated = to_latent.shape
    kv_up.read(rows, range(latent), plain := to_latent.new_empty((len(rows), latent)))
    keys, values = plain.unflatten(0, (num_heads, -1)).tensor_split([unrotated], dim=1)
    yield to_latent.copy_(keys.mT).nbytes + from_latent.copy_(values).nbytes
