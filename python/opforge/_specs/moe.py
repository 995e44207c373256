"""The whole expert layer, with its routing given or made."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge._checks.compare import (
    F32,
    Expected,
    Results,
    rounding_error,
    roundoff,
)
from opforge._checks.samples import Arguments, Samples
from opforge._checks.spec import Call, Case, Row, Spec, size_of
from opforge._ops.moe import SharedExpert
from opforge._ops.weights import Weight
from opforge._specs.elementwise import eager_act_and_mul
from opforge._specs.gemm import (
    Grouped,
    Way,
    any_of,
    biased,
    expert_of,
    gate,
    grouped_peers,
    ways_of,
)
from opforge._specs.moe_steps import (
    eager_moe_combine,
    eager_moe_compute_index,
    eager_moe_topk,
    moe_topk,
)

FP8_TIPS = 0.0225
"""An expert's activations differ a little from the reference's before both are rounded to e4m3, so
some tip the other way. This bounds the share of the result's norm by which that moves it. Leaving
the rounding out moves it by 0.0265."""


_GPT_OSS: dict[str, Any] = {"activation": "clamped_swiglu", "with_biases": True}
_GROUPED: dict[str, Any] = {
    "scoring": "sigmoid",
    "with_bias": True,
    "num_groups": 4,
    "top_groups": 2,
    "scale": 2.5,
}

# Experts, top-k, hidden size and expert width.
_MODELS = {
    "qwen35": (256, 8, 2048, 512),
    "qwen35-i256": (256, 8, 2048, 256),
    "qwen35-i128": (256, 8, 2048, 128),
    "qwen397": (512, 10, 4096, 1024),
    "qwen3": (128, 8, 2048, 768),
    "mixtral": (8, 2, 4096, 14336),
    "gptoss": (128, 4, 2880, 2880),
    "wide": (16, 2, 3584, 4736),
    "small": (16, 2, 2048, 512),
}


def _product(way: Way, x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    return way.multiply(x) if bias is None else biased(*way.multiply(x), bias)[:2]


class _Expert(NamedTuple):
    tokens: Tensor
    weights: Tensor  # Of each of them.
    w13: Weight
    w2: Weight
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None


class _Mixture:
    """A weighted sum of experts' results, under one way for each of their two GEMMs."""

    def __init__(self, x: Tensor) -> None:
        self.value = torch.zeros_like(x, dtype=torch.float64)
        self.slack = torch.zeros_like(self.value)
        self.squares = torch.zeros_like(self.value)  # Of the bounds of independent errors.
        self.tips = 0.0  # The square of a norm.

    def add(
        self,
        tokens: Tensor,
        weights: Tensor,
        inner: Expected,
        way: Way,
        bias: Tensor | None,
        x: Tensor,
    ) -> None:
        """One expert's second GEMM. It and its activations may be rounded to `x`'s dtype."""
        out, slack = _product(way, inner.value, bias)
        slack += rounding_error(out, x.dtype) + 4 * F32 * out.abs()
        errors = inner.slack + rounding_error(inner.value, x.dtype)
        if way.is_fp8:
            errors = errors.hypot(inner.value / 16)
            self.tips += FP8_TIPS**2 * float((weights * out).square().nansum())
        squares = errors.square() @ way.weights.square().mT
        self.value.index_add_(0, tokens, weights * out)
        self.slack.index_add_(0, tokens, weights.abs() * slack)
        self.squares.index_add_(0, tokens, weights.square() * squares)


def _mixtures(x: Tensor, experts: list[_Expert], activation: str) -> list[_Mixture]:
    mixtures: dict[tuple[int, int], _Mixture] = {}
    for tokens, weights, w13, w2, w13_bias, w2_bias in experts:
        inners = [gate(*_product(way, x[tokens], w13_bias), activation) for way in ways_of(x, w13)]
        for (i, inner), (j, way) in product(enumerate(inners), enumerate(ways_of(x, w2))):
            if (i, j) not in mixtures:
                mixtures[i, j] = _Mixture(x)
            mixtures[i, j].add(tokens, weights.double().reshape(-1, 1), inner, way, w2_bias, x)
    return list(mixtures.values()) or [_Mixture(x)]


