"""The four kinds of block that every family is made of.

Each takes the previous block's output and the residual stream, and returns its own output, which is
still to be added over the ranks, and the new stream. `scratch` is an upper bound on the values per
token that a block holds at once.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge._models import act_order
from opforge._models.architecture import Architecture
from opforge._models.formats.matrix import Matrix
from opforge._models.loader import Loader, Rows
from opforge._models.ranks import Ranks, scaled
from opforge._ops.attention import paged_attention
from opforge._ops.cache import qk_norm_rope_cache
from opforge._ops.elementwise import act_and_mul, sigmoid_gate
from opforge._ops.gdn import gated_deltanet
from opforge._ops.gemm import linear, norm_linear
from opforge._ops.moe import SharedExpert, routed_moe
from opforge._ops.weights import Weight

BLOCK_SIZE = 64
"""The tokens in a block of the KV cache."""


class Step(NamedTuple):
    """Where the tokens of one forward pass belong. Without `cu_seqlens` each is a sequence."""

    positions: Tensor
    slot_mapping: Tensor
    block_table: Tensor
    seq_lens: Tensor
    cu_seqlens: Tensor | None
    slots: Tensor
    has_state: Tensor
    rotary_table: Tensor


class Pool(NamedTuple):
    """A cache that a block needs, without its first dimension."""

    is_paged: bool  # Indexed by block of tokens, and otherwise by sequence.
    shape: tuple[int, ...]
    dtype: torch.dtype


class Parts(NamedTuple):
    arch: Architecture
    loader: Loader
    ranks: Ranks
    cache_dtype: torch.dtype

    def share_width(self, name: str, width: int) -> range:
        """Of a block whose last projection is `name`, in whole groups of its scales."""
        shape = (self.arch.config.hidden_size, width)
        form = self.loader.source.matrix(f"{name}.weight", shape).format
        if form.kind == "plain":
            return self.ranks.share_width(width, 8)
        is_one_group = form.block_columns >= width
        return self.ranks.share_width(width, 32 if is_one_group else form.block_columns)


class Entry:
    """A block's norm, and all the projections of its result as one."""

    def __init__(self, parts: Parts, norm: str, *rows: Rows, bias: bool = False) -> None:
        hidden_size, loader = parts.arch.config.hidden_size, parts.loader

        def named(suffix: str, some: Iterable[Rows]) -> list[Rows]:
            return [(f"{name}.{suffix}", length, own) for name, length, own in some]

        def matrix_of(part: Rows) -> Matrix:
            return loader.source.matrix(f"{part[0]}.weight", (part[1], hidden_size))

        self.norm_weight = loader.take(f"{norm}.weight", (hidden_size,))
        self.options = parts.arch.norm
        # A quantised checkpoint may have left some as they were. Each format is one product.
        runs = [[rows[0]]]
        for part in rows[1:]:
            if not matrix_of(part).goes_with(matrix_of(runs[-1][0])):
                runs.append([])
            runs[-1].append(part)
        self.products: list[tuple[Weight, Tensor | None]] = []
        for run in runs:
            multiple = 8 if run is runs[-1] else 1
            weight = loader.matrix(named("weight", run), hidden_size, multiple=multiple)
            biases = loader.stack((), *named("bias", run), multiple=multiple) if bias else None
            self.products.append((weight, biases))

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        first, *others = self.products
        if not others:
            return norm_linear(x, residual, self.norm_weight, *first, **self.options)
        widths = [weight.shape[0] for weight, _ in self.products]
        whole = x.new_empty((len(x), sum(widths) + -sum(widths) % 8))
        outs = whole[:, : sum(widths)].split(widths, dim=1)
        normed, total = x.new_empty(x.shape), x.new_empty(x.shape)
        norm_linear(
            x, residual, self.norm_weight, *first, **self.options, out=(outs[0], normed, total)
        )
        for product, out in zip(others, outs[1:], strict=True):
            linear(normed, *product, out=out)
        return whole, normed, total


class Exit:
    """A block's last projection. Each rank has some of its columns, and the first the bias."""

    def __init__(
        self, parts: Parts, name: str, width: int, columns: range, bias: bool = False
    ) -> None:
        hidden_size, loader = parts.arch.config.hidden_size, parts.loader
        self.weight = loader.matrix(
            [(f"{name}.weight", hidden_size, range(hidden_size))], width, columns
        )
        stored = loader.take(f"{name}.bias", (hidden_size,)) if bias else None
        self.bias = stored if parts.ranks.rank == 0 else None

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def _cache_scales(parts: Parts, name: str, kv_heads: range) -> dict[str, Tensor]:
    """Those that an attention layer stores for an FP8 cache, if that is what it has."""
    tensors, count = parts.loader.source.tensors, parts.arch.config.num_key_value_heads
    scales = {}
    for x in "kv":
        names = (f"{name}.{x}_scale", f"{name}.{x}_proj.{x}_scale", f"{name}.kv_scale")
        if found := next(filter(tensors.has, names), None):
            values = tensors.claim(found, (), (1,), (count,), (count, 1, 1)).view().flatten()
            own = values.expand(count)[kv_heads.start : kv_heads.stop]
            scales[f"{x}_scale"] = parts.loader.empty(len(own), dtype=torch.float32).copy_(own)
    return scales if parts.cache_dtype == torch.float8_e4m3fn else {}


