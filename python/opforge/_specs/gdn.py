"""Gated DeltaNet. Peers get sequences of one length as a batch, with their states in it."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opforge._checks.compare import (
    F32,
    Expected,
    Results,
    rounding_error,
    roundoff,
)
from opforge._checks.samples import Arguments, Samples, offsets
from opforge._checks.spec import Call, Case, Row, Spec, eager

# A kernel may gather the rounding errors of so many tokens before the delta rule corrects them.
_CHUNK = 64


def _sequences(s: Samples, num_seqs: int, length: int, ragged: bool) -> tuple[Arguments, int, int]:
    """With the numbers of tokens and slots. If ragged, slots are shuffled, every third sequence
    is new, and some tokens at either end belong to none."""
    bounds = offsets(s.lengths(num_seqs, length, ragged))
    margin = 2 if ragged and length > 1 and num_seqs else 0
    arguments: Arguments = {"cu_seqlens": bounds + margin if length > 1 else None}
    if ragged:
        arguments["slots"] = s.distinct(num_seqs + 2, num_seqs)
        arguments["has_state"] = s.distinct(num_seqs, num_seqs) % 3 != 2
    return arguments, int(bounds[-1]) + 2 * margin, num_seqs + 2 * ragged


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


def batched(cu_seqlens: Tensor | None, *packed: Tensor) -> list[Tensor]:
    if cu_seqlens is not None and len(cu_seqlens.diff().unique()) > 1:
        raise RuntimeError("it takes no ragged batch")
    num_seqs = len(packed[0]) if cu_seqlens is None else len(cu_seqlens) - 1
    return [torch.unflatten(x, 0, (num_seqs, -1)) for x in packed]


def _causal_conv1d_inputs(
    s: Samples,
    num_seqs: int,
    length: int,
    channels: int,
    width: int = 4,
    ragged: bool = False,
    transposed: bool = False,
    **options: Any,
) -> Arguments:
    sequences, num_tokens, num_slots = _sequences(s, num_seqs, length, ragged)
    state = s.normal(num_slots, channels, width - 1).mT
    options["state"] = state if transposed else state.contiguous()
    if ragged:
        options["bias"] = s.normal(channels)
    weight = s.weights(channels, width)
    return s.rows(num_tokens, channels, weight=weight, **sequences, **options)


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


def _convolution_peer(x: Tensor, weight: Tensor, state: Tensor, cu_seqlens: Tensor | None) -> Call:
    [batch] = batched(cu_seqlens, x)

    def call() -> list[Tensor]:
        inputs = torch.cat((state, batch), dim=1)
        state.copy_(inputs[:, -state.shape[1] :])
        out = F.silu(F.conv1d(inputs.mT, weight[:, None], groups=len(weight)))
        return [out.mT.flatten(0, 1), state]

    return call


def _gdn_gating_inputs(s: Samples, *shape: int) -> Arguments:
    return {
        "a": s.normal(*shape, deviation=6),
        "b": s.normal(*shape, deviation=3),
        "a_log": s.normal(shape[-1], dtype=torch.float32),
        "dt_bias": s.normal(shape[-1]),
    }


def gdn_gating(a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> Results:
    x = a.double() + dt_bias.double()
    g, beta = -a_log.double().exp() * x.logaddexp(torch.zeros_like(x)), b.double().sigmoid()
    # Rounding an exponent moves the power by that share of the exponent.
    return [
        Expected(g, F32 * g.abs() * (16 + 3 * x.clamp(-100, 0).abs() + 2 * a_log.abs())),
        Expected(beta, F32 * beta * (8 + 2 * b.double().clamp(-100, 0).abs())),
    ]


def _eager_gating(a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    return -a_log.exp() * F.softplus(a.float() + dt_bias), b.float().sigmoid()


def _gated_delta_rule_inputs(
    s: Samples,
    num_seqs: int,
    length: int,
    num_k_heads: int,
    num_v_heads: int,
    key_dim: int,
    value_dim: int,
    ragged: bool = False,
    transposed: bool = False,
    **options: Any,
) -> Arguments:
    """Heads range from forgetting within a token to remembering for thousands."""
    sequences, num_tokens, num_slots = _sequences(s, num_seqs, length, ragged)
    gates = partial(s.normal, num_tokens, num_v_heads, dtype=torch.float32)
    keys = s.normal if options.get("normalize_qk", True) else s.weights
    state = s.normal(num_slots, num_v_heads, value_dim, key_dim, dtype=torch.float32).mT / 8
    return {
        "q": keys(num_tokens, num_k_heads, key_dim),
        "k": keys(num_tokens, num_k_heads, key_dim),
        "v": s.normal(num_tokens, num_v_heads, value_dim),
        "g": -(gates() + torch.linspace(-8, 0, num_v_heads, device=s.device)).exp(),
        "beta": gates().sigmoid(),
        "state": state if transposed else state.contiguous(),
        **sequences,
        **options,
    }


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


def _step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    state.mul_(g.exp())
    return q @ state.addcmul_(k.mT, beta * (v - k @ state))


def _chunks(state: Tensor, *inputs: Tensor) -> Tensor:
    """All that does not need the state is done for every chunk at once."""
    q, k, v, g, beta = (torch.unflatten(x, 2, (-1, min(x.shape[2], _CHUNK))) for x in inputs)
    g = g.cumsum(-2)
    decays = (g - g.mT).tril().exp().tril()
    scores = q @ k.mT * decays
    values, reads = torch.linalg.solve_triangular(
        beta * k @ k.mT * decays,
        beta * torch.cat((v, k * g.exp()), dim=-1),
        upper=False,
        unitriangular=True,
    ).split([v.shape[-1], k.shape[-1]], dim=-1)
    last = g[..., -1:, :]
    parts = (values, reads, q * g.exp(), scores, last.exp(), k * (last - g).exp())
    results = []
    for value, read, query, score, decay, key in zip(*(x.unbind(2) for x in parts), strict=True):
        written = value - read @ state
        results.append(query @ state + score @ written)
        state.mul_(decay).add_(key.mT @ written)
    return torch.cat(results, dim=2)


def _eager_rule(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> list[Tensor]:
    group = v.shape[2] // k.shape[2]
    q, k = (F.normalize(x.float(), dim=-1).repeat_interleave(group, dim=2) for x in (q, k))
    inputs = (q * q.shape[-1] ** -0.5, k, v.float(), g[..., None], beta[..., None])
    out = (_step if q.shape[1] == 1 else _chunks)(state, *(x.transpose(1, 2) for x in inputs))
    return [out.transpose(1, 2).flatten(0, 1).to(v.dtype), state]


def _rule_peer(state: Tensor, cu_seqlens: Tensor | None, **inputs: Tensor) -> Call:
    names = ("q", "k", "v", "g", "beta")
    return partial(_eager_rule, state, *batched(cu_seqlens, *(inputs[name] for name in names)))


def gdn_row(num_seqs: int, length: int, head_dim: int = 128) -> Row:
    case = Case(num_seqs, length, 16, 32, head_dim, head_dim)
    variant = "" if head_dim == 128 else f"-d{head_dim}"
    return Row(f"gdn{variant}/{num_seqs}/{length}", "gated_delta_rule", case)


def _gated_deltanet_inputs(s: Samples, *sizes: Any, width: int = 4, **options: Any) -> Arguments:
    """Takes what `gated_delta_rule` does."""
    arguments = _gated_delta_rule_inputs(s, *sizes, **options)
    q, k, v, g, _ = (arguments.pop(name) for name in ("q", "k", "v", "g", "beta"))
    qkv = torch.cat([x.flatten(1) for x in (q, k, v)], dim=1)
    return {
        **arguments,
        **_gdn_gating_inputs(s, *g.shape),
        "qkv": qkv,
        "z": s.normal(*v.shape).flatten(1),
        "conv_weight": s.weights(qkv.shape[1], width),
        "norm_weight": s.normal(v.shape[2]),
        "conv_state": s.normal(len(arguments["state"]), width - 1, qkv.shape[1]),
    }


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


def _layer_peer(state: Tensor, cu_seqlens: Tensor | None, **t: Tensor) -> Call:
    convolve = _convolution_peer(t["qkv"], t["conv_weight"], t["conv_state"], cu_seqlens)
    z, a, b = batched(cu_seqlens, t["z"].unflatten(1, (state.shape[1], -1)), t["a"], t["b"])
    key_width = (t["qkv"].shape[1] - t["z"].shape[1]) // 2

    def call() -> list[Tensor]:
        mixed, conv_state = convolve()
        q, k, v = mixed.unflatten(0, z.shape[:2]).tensor_split([key_width, 2 * key_width], dim=2)
        q, k = (x.unflatten(2, (-1, state.shape[2])) for x in (q, k))
        gates = _eager_gating(a, b, t["a_log"], t["dt_bias"])
        heads, _ = _eager_rule(state, q, k, v.unflatten(2, z.shape[2:]), *gates)
        out = F.rms_norm(heads, z.shape[3:], t["norm_weight"], 1e-6) * F.silu(z.flatten(0, 1))
        return [out.flatten(1), conv_state, state]

    return call


SPECS = [
    Spec(
        "causal_conv1d",
        inputs=_causal_conv1d_inputs,
        reference=causal_conv1d,
        cases=[
            Case(6, 5, 64, ragged=True),
            Case(7, 1, 600, ragged=True, transposed=True),
            Case(7, 19, 51, width=3, ragged=True, activation=None),
            Case(3, 1, 2100, width=2),
            Case(2, 70, 1024),
        ],
        peers=lambda *_: {"eager": _convolution_peer},
        cpu_rows=[Case(64, 1, 8192), Case(2, 128, 8192)],
        gpu_rows=[Case(64, 1, 8192), Case(2, 4096, 8192)],
        changes=("state",),
    ),
    Spec(
        "gdn_gating",
        inputs=_gdn_gating_inputs,
        reference=gdn_gating,
        cases=[Case(6, 32), Case(2, 70, 5)],
        peers=eager(_eager_gating),
        cpu_rows=[Case(512, 32)],
        gpu_rows=[Case(16384, 32)],
    ),
    Spec(
        "gated_delta_rule",
        inputs=_gated_delta_rule_inputs,
        reference=gated_delta_rule,
        cases=[
            Case(6, 10, 1, 2, 16, 24, ragged=True),
            Case(5, 1, 2, 4, 128, 128, ragged=True),
            Case(3, 1, 1, 3, 200, 36, transposed=True),
            Case(4, 6, 2, 2, 21, 150, ragged=True, transposed=True, scale=-0.3),
            Case(5, 12, 4, 20, 72, 200, ragged=True, transposed=True, normalize_qk=False),
            Case(1, 260, 1, 2, 128, 128),
            Case(1, 150, 1, 3, 256, 256),
            Case(3, 40, 2, 2, 136, 72, ragged=True, transposed=True),
        ],
        peers=lambda *_: {"eager": _rule_peer},
        cpu_rows=[gdn_row(1, 1), gdn_row(8, 1), gdn_row(1, 256)],
        gpu_rows=[gdn_row(1, 1), gdn_row(64, 1), gdn_row(1, 8192), gdn_row(8, 1024)],
        changes=("state",),
    ),
    Spec(
        "gated_deltanet",
        inputs=_gated_deltanet_inputs,
        reference=gated_deltanet,
        cases=[
            Case(6, 1, 1, 2, 128, 128, ragged=True),
            Case(2, 1, 2, 8, 128, 128, transposed=True),
            Case(2, 1, 3, 3, 128, 128),
            Case(4, 10, 2, 6, 16, 24, ragged=True, width=3, eps=0.1),
        ],
        peers=lambda *_: {"eager": _layer_peer},
        cpu_rows=[Case(1, 1, 16, 32, 128, 128)],
        gpu_rows=[Case(1, 1, 16, 32, 128, 128), Case(1, 8192, 16, 32, 128, 128)],
        changes=("conv_state", "state"),
    ),
]