def _fused_moe_inputs(
    s: Samples,
    num_tokens: int,
    num_experts: int,
    top_k: int,
    hidden_size: int,
    width: int,
    shared_width: int = 0,
    kind: str | None = None,
    shared_kind: str | None = None,
    skewed: bool = False,
    alike: bool = False,
    with_biases: bool = False,
    mapped: int = 0,
    **options: Any,
) -> Arguments:
    """An `expert_map` has `mapped` entries."""
    if with_biases:
        deviation = (
            4 if options.get("activation") == "clamped_swiglu" else 0.5
        )  # To reach the clamp.
        options["w13_bias"] = s.normal(num_experts, 2 * width, deviation=deviation)
        options["w2_bias"] = s.normal(num_experts, hidden_size, deviation=0.3, dtype=torch.float32)
    if mapped:
        places = s.distinct(mapped, mapped).int()
        options["expert_map"] = places.where(places < num_experts, -1)
    if shared_width:
        options["shared"] = SharedExpert(
            s.stored(shared_kind, 2 * shared_width, hidden_size),
            s.stored(shared_kind, hidden_size, shared_width),
            s.normal(num_tokens, 1).sigmoid(),
        )
    return {
        "x": s.normal(num_tokens, hidden_size),
        "w13": s.stored(kind, num_experts, 2 * width, hidden_size),
        "w2": s.stored(kind, num_experts, hidden_size, width),
        **s.routing(num_tokens, mapped or num_experts, top_k, skewed, alike),
        **options,
    }


def fused_moe(
    x: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str = "silu",
    expert_offset: int = 0,
    shared: SharedExpert | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    weight_slack: float = 0.0,
) -> Results:
    """`weight_slack` is the share by which the routing weights may be off."""
    local, routed = topk_ids.long() - expert_offset, []
    if expert_map is not None:
        is_listed = (local >= 0) & (local < len(expert_map))
        local = expert_map[local * is_listed].where(is_listed, -1)
    for expert in local[(local >= 0) & (local < w13.shape[0])].unique().tolist():
        tokens, choices = (local == expert).nonzero(as_tuple=True)
        matrices = expert_of(w13, expert), expert_of(w2, expert)
        biases = (None if bias is None else bias[expert] for bias in (w13_bias, w2_bias))
        routed.append(_Expert(tokens, topk_weights[tokens, choices], *matrices, *biases))
    parts = [_mixtures(x, routed, activation)]
    if shared is not None:
        weights = x.new_ones(len(x)) if shared.token_weights is None else shared.token_weights
        everyone = torch.arange(len(x), device=x.device)
        parts.append(_mixtures(x, [_Expert(everyone, weights, shared.w13, shared.w2)], activation))

    def references() -> Iterator[Expected]:
        for chosen in product(*parts):
            value, slack, squares = (
                torch.stack([getattr(part, name) for part in chosen]).sum(0)
                for name in ("value", "slack", "squares")
            )
            # Each error has a deviation of under 0.58 of its bound, so this is seven deviations.
            slack = slack + 4 * squares.sqrt() + weight_slack * value.abs()
            tips = sum(part.tips for part in chosen)
            roundings = 2 * roundoff(x.dtype) * float(value.nan_to_num().norm())
            yield Expected(value, slack, (tips + roundings**2) ** 0.5 if tips else None)

    return [any_of(references)]


def _eager_fused_moe(
    grouped: Grouped, x: Tensor, w13: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor
) -> Call:
    places, order, counts = eager_moe_compute_index(topk_ids, len(w13))
    tokens, product = order // topk_ids.shape[1], grouped(counts)
    weights = topk_weights.to(x.dtype)

    def layer() -> Tensor:
        y = product(eager_act_and_mul(product(x.index_select(0, tokens), w13)), w2)
        return eager_moe_combine(y.index_select(0, places), weights)

    return layer