class Attention:
    def __init__(self, parts: Parts, layer: int) -> None:
        arch, loader, ranks, _ = parts
        name, size, bias = f"layers.{layer}.self_attn", arch.head_dim, arch.has("attention_bias")
        all_heads, all_kv_heads = arch.config.num_attention_heads, arch.config.num_key_value_heads
        kv_heads, heads = ranks.share_heads(all_kv_heads, all_heads)
        # Each of Qwen3.5's query heads is followed by the gate of its output.
        self.size, self.q_size = size, size * (1 + arch.is_qwen35)
        self.widths = [len(heads) * self.q_size, len(kv_heads) * size, len(kv_heads) * size]
        self.entry = Entry(
            parts,
            f"layers.{layer}.input_layernorm",
            (f"{name}.q_proj", all_heads * self.q_size, scaled(heads, self.q_size)),
            *((f"{name}.{x}_proj", all_kv_heads * size, scaled(kv_heads, size)) for x in "kv"),
            bias=bias,
        )
        norms = {
            f"{x}_weight": loader.take(f"{name}.{x}_norm.weight", (size,))
            for x in "qk"
            if arch.has_qk_norm
        }
        scales = _cache_scales(parts, name, kv_heads)
        self.prologue = {**arch.norm, **norms, **scales}
        self.options: dict[str, Any] = {"window": arch.window(layer), **scales}
        self.exit = Exit(parts, f"{name}.o_proj", all_heads * size, scaled(heads, size), bias)
        self.pools = [Pool(True, (BLOCK_SIZE, len(kv_heads), size), parts.cache_dtype)] * 2
        self.scratch = sum(self.widths) + 2 * len(heads) * size

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        qkv, _, residual = self.entry(x, residual)
        q, k, v = qkv[:, : sum(self.widths)].split(self.widths, dim=1)
        q, gate = q.unflatten(1, (-1, self.q_size)).tensor_split([self.size], dim=2)
        keys, values = pools
        angles, cache = (step.positions, step.rotary_table), (keys, values, step.slot_mapping)
        q = qk_norm_rope_cache(q, k, v, *angles, *cache, **self.prologue)
        out = paged_attention(
            q, keys, values, step.block_table, step.seq_lens, step.cu_seqlens, **self.options
        )
        if gate.shape[2] > 0:
            sigmoid_gate(out, gate, out=out)
        return self.exit(out.flatten(1)), residual


class GatedDeltaNet:
    def __init__(self, parts: Parts, layer: int) -> None:
        arch, loader, ranks, _ = parts
        name, config = f"layers.{layer}.linear_attn", arch.config
        key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        all_heads, taps = config.linear_num_value_heads, config.linear_conv_kernel_dim
        k_heads, heads = ranks.share_heads(config.linear_num_key_heads, all_heads)
        key_width, value_width = config.linear_num_key_heads * key_dim, all_heads * value_dim
        all_channels = 2 * key_width + value_width
        qkv = [
            scaled(k_heads, key_dim),
            scaled(k_heads, key_dim, key_width),
            scaled(heads, value_dim, 2 * key_width),
        ]
        self.widths = [sum(map(len, qkv)), len(heads) * value_dim, len(heads), len(heads)]
        self.entry = Entry(
            parts,
            f"layers.{layer}.input_layernorm",
            *((f"{name}.in_proj_qkv", all_channels, rows) for rows in qkv),
            (f"{name}.in_proj_z", value_width, scaled(heads, value_dim)),
            *((f"{name}.in_proj_{x}", all_heads, heads) for x in "ab"),
        )
        self.conv = loader.stack(
            (1, taps), *((f"{name}.conv1d.weight", all_channels, rows) for rows in qkv)
        )[:, 0]
        self.a_log, self.dt_bias = (
            loader.take(f"{name}.{x}", (all_heads,), heads, dtype=torch.float32)
            for x in ("A_log", "dt_bias")
        )
        self.norm = loader.take(f"{name}.norm.weight", (value_dim,), dtype=torch.float32)
        self.eps = config.rms_norm_eps
        self.exit = Exit(parts, f"{name}.out_proj", value_width, scaled(heads, value_dim))
        self.pools = [
            Pool(False, (taps - 1, self.widths[0]), loader.dtype),
            Pool(False, (len(heads), key_dim, value_dim), torch.float32),
        ]
        self.scratch = 2 * sum(self.widths) + len(k_heads) * key_dim + 100 * len(heads)

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        projected, _, residual = self.entry(x, residual)
        qkv, z, a, b = projected[:, : sum(self.widths)].split(self.widths, dim=1)
        weights, (conv_state, state) = (self.conv, self.a_log, self.dt_bias, self.norm), pools
        out = gated_deltanet(
            qkv,
            z,
            a,
            b,
            *weights,
            conv_state,
            state,
            step.cu_seqlens,
            slots=step.slots,
            has_state=step.has_state,
            eps=self.eps,
        )
        return self.exit(out), residual


