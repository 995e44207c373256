"""Peers of Gated DeltaNet. They get sequences of one length as a batch, with their states in it."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Call = Callable[[], Any]

_CHUNK = 64


def _batched(cu_seqlens: Tensor | None, *packed: Tensor) -> list[Tensor]:
    if cu_seqlens is not None and len(cu_seqlens.diff().unique()) > 1:
        raise RuntimeError("it takes no ragged batch")
    num_seqs = len(packed[0]) if cu_seqlens is None else len(cu_seqlens) - 1
    return [torch.unflatten(x, 0, (num_seqs, -1)) for x in packed]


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


def _eager(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> list[Tensor]:
    group = v.shape[2] // k.shape[2]
    q, k = (F.normalize(x.float(), dim=-1).repeat_interleave(group, dim=2) for x in (q, k))
    inputs = (q * q.shape[-1] ** -0.5, k, v.float(), g[..., None], beta[..., None])
    out = (_step if q.shape[1] == 1 else _chunks)(state, *(x.transpose(1, 2) for x in inputs))
    return [out.transpose(1, 2).flatten(0, 1).to(v.dtype), state]


def _fla(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> list[Tensor]:
    from fla.ops import gated_delta_rule as fla

    rule = fla.fused_recurrent_gated_delta_rule if q.shape[1] == 1 else fla.chunk_gated_delta_rule
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    out, state = rule(q, k, v, g=g, beta=beta, initial_state=state, **options)
    return [out.flatten(0, 1), state]


def _delta_rule(
    rule: Callable[..., Any], state: Tensor, cu_seqlens: Tensor | None, **inputs: Tensor
) -> Call:
    names = ("q", "k", "v", "g", "beta")
    return partial(rule, state, *_batched(cu_seqlens, *(inputs[name] for name in names)))


def _convolution(x: Tensor, weight: Tensor, state: Tensor, cu_seqlens: Tensor | None) -> Call:
    [batch] = _batched(cu_seqlens, x)

    def call() -> list[Tensor]:
        inputs = torch.cat((state, batch), dim=1)
        state.copy_(inputs[:, -state.shape[1] :])
        out = F.silu(F.conv1d(inputs.mT, weight[:, None], groups=len(weight)))
        return [out.mT.flatten(0, 1), state]

    return call


def gdn_gating(a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    return -a_log.exp() * F.softplus(a.float() + dt_bias), b.float().sigmoid()


def _layer(state: Tensor, cu_seqlens: Tensor | None, **t: Tensor) -> Call:
    convolve = _convolution(t["qkv"], t["conv_weight"], t["conv_state"], cu_seqlens)
    z, a, b = _batched(cu_seqlens, t["z"].unflatten(1, (state.shape[1], -1)), t["a"], t["b"])
    key_width = (t["qkv"].shape[1] - t["z"].shape[1]) // 2

    def call() -> list[Tensor]:
        mixed, conv_state = convolve()
        q, k, v = mixed.unflatten(0, z.shape[:2]).tensor_split([key_width, 2 * key_width], dim=2)
        q, k = (x.unflatten(2, (-1, state.shape[2])) for x in (q, k))
        gates = gdn_gating(a, b, t["a_log"], t["dt_bias"])
        heads, _ = _eager(state, q, k, v.unflatten(2, z.shape[2:]), *gates)
        out = F.rms_norm(heads, z.shape[3:], t["norm_weight"], 1e-6) * F.silu(z.flatten(0, 1))
        return [out.flatten(1), conv_state, state]

    return call


def gdn_peers(op: str, device: torch.device) -> dict[str, Callable[..., Call]]:
    if op != "gated_delta_rule":
        return {"eager": _convolution if op == "causal_conv1d" else _layer}
    rules = {"eager": _eager, "FLA": _fla}
    if device.type == "cpu" or not find_spec("fla"):
        del rules["FLA"]
    return {name: partial(_delta_rule, rule) for name, rule in rules.items()}