def _routed_moe_inputs(
    s: Samples,
    num_tokens: int,
    num_experts: int,
    top_k: int,
    *sizes: Any,
    elsewhere: int = 0,
    upcoming: int = 0,
    with_bias: bool = False,
    with_scales: bool = False,
    fp32_logits: bool = False,
    **options: Any,
) -> Arguments:
    """Beside the local experts there are `elsewhere` more."""
    arguments = _fused_moe_inputs(s, num_tokens, num_experts, top_k, *sizes, **options)
    del arguments["topk_weights"], arguments["topk_ids"]
    dtype = torch.float32 if fp32_logits else None
    logits = s.normal(num_tokens, num_experts + elsewhere, dtype=dtype)
    if with_scales:
        arguments["expert_scales"] = s.normal(logits.shape[1], dtype=dtype)
    if with_bias:
        arguments["bias"] = s.normal(logits.shape[1], deviation=0.1, dtype=torch.float32)
    ahead = {"upcoming": s.normal(upcoming, 1031)} if upcoming else {}
    return {**arguments, "logits": logits, "top_k": top_k, **ahead}


def routed_moe(
    x: Tensor,
    w13: Weight,
    w2: Weight,
    logits: Tensor,
    top_k: int,
    shared: SharedExpert | None = None,
    upcoming: Tensor | None = None,
    expert_scales: Tensor | None = None,
    **options: Any,
) -> Results:
    names = ("scoring", "renormalize", "bias", "num_groups", "top_groups", "scale")
    routing = {name: options.pop(name) for name in names if name in options}
    weights, ids = (part.value for part in moe_topk(logits, top_k, **routing))
    if expert_scales is not None:
        weights = weights * expert_scales.double()[ids.long()]
    if shared and shared.token_weights is not None:
        shared = shared._replace(token_weights=shared.token_weights.double().sigmoid())
    return fused_moe(x, w13, w2, weights, ids, shared=shared, weight_slack=32 * F32, **options)


def _eager_routed_moe(grouped: Grouped, logits: Tensor, top_k: int, **layer: Tensor) -> Call:
    weights, ids = eager_moe_topk(logits, top_k, None)
    return _eager_fused_moe(grouped, topk_weights=weights, topk_ids=ids, **layer)


def _layer_bytes(a: Arguments, outputs: list[Tensor]) -> int:
    ids = a["topk_ids"] if "topk_ids" in a else a["logits"].topk(a["top_k"])[1]
    weights = len(ids.unique()) * size_of([a["w13"], a["w2"]]) // int(a["w2"].shape[0])
    return weights + size_of([a["x"], outputs])


def moe_row(
    model: str, num_tokens: int, kind: str | None = None, skewed: bool = False, alike: bool = False
) -> Row:
    variant = (f"-{kind.removesuffix('a')}" if kind else "") + "-skewed" * skewed + "-alike" * alike
    case = Case(num_tokens, *_MODELS[model], kind=kind, skewed=skewed, alike=alike)
    return Row(f"moe/{model}{variant}/{num_tokens}", "fused_moe", case)


def _rows(model: str, *token_counts: int, kind: str | None = None) -> list[Row]:
    return [moe_row(model, count, kind) for count in token_counts]


