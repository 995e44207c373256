"""Multi-head latent attention (DeepSeek-V2), absorbed: the cache holds each token's latent and one
rotary key, and the matrices that would expand the latent multiply queries and results instead."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from opforge._models.formats.matrix import Matrix
from opforge._models.layers.block import BLOCK_SIZE, Block, Layer, Pool, Step
from opforge._models.layers.linear import ColumnParallelLinear, RowParallelLinear
from opforge._models.ranks import scaled
from opforge._ops.attention import mla_attention
from opforge._ops.cache import reshape_paged_cache, rotary_embedding
from opforge._ops.elementwise import copy
from opforge._ops.gemm import batched_gemm, norm_linear
from opforge._ops.norm import rms_norm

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
        self.scratch = 3 * sum(self.widths) + len(queries[1]) + len(own) * (2 * width + heads.value)

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        heads, (cache,) = self.heads, pools
        projected, _, residual = self.in_proj(x, residual)
        q, key = projected[:, : sum(self.widths)].split(self.widths, dim=1)
        if self.q_up:
            q = norm_linear(q, None, *self.q_up, eps=_INNER_EPS)[0]
        q, key = q.unflatten(1, (self.num_heads, -1)), key[:, None]
        latent, rotary_key = key.tensor_split([heads.latent], dim=2)
        rms_norm(latent, self.latent_norm, eps=_INNER_EPS, out=latent)

        absorbed = q.new_empty((len(q), self.num_heads, key.shape[2]))
        latent_q, rotary_q = absorbed.tensor_split([heads.latent], dim=2)
        _multiply_by_head(q[..., : heads.unrotated], self.to_latent, latent_q)
        copy(q[..., heads.unrotated :], out=rotary_q)
        table = step.rotary_table[:, self.rope_columns]
        rotary_embedding(step.positions, rotary_q, rotary_key, heads.rotary, table, self.is_neox)
        reshape_paged_cache(key, None, cache, None, step.slot_mapping)
        batch = (cache[:, :, 0], step.block_table, step.seq_lens, step.cu_seqlens)
        mixed = mla_attention(absorbed, *batch, scale=self.scale, value_dim=heads.latent)
        out = q.new_empty((len(q), self.num_heads, heads.value))
        _multiply_by_head(mixed, self.from_latent, out)
        return self.out_proj(out.flatten(1)), residual


def _multiply_by_head(x: Tensor, weights: Tensor, out: Tensor) -> None:
    batched_gemm(x.transpose(0, 1), weights.mT, out=out.transpose(0, 1))


def _split(kv_up: Matrix, rows: range, to_latent: Tensor, from_latent: Tensor) -> Iterator[int]:
    """Each head's rows make its key and then its value. They are dequantised if need be."""
    num_heads, latent, unrotated = to_latent.shape
    kv_up.read(rows, range(latent), plain := to_latent.new_empty((len(rows), latent)))
    keys, values = plain.unflatten(0, (num_heads, -1)).tensor_split([unrotated], dim=1)
    yield to_latent.copy_(keys.mT).nbytes + from_latent.copy_(values).nbytes
