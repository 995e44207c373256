"""The float64 references of Gated DeltaNet."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opforge._checks.compare import F32, Expected, Results, rounding_error, roundoff

# A kernel may gather the rounding errors of so many tokens before the delta rule corrects them.
_CHUNK = 64


def _batches(
    num_tokens: int,
    state: Tensor,
    cu_seqlens: Tensor | None,
    slots: Tensor | None,
    has_state: Tensor | None,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For the sequences of each length: their tokens [sequences, length], slots, and old states."""
    offsets = range(num_tokens + 1) if cu_seqlens is None else cu_seqlens.tolist()
    chosen = range(len(offsets) - 1) if slots is None else slots.tolist()
    by_length: dict[int, list[tuple[int, int, int]]] = {}
    for index, ((begin, end), slot) in enumerate(zip(pairwise(offsets), chosen, strict=True)):
        if end > begin and 0 <= slot < len(state):
            by_length.setdefault(end - begin, []).append((index, begin, slot))
    for length, members in by_length.items():
        indices, begins, places = torch.tensor(members, device=state.device).T
        old = state[places].double()
        if has_state is not None:
            old[has_state[indices] == 0] = 0
        yield begins[:, None] + torch.arange(length, device=state.device), places, old


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    cu_seqlens: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = "silu",
    slots: Tensor | None = None,
    has_state: Tensor | None = None,
) -> Results:
    out, slack = (torch.zeros_like(x, dtype=torch.float64) for _ in range(2))
    new_state, width = state.clone(), weight.shape[1]
    for tokens, places, old in _batches(len(x), state, cu_seqlens, slots, has_state):
        inputs = torch.cat((old, x[tokens].double()), dim=1)
        terms = inputs.unfold(1, width, 1) * weight.double()
        offset = torch.zeros_like(out[0]) if bias is None else bias.double()
        total = terms.sum(-1) + offset
        out[tokens] = F.silu(total) if activation else total
        slack[tokens] = 12 * F32 * (terms.abs().sum(-1) + offset.abs())
        new_state[places] = inputs[:, 1 - width :].to(state.dtype)
    return [Expected(out, slack), Expected(new_state)]