class Mlp:
    pools: Sequence[Pool] = ()

    def __init__(self, parts: Parts, layer: int) -> None:
        name, width = f"layers.{layer}.mlp", parts.arch.config.intermediate_size
        rows, bias = parts.share_width(f"{name}.down_proj", width), parts.arch.has("mlp_bias")
        projections = ((f"{name}.{x}_proj", width, rows) for x in ("gate", "up"))
        self.entry = Entry(
            parts, f"layers.{layer}.post_attention_layernorm", *projections, bias=bias
        )
        self.exit = Exit(parts, f"{name}.down_proj", width, rows, bias)
        self.width, self.activation, self.scratch = len(rows), parts.arch.activation, 3 * len(rows)

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        both, _, residual = self.entry(x, residual)
        return self.exit(act_and_mul(both[:, : 2 * self.width], self.activation)), residual


class Experts:
    """Each rank has some of the routed experts whole, and some of the shared expert's width."""

    pools: Sequence[Pool] = ()

    def __init__(self, parts: Parts, layer: int) -> None:
        arch, loader, ranks, _ = parts
        config, name = arch.config, f"layers.{layer}.mlp"
        if not loader.source.has_matrix(f"{name}.gate.weight") and config.model_type == "mixtral":
            name = f"layers.{layer}.block_sparse_moe"
        self.count, self.top_k = arch.num_experts, config.num_experts_per_tok
        self.activation = arch.activation
        self.renormalize = config.model_type != "qwen3_moe" or config.norm_topk_prob
        self.own = ranks.share(self.count, "experts")
        width = (
            config.intermediate_size
            if config.model_type == "mixtral"
            else config.moe_intermediate_size
        )
        self.w13, self.w2 = self._experts(loader, f"{name}.experts", width, config.hidden_size)

        gates = [(f"{name}.gate", self.count, range(self.count))]
        shared_width, self.shared = 0, None
        if arch.is_qwen35:
            shared_width = config.shared_expert_intermediate_size
            shared = f"{name}.shared_expert"
            rows = parts.share_width(f"{shared}.down_proj", shared_width)
            ups = [(f"{shared}.{x}_proj.weight", shared_width, rows) for x in ("gate", "up")]
            down = Exit(parts, f"{shared}.down_proj", shared_width, rows)
            self.shared = SharedExpert(loader.matrix(ups, config.hidden_size), down.weight)
            gates.append((f"{shared}_gate", 1, range(1)))
        self.entry = Entry(parts, f"layers.{layer}.post_attention_layernorm", *gates)
        self.scratch = self.count + shared_width + (self.top_k + 1) * (width + config.hidden_size)
        self.routed_moe = partial(routed_moe, expert_offset=self.own.start)
        if any(map(act_order.is_in_act_order, (self.w13, self.w2, *(self.shared or ())))):
            local_ids = act_order.local_ids(loader, self.own, self.count)
            self.routed_moe = partial(act_order.routed_moe, local_ids=local_ids)
            self.scratch *= 5  # Each slot's input, its int32 order, and the two gathered.

    def _experts(self, loader: Loader, name: str, width: int, hidden_size: int) -> list[Weight]:
        """They are stored in two tensors, or in three each."""
        if loader.source.has_matrix(f"{name}.gate_up_proj"):
            ups, down = [("gate_up_proj", 2 * width)], "down_proj"
        else:
            is_numbered = loader.source.has_matrix(f"{name}.0.w1.weight")
            words = ("w1", "w3", "w2") if is_numbered else ("gate_proj", "up_proj", "down_proj")
            gate, up, down = (f"{{}}.{word}.weight" for word in words)
            ups = [(gate, width), (up, width)]
        return [
            loader.experts(
                [(f"{name}.{x}", n, range(n)) for x, n in stored], depth, self.own, self.count
            )
            for stored, depth in ((ups, hidden_size), ([(down, hidden_size)], width))
        ]

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        logits, x, residual = self.entry(x, residual)
        shared = self.shared and self.shared._replace(token_weights=logits[:, self.count])
        out = self.routed_moe(
            x,
            self.w13,
            self.w2,
            logits[:, : self.count],
            self.top_k,
            renormalize=self.renormalize,
            activation=self.activation,
            shared=shared,
            out=x,
        )
        return out, residual
