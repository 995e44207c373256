"""fused_feed_forward. Its reference never rounds, and carries bounds on the roundings along."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opforge._checks.compare import F32, Expected, Results, rounding_error, roundoff
from opforge._checks.samples import Arguments, Samples
from opforge._checks.spec import Call, Case, Row, Spec, size_of
from opforge._ops.feed_forward import GatedMlp, InProjection, RoutedExperts
from opforge._ops.weights import Fp8Weight, Weight
from opforge._specs.elementwise import activate, eager_act_and_mul
from opforge._specs.gemm import Grouped, expert_of, grouped_peers, has_tensor_cores
from opforge._specs.moe import eager_routed_moe
from opforge._specs.norm import eager_rms_norm

_ALL = slice(None)


def _inputs(
    s: Samples,
    num_tokens: int,
    hidden_size: int,
    k: int,
    n: int,
    width: int = 0,
    experts: tuple[int, int, int] | None = None,
    extra: int = 0,
    kind: str | None = None,
    with_bias: bool = False,
    gated: bool = True,
    renormalize: bool = True,
    **options: Any,
) -> Arguments:
    """`experts` is their number, top-k and width."""

    def stored(*shape: int) -> Weight:
        weight = s.stored(kind, *shape)
        if isinstance(weight, Fp8Weight):
            return replace(weight, quantize_activations=kind == "fp8a")
        return weight

    def norm_weight() -> Tensor:
        return s.normal(hidden_size, deviation=0.2) + (1 - float(options.get("weight_offset", 0)))

    residual = s.normal(num_tokens, hidden_size)
    if width:
        options["dense"] = GatedMlp(stored(2 * width, hidden_size), stored(hidden_size, width))
    if experts:
        count, top_k, inner = experts
        router = s.weights(count + (gated and width > 0), hidden_size)
        # Each token leans toward its experts, so that no rounding decides among them.
        residual += 12 * router[s.routing(num_tokens, count, top_k)["topk_ids"]].sum(1)
        matrices = stored(count, 2 * inner, hidden_size), stored(count, hidden_size, inner)
        options["routed"] = RoutedExperts(router / 4, *matrices, top_k, renormalize)
    in_proj = InProjection(
        norm_weight(),
        stored(n, hidden_size),
        s.weights(extra, hidden_size) if extra else None,
        s.normal(n + extra) if with_bias else None,
    )
    layers = {"out_proj": stored(hidden_size, k), "norm_weight": norm_weight(), "in_proj": in_proj}
    return s.rows(num_tokens, k, residual=residual, **layers, **options)


class _Value(NamedTuple):
    """In float64, with the sum of the squares of the bounds on its independent errors."""

    exact: Tensor
    squares: Tensor

    @property
    def slack(self) -> Tensor:
        """Each error has a deviation of under 0.58 of its bound, so this is seven deviations."""
        return 4 * self.squares.sqrt()

    def plus(self, other: "_Value") -> "_Value":
        return _Value(self.exact + other.exact, self.squares + other.squares)

    def times(self, other: "_Value") -> "_Value":
        squares = (self.exact.square() + self.squares) * other.squares
        return _Value(self.exact * other.exact, squares + self.squares * other.exact.square())

    def at(self, rows: Tensor | slice, columns: slice) -> "_Value":
        return _Value(self.exact[rows, columns], self.squares[rows, columns])


def _exactly(x: Tensor) -> _Value:
    return _Value(x.double(), torch.zeros_like(x, dtype=torch.float64))


class _Steps(NamedTuple):
    """Each may round its result to the dtype of `x`."""

    x: Tensor
    activation: str
    eps: float
    weight_offset: float

    def rounded(self, v: _Value) -> _Value:
        error = rounding_error(v.exact, self.x.dtype) + 4 * F32 * v.exact.abs()
        return _Value(v.exact, v.squares + error.square())

    def linear(self, v: _Value, weight: Weight) -> _Value:
        is_plain = isinstance(weight, Tensor)
        matrix = weight.double() if isinstance(weight, Tensor) else weight.dequantize(torch.float64)
        share = F32 * (4 + math.sqrt(matrix.shape[1]))  # By which a term may be off.
        if has_tensor_cores(self.x) and not is_plain:
            may_quantize = isinstance(weight, Fp8Weight) and weight.quantize_activations
            share += 1 / 16 if may_quantize else 2 * roundoff(self.x.dtype)
        squares = (v.squares + (share * v.exact).square()) @ matrix.square().T
        return self.rounded(_Value(v.exact @ matrix.T, squares))

    def norm(self, v: _Value, weight: Tensor) -> _Value:
        mean = v.exact.square().mean(-1, keepdim=True) + self.eps
        of_scale = (v.exact.square() * v.squares).mean(-1, keepdim=True) / len(weight) / mean**3
        scaled = v.times(_Value(mean.rsqrt(), of_scale))
        return self.rounded(scaled.times(_exactly(weight.double() + self.weight_offset)))

    def mlp(self, v: _Value, w13: Weight, w2: Weight, weights: _Value) -> _Value:
        both = self.linear(v, w13)
        width = w13.shape[0] // 2
        gates, ups = both.at(_ALL, slice(width)), both.at(_ALL, slice(width, None))
        value, slack = activate(gates.exact, self.activation)
        # No activation is steeper than 1.13.
        inner = _Value(value, 1.13**2 * gates.squares + slack.square()).times(ups)
        return self.linear(self.rounded(inner), w2).times(weights)

    def experts(self, v: _Value, logits: _Value, routed: RoutedExperts) -> _Value:
        """A token whose choice a rounding may decide has no bound."""
        ids = logits.exact.argsort(dim=-1, descending=True, stable=True)[:, : routed.top_k]
        chosen = torch.zeros_like(logits.exact, dtype=torch.bool).scatter_(1, ids, True)
        shares = logits.exact.where(chosen | (not routed.renormalize), -torch.inf).softmax(-1)
        of_sum = (shares.square() * logits.squares).sum(-1, keepdim=True) + (32 * F32) ** 2
        weights = _Value(shares, shares.square() * (logits.squares + of_sum))
        total = _exactly(torch.zeros_like(v.exact))
        for expert in ids.unique().tolist():
            tokens = chosen[:, expert]
            own = weights.at(tokens, slice(expert, expert + 1))
            matrices = expert_of(routed.w13, expert), expert_of(routed.w2, expert)
            part = self.mlp(v.at(tokens, _ALL), *matrices, own)
            total.exact[tokens] += part.exact
            total.squares[tokens] += part.squares
        worst_in = (logits.exact - logits.slack).where(chosen, torch.inf).amin(-1)
        best_out = (logits.exact + logits.slack).where(~chosen, -torch.inf).amax(-1)
        total.squares[worst_in <= best_out] = torch.finfo(torch.float32).max
        return total


def fused_feed_forward(
    x: Tensor,
    residual: Tensor,
    out_proj: Weight,
    norm_weight: Tensor,
    in_proj: InProjection,
    dense: GatedMlp | None = None,
    routed: RoutedExperts | None = None,
    activation: str = "silu",
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> Results:
    steps = _Steps(x, activation, eps, weight_offset)
    stream = steps.rounded(_exactly(residual).plus(steps.linear(_exactly(x), out_proj)))
    normed = steps.norm(stream, norm_weight)
    y, gate = _exactly(torch.zeros_like(residual)), _exactly(x.new_ones(1))
    if routed:
        logits, count = steps.linear(normed, routed.router), routed.w13.shape[0]
        y = steps.experts(normed, logits.at(_ALL, slice(count)), routed)
        if len(routed.router) > count:
            gate = _Value(logits.exact[:, count:].sigmoid(), logits.squares[:, count:] / 16)
    if dense:
        y = y.plus(steps.mlp(normed, *dense, gate))
    stream = steps.rounded(stream.plus(steps.rounded(y)))
    normed = steps.norm(stream, in_proj.norm_weight)
    parts = [steps.linear(normed, w) for w in (in_proj.weight, in_proj.extra) if w is not None]
    out = _Value(*(torch.cat(columns, -1) for columns in zip(*parts, strict=True)))
    if in_proj.bias is not None:
        out = out.plus(_exactly(in_proj.bias))
    return [Expected(v.exact, v.slack, float(v.squares.nansum().sqrt())) for v in (out, stream)]


def _eager(
    grouped: Grouped,
    x: Tensor,
    residual: Tensor,
    out_proj: Tensor,
    norm_weight: Tensor,
    in_proj: tuple[Tensor, Tensor, None, None],
    dense: tuple[Tensor, Tensor],
    routed: tuple[Tensor, Tensor, Tensor, int, bool] | None = None,
) -> Call:
    def first_half() -> tuple[Tensor, Tensor]:
        stream = residual + F.linear(x, out_proj)
        return stream, eager_rms_norm(stream, norm_weight)

    if routed:
        (router, w13, w2, top_k, _), tokens = routed, first_half()[1]
        logits = F.linear(tokens, router)[:, : len(w13)]
        experts = eager_routed_moe(grouped, logits, top_k, x=tokens, w13=w13, w2=w2)

    def layer() -> tuple[Tensor, Tensor]:
        stream, normed = first_half()
        y = F.linear(eager_act_and_mul(F.linear(normed, dense[0])), dense[1])
        if routed:
            y = y * F.linear(normed, router)[:, -1:].sigmoid() + experts()
        stream = stream + y
        return F.linear(eager_rms_norm(stream, in_proj[0]), in_proj[1]), stream

    return layer


def _bytes_moved(a: Arguments, outputs: list[Tensor]) -> int:
    total = size_of([a, outputs])
    if routed := a.get("routed"):
        count = routed.w13.shape[0]
        logits = a["residual"] @ routed.router[:count].T
        unused = count - len(logits.topk(routed.top_k).indices.unique())
        total -= unused * size_of([routed.w13, routed.w2]) // count
    return total


def _qwen35(num_tokens: int, kind: str | None = None) -> Row:
    case = Case(num_tokens, 2048, 4096, 12352, 512, experts=(256, 8, 512), kind=kind)
    name = f"feed_forward/qwen35{'-fp8' if kind else ''}/{num_tokens}"
    return Row(name, "fused_feed_forward", case)


SPECS = [
    Spec(
        "fused_feed_forward",
        inputs=_inputs,
        reference=fused_feed_forward,
        cases=[
            Case(6, 128, 64, 40, 64, experts=(6, 2, 64), extra=8, with_bias=True),
            Case(1, 576, 320, 2200, 1216, activation="gelu", weight_offset=1.0),
            Case(16, 192, 128, 77, experts=(260, 3, 64)),
            Case(3, 768, 256, 264, 256, experts=(5, 2, 256), extra=20, kind="fp8", gated=False),
            Case(11, 384, 640, 130, 128, experts=(8, 3, 128), kind="fp8r", renormalize=False),
            Case(2, 2304, 128, 24, 128, kind="fp8r", activation="gelu_tanh", eps=0.1),
            Case(2, 160, 96, 48, 64, experts=(4, 2, 32), kind="int4"),
            Case(37, 45, 19, 21, 7, extra=3, with_bias=True),
        ],
        peers=grouped_peers(_eager),
        cpu_rows=[Case(1, 1024, 2048, 4096, 3072)],
        gpu_rows=[
            *(_qwen35(count, kind) for kind in (None, "fp8") for count in (1, 16)),
            Row("feed_forward/llama8b/1", "fused_feed_forward", Case(1, 4096, 4096, 6144, 14336)),
        ],
        bytes_moved=_bytes_moved,
    )
]
