"""Grouped-query attention with RoPE, over the paged KV cache."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge._models.layers.block import BLOCK_SIZE, Block, Layer, Pool, Step
from opforge._models.layers.linear import ColumnParallelLinear, RowParallelLinear, sections
from opforge._models.ranks import scaled
from opforge._models.weights import Stored
from opforge._ops.attention import paged_attention, qk_norm_rope_attention
from opforge._ops.cache import qk_norm_rope_cache, rotary_embedding
from opforge._ops.elementwise import copy
from opforge._ops.norm import rms_norm


class Heads(NamedTuple):
    queries: int
    keys: int  # And as many values.
    dim: int


def _cache_scales(layer: Layer, name: str, count: int, own: range) -> dict[str, Tensor]:
    """Those that are stored for an FP8 cache of `count` heads, if that is what the layer has."""
    loader, scales = layer.loader, {}

    def read(stored: Stored, out: Tensor) -> Iterator[int]:
        yield out.copy_(stored.view().flatten().expand(count)[own.start : own.stop]).nbytes

    for x in "kv":
        names = (f"{name}.{x}_scale", f"{name}.{x}_proj.{x}_scale", f"{name}.kv_scale")
        if found := next(filter(loader.source.tensors.has, names), None):
            stored = loader.source.tensors.claim(found, (), (1,), (count,), (count, 1, 1))
            scales[f"{x}_scale"] = out = loader.empty(len(own), dtype=torch.float32)
            loader.add((stored,), partial(read, stored, out))
    return scales if layer.caching.dtype == torch.float8_e4m3fn else {}


class Attention(Block):
    """With `output_gate`, each query head is followed by the gate of its output. `v_norm` has no
    weights. Where `qkv` names two projections, values are made of the keys before their norm."""

    def __init__(
        self,
        layer: Layer,
        norm: str | None,
        module: str,
        heads: Heads,
        *,
        qkv: Sequence[str] = ("q_proj", "k_proj", "v_proj"),
        qkv_bias: bool = False,
        o_bias: bool = False,
        qk_norm: bool = False,
        v_norm: bool = False,
        output_gate: bool = False,
        window: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: bool = False,
    ) -> None:
        name, dim = layer.path(module), heads.dim
        kv_heads, q_heads = layer.ranks.share_heads(heads.keys, heads.queries)
        self.dim, self.q_dim = dim, dim * (1 + output_gate)
        q = (heads.queries * self.q_dim, scaled(q_heads, self.q_dim))
        kv = (heads.keys * dim, scaled(kv_heads, dim))
        parts = (q, kv) if len(qkv) == 2 else (q, kv, kv)
        self.widths = [len(rows) for _, rows in parts]
        self.in_proj = ColumnParallelLinear(layer, norm, sections(name, qkv, *parts), qkv_bias)
        self.first_weight = self.in_proj.widest
        norms = {
            f"{x}_weight": layer.loader.take(f"{name}.{x}_norm.weight", (dim,))
            for x in "qk"
            if qk_norm
        }
        if v_norm:
            norms["v_weight"] = layer.loader.empty(dim).fill_(
                1 - layer.norm_options["weight_offset"]
            )
        self.cache_scales = scales = _cache_scales(layer, name, heads.keys, kv_heads)
        self.options: dict[str, Any] = {"window": window, "scale": scale, "softcap": softcap}
        if sinks:
            self.options["sinks"] = layer.loader.take(
                f"{name}.sinks", (heads.queries,), q_heads, torch.float32
            )
        self.prologue_options: dict[str, Any] = {**layer.norm_options, **norms, **scales}
        self.rope_columns = layer.rope_columns
        self.out_proj = RowParallelLinear(
            layer, f"{name}.o_proj", heads.queries * dim, scaled(q_heads, dim), o_bias
        )
        self.window, self.num_heads = window, len(q_heads)
        self.pools = [Pool(True, (BLOCK_SIZE, len(kv_heads), dim), layer.caching.dtype)] * 2
        self.scratch = sum(self.widths) + 2 * len(q_heads) * dim

    def project(self, x: Tensor, residual: Tensor | None) -> tuple[Sequence[Tensor], Tensor]:
        """Queries, keys and values, and the new residual stream."""
        projected, _, residual = self.in_proj(x, residual)
        return projected[:, : sum(self.widths)].split(self.widths, dim=1), residual

    def _prologue(
        self, parts: Sequence[Tensor], step: Step, pools: Sequence[Tensor]
    ) -> tuple[dict[str, Any], Tensor | None]:
        """The arguments of `qk_norm_rope_cache`, and the gate."""
        q, gate = parts[0].unflatten(1, (-1, self.q_dim)).tensor_split([self.dim], dim=2)
        arguments = {
            "query": q,
            "key": parts[1].unflatten(1, (-1, self.dim)),
            "value": parts[-1].unflatten(1, (-1, self.dim)),
            "positions": step.positions,
            "position_axes": step.position_axes,
            "cos_sin_cache": step.rotary_table[:, self.rope_columns],
            "key_cache": pools[0],
            "value_cache": pools[1],
            "slot_mapping": step.slot_mapping,
        }
        return arguments | self.prologue_options, gate if gate.shape[2] > 0 else None

    def fill_cache(self, x: Tensor, step: Step, pools: Sequence[Tensor]) -> None:
        """As the first block of a stack, whose output is not wanted."""
        qk_norm_rope_cache(**self._prologue(self.project(x, None)[0], step, pools)[0])

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        parts, residual = self.project(x, residual)
        prologue, gate = self._prologue(parts, step, pools)
        out = qk_norm_rope_attention(
            **prologue,
            block_table=step.block_table,
            seq_lens=step.seq_lens,
            cu_seqlens_q=step.cu_seqlens,
            gate=gate,
            **self.options,
        )
        return self.out_proj(out.flatten(1)), residual


class BorrowingAttention(Block):
    """It projects only queries, which it norms. Its keys and values are those of `lender`."""

    def __init__(
        self, layer: Layer, norm: str, module: str, heads: Heads, lender: Attention, bias: bool
    ) -> None:
        name, dim, loader = layer.path(module), heads.dim, layer.loader
        _, own = layer.ranks.share_heads(heads.keys, heads.queries)
        share = (heads.queries * dim, scaled(own, dim))
        self.in_proj = ColumnParallelLinear(layer, norm, [(f"{name}.q_proj", *share)], bias)
        self.q_weight = loader.take(f"{name}.q_norm.weight", (dim,))
        self.out_proj = RowParallelLinear(layer, f"{name}.o_proj", *share, bias)
        self.lender, self.window, self.first_weight = lender, lender.window, self.in_proj.widest
        self.options: dict[str, Any] = lender.options | lender.cache_scales
        self.norm_options, self.rope_columns = layer.norm_options, layer.rope_columns
        self.width, self.scratch = len(share[1]), 3 * len(share[1])
        loader.source.tensors.unread |= {f"{name}.{x}_" for x in "kv"}

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        projected, _, residual = self.in_proj(x, residual)
        dim = len(self.q_weight)
        q = projected[:, : self.width].unflatten(1, (-1, dim))
        rms_norm(q, self.q_weight, **self.norm_options, out=q)
        rotary_embedding(step.positions, q, None, dim, step.rotary_table[:, self.rope_columns])
        batch = (step.block_table, step.seq_lens, step.cu_seqlens)
        out = paged_attention(q, pools[0], pools[1], *batch, **self.options)
        return self.out_proj(out.flatten(1)), residual


class WholeNormAttention(Attention):
    """Queries and keys are normed over all their heads together, and so across the ranks."""

    def __init__(
        self, layer: Layer, norm: str | None, module: str, heads: Heads, **options: Any
    ) -> None:
        super().__init__(layer, norm, module, heads, **options)
        self.ranks, self.norm_options = layer.ranks, layer.norm_options
        kv_heads, q_heads = layer.ranks.share_heads(heads.keys, heads.queries)
        # Of the ranks that hold the same key head, the first contributes it.
        leads = q_heads.start % (heads.queries // heads.keys) == 0
        self.norms = []
        for x, count, own, counts in (
            ("q", heads.queries, q_heads, True),
            ("k", heads.keys, kv_heads, leads),
        ):
            weight = layer.loader.take(
                layer.path(f"{module}.{x}_norm.weight"), (count * heads.dim,)
            )
            self.norms.append((weight, slice(own.start * heads.dim, own.stop * heads.dim), counts))
        self.scratch += heads.queries * heads.dim * (layer.ranks.size > 1)

    def project(self, x: Tensor, residual: Tensor | None) -> tuple[Sequence[Tensor], Tensor]:
        parts, residual = super().project(x, residual)
        for part, (weight, own, counts) in zip(parts, self.norms, strict=False):
            if self.ranks.size == 1:
                rms_norm(part, weight, **self.norm_options, out=part)
                continue
            whole = part.new_zeros((len(part), len(weight)))
            if counts:
                copy(part, out=whole[:, own])
            normed = rms_norm(self.ranks.all_reduce(whole), weight, **self.norm_options)
            copy(normed[:, own], out=part)
        return parts, residual
