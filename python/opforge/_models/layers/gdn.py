"""Gated DeltaNet: a short convolution, the gated delta rule and a gated norm."""

from collections.abc import Sequence
from itertools import accumulate, chain

import torch
from torch import Tensor

from opforge._models.layers.block import Block, Layer, Pool, Step
from opforge._models.layers.linear import ColumnParallelLinear, RowParallelLinear, named, sections
from opforge._models.loader import Rows
from opforge._models.ranks import scaled
from opforge._ops.gdn import REPLAY_ROW_EXTRA, gated_deltanet

_LEAST_REPLAY_ROWS = 5  # Plain decode then writes the state at every fourth step.


def _by_key_head(
    module: str, key_heads: int, parts: list[tuple[range, int, int]]
) -> list[list[Rows]]:
    """This rank's rows of projections that take turns, once for each key head. A part is the rank's
    heads of one, its heads for each key head, and their size."""
    *starts, period = accumulate((count * size for _, count, size in parts), initial=0)
    return [
        [
            (
                module,
                key_heads * period,
                scaled(range(1), size, h // count * period + start + h % count * size),
            )
            for h in heads
        ]
        for start, (heads, count, size) in zip(starts, parts, strict=True)
    ]


def state_pools_of(
    key_heads: int, key_dim: int, value_heads: int, value_dim: int, taps: int, dtype: torch.dtype
) -> tuple[Pool, Pool]:
    """The convolution's and the delta rule's, for a rank's heads."""
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    state = Pool(False, (value_heads, key_dim, value_dim), torch.float32)
    return Pool(False, (taps - 1, channels), dtype), state


def with_replay(conv_state: Pool, state: Pool, drafts: int) -> list[Pool]:
    """The two pools and a replay buffer, for steps of a token and so many drafts."""
    (history, channels), (heads, *sizes), tokens = conv_state.shape, state.shape, 1 + drafts
    buffer = (heads, max(2 * tokens, _LEAST_REPLAY_ROWS), sum(sizes) + REPLAY_ROW_EXTRA)
    longer = conv_state._replace(shape=(history + tokens, channels))
    return [longer, state, state._replace(shape=buffer)]


class GatedDeltaNet(Block):
    """If it `is_interleaved`, two stored matrices hold [q, k, v, z] and [b, a] by key head."""

    def __init__(
        self,
        layer: Layer,
        norm: str,
        module: str,
        *,
        key_heads: int,
        key_dim: int,
        value_heads: int,
        value_dim: int,
        taps: int,
        is_interleaved: bool = False,
    ) -> None:
        name, loader = layer.path(module), layer.loader
        k_heads, v_heads = layer.ranks.share_heads(key_heads, value_heads)
        k = (key_heads * key_dim, scaled(k_heads, key_dim))
        v = (value_heads * value_dim, scaled(v_heads, value_dim))
        per_head = (value_heads, v_heads)
        qkv = sections(name, ["in_proj_qkv"], k, k, v)
        zab = sections(name, ["in_proj_z", "in_proj_a", "in_proj_b"], v, per_head, per_head)
        self.widths = [sum(len(rows) for *_, rows in qkv), *(len(rows) for *_, rows in zab)]
        rows = qkv + zab
        if is_interleaved:
            ratio = value_heads // key_heads
            q_k_v_z = [(k_heads, 1, key_dim)] * 2 + [(v_heads, ratio, value_dim)] * 2
            b, a = _by_key_head(f"{name}.in_proj_ba", key_heads, [(v_heads, ratio, 1)] * 2)
            rows = [*chain(*_by_key_head(f"{name}.in_proj_qkvz", key_heads, q_k_v_z)), *a, *b]
        self.in_proj = ColumnParallelLinear(layer, norm, rows)
        self.first_weight = self.in_proj.widest
        filters = named("weight", sections(name, ["conv1d"], k, k, v))
        self.conv = loader.stack((1, taps), *filters)[:, 0]
        self.a_log, self.dt_bias = (
            loader.take(f"{name}.{x}", (value_heads,), v_heads, dtype=torch.float32)
            for x in ("A_log", "dt_bias")
        )
        self.norm = loader.take(f"{name}.norm.weight", (value_dim,), dtype=torch.float32)
        self.eps = layer.norm_options["eps"]
        self.out_proj = RowParallelLinear(layer, f"{name}.out_proj", *v)
        sizes = (len(k_heads), key_dim, len(v_heads), value_dim, taps)
        conv_state, state = state_pools_of(*sizes, loader.dtype)
        self.pools = [conv_state, state]
        is_fused = (key_dim, value_dim, taps, loader.dtype.itemsize) == (128, 128, 4, 2)
        if layer.caching.drafts is not None:
            self.pools = with_replay(conv_state, state, layer.caching.drafts)
        elif is_fused and layer.ranks.device.type == "cuda":
            self.faster_pools = with_replay(conv_state, state, 0)
        self.scratch = 2 * sum(self.widths) + len(k_heads) * key_dim + 100 * len(v_heads)

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        projected, _, residual = self.in_proj(x, residual)
        qkv, z, a, b = projected[:, : sum(self.widths)].split(self.widths, dim=1)
        weights = (self.conv, self.a_log, self.dt_bias, self.norm)
        conv_state, state, *replay = pools
        out = gated_deltanet(
            qkv,
            z,
            a,
            b,
            *weights,
            conv_state,
            state,
            None if step.is_even else step.cu_seqlens,
            slots=step.slots,
            has_state=None if replay else step.has_state,
            eps=self.eps,
            replay_buffer=replay[0] if replay else None,
            seq_lens=step.seq_lens if replay else None,
        )
        return self.out_proj(out), residual