SPECS = [
    Spec(
        "fused_moe",
        inputs=_fused_moe_inputs,
        reference=fused_moe,
        cases=[
            Case(6, 4, 2, 64, 32, shared_width=24),
            Case(1, 16, 8, 520, 136, shared_width=264, activation="gelu"),
            Case(3, 64, 4, 128, 64, expert_offset=20),
            Case(37, 5, 3, 45, 19, shared_width=7, activation="gelu_tanh"),
            Case(1, 4, 3, 256, 256, shared_width=256, kind="fp8", shared_kind="fp8r"),
            Case(3, 40, 3, 512, 256, expert_offset=5),
            Case(2, 24, 3, 96, 160, kind="int4/64"),
            Case(1, 4, 2, 160, 96, shared_width=48, kind="int4"),
            Case(9, 4, 2, 160, 96, shared_width=48, kind="int4", shared_kind="fp8"),
            Case(1, 6, 4, 288, 320, kind="mxfp4", **_GPT_OSS),
            Case(20, 6, 2, 96, 160, kind="nvfp4", mapped=11, with_biases=True),
            Case(400, 4, 2, 288, 160, kind="mxfp4", **_GPT_OSS),
            Case(500, 3, 2, 136, 264, mapped=5, shared_width=40, **_GPT_OSS),
            Case(500, 3, 2, 256, 256, kind="fp8a", with_biases=True),
            Case(9, 5, 3, 45, 19, **_GPT_OSS),
            Case(900, 8, 2, 400, 336, shared_width=128, kind="fp8a", shared_kind="fp8"),
            Case(500, 4, 2, 656, 192, shared_width=144, kind="fp8a", shared_kind="fp8r"),
            Case(1500, 64, 2, 272, 448, kind="fp8a", activation="gelu"),
            Case(300, 40, 2, 544, 288, kind="int4"),
            Case(90, 40, 3, 1056, 416, kind="mxfp4", skewed=True, **_GPT_OSS),
            Case(200, 32, 4, 264, 520, expert_offset=3, activation="gelu"),
            Case(1100, 16, 4, 200, 392, shared_width=136, activation="gelu_tanh"),
            Case(600, 3, 2, 72, 2056),
        ],
        peers=grouped_peers(_eager_fused_moe),
        cpu_rows=_rows("small", 1, 16, 256),
        gpu_rows=[
            *_rows("qwen35", 1, 16, 128, 1024, 8192),
            *_rows("qwen3", 1, 8192),
            *_rows("mixtral", 1, 8192),
            *_rows("wide", 1024, 8192),
            *_rows("qwen35", 1, 16, 128, 8192, kind="fp8a"),
            *_rows("qwen35", 1, 16, 128, 8192, kind="int4"),
            *_rows("gptoss", 1, 16, 128, 8192, kind="mxfp4"),
        ],
        bytes_moved=_layer_bytes,
        operations=lambda a, _: 6 * a["topk_ids"].numel() * math.prod(a["w2"].shape[1:]),
    ),
    Spec(
        "routed_moe",
        inputs=_routed_moe_inputs,
        reference=routed_moe,
        cases=[
            Case(6, 4, 2, 64, 32, shared_width=24, elsewhere=46),
            Case(1, 16, 8, 520, 136, shared_width=264, activation="gelu", renormalize=False),
            Case(1, 12, 8, 2048, 512, shared_width=256, elsewhere=4, upcoming=3),
            Case(
                5, 20, 3, 768, 512, shared_width=768, kind="fp8r", shared_kind="fp8r", elsewhere=44
            ),
            Case(3, 300, 10, 64, 32, expert_offset=100, elsewhere=212, upcoming=700),
            Case(
                2,
                20,
                4,
                256,
                256,
                kind="nvfp4",
                shared_width=64,
                shared_kind="nvfp4",
                elsewhere=12,
                mapped=32,
                **_GPT_OSS,
            ),
            Case(2, 32, 4, 64, 32, **_GROUPED),
            Case(2, 20, 6, 256, 256, elsewhere=44, fp32_logits=True, with_scales=True),
            Case(1, 64, 6, 64, 32, shared_width=64, fp32_logits=True, renormalize=False),
            Case(1, 7, 6, 72, 1000, shared_width=200, fp32_logits=True),
            Case(3, 96, 8, 64, 32, elsewhere=160, fp32_logits=True, **_GROUPED),
            Case(20, 6, 2, 64, 32, upcoming=700, with_scales=True),
            Case(37, 5, 3, 45, 19, shared_width=7, renormalize=False),
        ],
        peers=grouped_peers(_eager_routed_moe),
        cpu_rows=[Case(1, 16, 8, 2048, 512)],
        gpu_rows=[Case(1, 256, 8, 2048, 512)],
        bytes_moved=_layer_bytes,
    ),
]