def gdn_gating(a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> Results:
    x = a.double() + dt_bias.double()
    g, beta = -a_log.double().exp() * x.logaddexp(torch.zeros_like(x)), b.double().sigmoid()
    # Rounding an exponent moves the power by that share of the exponent.
    return [
        Expected(g, F32 * g.abs() * (16 + 3 * x.clamp(-100, 0).abs() + 2 * a_log.abs())),
        Expected(beta, F32 * beta * (8 + 2 * b.double().clamp(-100, 0).abs())),
    ]


def _recur(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Token by token, on [heads, tokens, size]. Returns the results, and what each key recalled."""
    results, recalled = [], []
    columns = (x.split(1, dim=1) for x in (q, k, v, g.exp(), beta))
    for query, key, value, decay, rate in zip(*columns, strict=True):
        recalled.append(key @ state.mul_(decay))
        results.append(query @ state.addcmul_(key.mT, rate * (value - recalled[-1])))
    return torch.cat(results, dim=1), torch.cat(recalled, dim=1)


def _delta_rule(
    state: Tensor, float32_share: float, blur: float, *inputs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Updates `state`. Returns the results, and the squared scale of their errors and the state's.

    Old errors have gone through the same recurrence as the values, so they are in proportion to a
    row's mean square. Those of the latest two chunks are counted term by term, with that of each
    dot product q . k, which has only float32 roundings but may cancel. Inputs have errors of
    `blur` times their row's mean square.
    """

    def size(x: Tensor) -> Tensor:
        return x.square() + blur * x.square().mean(-1, True)

    results, scales, recent = [], [], []
    for q, k, v, g, beta in zip(*(x.split(_CHUNK, dim=1) for x in inputs), strict=True):
        old = state.square()
        out, recalled = _recur(state, q, k, v, g, beta)
        recent.append((k, 2 * g.clamp(min=-1e3), beta.square() * (size(v) + recalled.square())))
        kept = recent[-1][1].cumsum(1).exp()
        keys, logs, written = (torch.cat(x, dim=1) for x in zip(*recent[-2:], strict=True))
        logs = logs.cumsum(1)
        between = (logs - logs.mT).exp().tril()[:, -q.shape[1] :]
        scores = (q @ keys.mT).square() + float32_share**2 * (q.square() @ keys.square().mT)
        results.append(out)
        scales.append(
            out.square().mean(-1, True) + kept * (q.square() @ old) + (scores * between) @ written
        )
    latest = kept[:, -1:] * old + (size(keys).mT * between[:, -1:]) @ written
    return torch.cat(results, 1), torch.cat(scales, 1), latest + state.square().mean(-1, True)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
    has_state: Tensor | None = None,
    scale: float | None = None,
    normalize_qk: bool = True,
    are_exact: bool = True,
) -> Results:
    """Unless they `are_exact`, q, k and v may themselves be off by a rounding."""
    dtype, num_heads, key_dim = q.dtype, v.shape[1], q.shape[2]
    q, k = (x.double().repeat_interleave(num_heads // q.shape[1], dim=1) for x in (q, k))
    if normalize_qk:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    inputs = (q * (key_dim**-0.5 if scale is None else scale), k, v, g[..., None], beta[..., None])

    out, slack = (torch.zeros_like(v, dtype=torch.float64) for _ in range(2))
    new_state = state.to(torch.float64, copy=True)
    state_slack = torch.zeros_like(new_state)
    for tokens, places, old in _batches(len(q), state, cu_seqlens, slots, has_state):
        by_head = [x[tokens].double().transpose(1, 2).flatten(0, 1) for x in inputs]
        current, length = old.flatten(0, 1), tokens.shape[1]
        # A dot product and an exponential have a few float32 roundings, and each token adds one.
        # With several tokens, about five more are to `dtype`. This is seven deviations.
        rounded_to = dtype if length > 1 or not are_exact else torch.float32
        float32_unit = 4 * F32 * math.sqrt(16 + key_dim + length)
        unit = float32_unit + 8 * roundoff(rounded_to)
        share = float32_unit / unit if are_exact else 1.0
        result, squares, state_squares = _delta_rule(current, share, 1.0 - are_exact, *by_head)
        floor = 8 * rounding_error(out.new_zeros(()), rounded_to)
        out[tokens], slack[tokens] = (
            torch.unflatten(x, 0, (-1, num_heads)).transpose(1, 2)
            for x in (result, unit * squares.sqrt() + floor)
        )
        new_state[places] = current.view(old.shape)
        state_slack[places] = (unit * state_squares.sqrt() + floor).view(old.shape)
    return [Expected(out, slack), Expected(new_state, state_slack)]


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
    eps: float = 1e-6,
    **sequences: Any,
) -> Results:
    _, _, key_dim, value_dim = state.shape
    mixed, new_conv_state = causal_conv1d(qkv, conv_weight, conv_state, **sequences)
    key_width = (qkv.shape[1] - z.shape[1]) // 2
    parts = mixed.value.to(qkv.dtype).split([key_width, key_width, z.shape[1]], dim=1)
    q, k, v, z = (
        torch.unflatten(x, 1, (-1, size))
        for x, size in zip((*parts, z), (key_dim, key_dim, value_dim, value_dim), strict=True)
    )
    g, beta = (part.value for part in gdn_gating(a, b, a_log, dt_bias))
    (heads, slack, *_), new_state = gated_delta_rule(
        q, k, v, g, beta, state, are_exact=False, **sequences
    )

    slack = slack + rounding_error(heads, qkv.dtype)
    scale = (heads.square().mean(-1, True) + eps).rsqrt()
    factor = scale * norm_weight.double() * F.silu(z.double())
    # The errors also move the scale, by their projection on the head.
    moved = (heads.abs() * slack).mean(-1, True) * scale.square() + 32 * F32
    slack = factor.abs() * (slack + heads.abs() * moved)
    return [Expected((heads * factor).flatten(1), slack.flatten(1)), new_conv_state, new_state]
