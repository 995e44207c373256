"""The parts of a Gated DeltaNet layer."""

from typing import Literal

import torch
from torch import Tensor

from opforge._native import ops
from opforge._ops.tensors import result, results, rows

__all__ = ["causal_conv1d", "gated_delta_rule", "gated_deltanet", "gdn_gating"]

REPLAY_ROW_EXTRA = 16


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    activation: Literal["silu"] | None = "silu",
    slots: Tensor | None = None,
    has_state: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return the depthwise causal convolution of packed sequences, and update their states.

    Args:
        x: [num_tokens, channels].
        weight: [channels, width], for a width of 2 to 4. The last tap meets the current token.
        state: [num_slots, width - 1, channels] with any strides: the latest inputs, oldest first.
        cu_seqlens: As for `gated_delta_rule`; `slots` and `has_state` likewise.
        bias: [channels], added before the activation.
    """
    out = result(out, x)
    ops.causal_conv1d(
        out, rows(x), rows(weight), state, cu_seqlens, slots, has_state, rows(bias), activation
    )
    return out


def gdn_gating(
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return float32 `g = -exp(a_log) * softplus(a + dt_bias)` and `beta = sigmoid(b)`.

    `a` and `b` are [..., num_v_heads]; `a_log` and `dt_bias` are [num_v_heads].
    """
    g, beta = (result(given, a, dtype=torch.float32) for given in results("gdn_gating", out, 2))
    ops.gdn_gating(g, beta, rows(a), rows(b), rows(a_log), rows(dt_bias))
    return g, beta


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    slots: Tensor | None = None,
    has_state: Tensor | None = None,
    scale: float | None = None,
    normalize_qk: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """Run packed sequences through the gated delta rule, and update their states.

    Per token and value head: `S = exp(g) S`, `S += k (beta (v - Sᵀk))ᵀ`, and the result is
    `scale Sᵀq`.

    Args:
        q: [num_tokens, num_k_heads, key_dim]; `k` likewise.
        v: [num_tokens, num_v_heads, value_dim], the shape of the result. Value head j uses key head
            `j // (num_v_heads // num_k_heads)`.
        g: [num_tokens, num_v_heads], the log of the decay; `beta` has the same shape.
        state: float32 [num_slots, num_v_heads, key_dim, value_dim], with stride 1 in either of the
            last two dimensions.
        cu_seqlens: [num_seqs + 1]. Without it each token is a sequence, which is decode.
        slots: [num_seqs], each sequence's state; by default 0, 1, 2 and so on. A sequence with a
            negative slot gives zeros.
        has_state: [num_seqs]. Where false, the sequence starts from zeros and its slot is not read.
        scale: By default `key_dim ** -0.5`.
        normalize_qk: First multiply q and k by `rsqrt(sum of squares + 1e-6)`.
    """
    out = result(out, v)
    inputs = (rows(q), rows(k), rows(v), rows(g), rows(beta))
    ops.gated_delta_rule(out, *inputs, state, cu_seqlens, slots, has_state, scale, normalize_qk)
    return out


def gated_deltanet(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_state: Tensor,
    state: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    slots: Tensor | None = None,
    has_state: Tensor | None = None,
    eps: float = 1e-6,
    out: Tensor | None = None,
    replay_buffer: Tensor | None = None,
    seq_lens: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d`, `gdn_gating`, `gated_delta_rule`, and `gated_rms_norm` of each head.

    That is all between a layer's projections. For decode on Hopper it is one launch. Arguments are
    those of the four operators, and:

    Args:
        qkv: [num_tokens, channels]: all queries, then keys, then values.
        z: [num_tokens, num_v_heads * value_dim], the norm's gate and the shape of the result.
        replay_buffer: float32 [num_slots, num_v_heads, rows, key_dim + value_dim + 16], for
            sequences that have had one from their first token. Their latest tokens wait there, so
            that `state` is written only every few steps. `conv_state` must have n more rows, from 1
            to 8, and this at least 2 n. After a call that gave a sequence at most n tokens, the
            next may go on from any prefix of them, which takes rejected drafts back.
        seq_lens: [num_seqs], with this call's tokens. They go with `replay_buffer`, in place of
            `has_state`, and one that is too short marks padding. Without `cu_seqlens` the
            sequences share the tokens equally.
    """
    out = result(out, z)
    inputs = (rows(t) for t in (qkv, z, a, b, conv_weight, a_log, dt_bias, norm_weight))
    sequences = (cu_seqlens, slots, has_state, replay_buffer, seq_lens)
    ops.gated_deltanet(out, *inputs, eps, conv_state, state, *sequences)
    return out
