"""GEMMs, and the quantisation of their activations.

Kernels multiply quantised weights in one of a few ways, whose results differ by more than a fault
may. So each way has a reference that rounds where its kernels do, and a result must match one.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opforge._checks.compare import F32, Expected, Results, sum_slack
from opforge._checks.samples import Arguments, Samples
from opforge._checks.spec import ROWS, Call, Case, Peers, Row, Spec, eager
from opforge._ops.weights import Fp4Weight, Fp8Weight, Quantised, Weight, map_tensors
from opforge._specs.elementwise import eager_act_and_mul, factors_of
from opforge._specs.norm import eager_residual_rms_norm, residual_rms_norm

FP8_SUMS = 2.0**-13
"""The precision that Hopper's tensor cores keep while they add up a block of e4m3 products."""


def quantize_fp8(x: Tensor) -> Results:
    blocks = F.pad(x.double(), (0, -x.shape[-1] % 128)).unflatten(-1, (-1, 128))
    scale = (blocks.abs().nan_to_num(nan=0).amax(-1, True) / 448).clamp(min=2**-126)
    data = (blocks / scale).flatten(-2)[..., : x.shape[-1]]
    return [Expected(data, 4 * F32 * data.abs()), Expected(scale[..., 0], F32 * scale[..., 0])]


def _eager_quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(-1, (-1, 128))
    scale = blocks.abs().amax(-1, True) / 448
    return (blocks / scale).to(torch.float8_e4m3fn).flatten(-2), scale[..., 0]


def has_tensor_cores(x: Tensor) -> bool:
    return x.is_cuda and x.itemsize == 2


def through_fp8(x: Tensor) -> Tensor:
    """What a GEMM that quantises its activations multiplies, in the kernels' own arithmetic."""
    scale = quantize_fp8(x)[1].value.float().repeat_interleave(128, -1)[..., : x.shape[-1]]
    return (x.float() * (1 / scale)).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale


def _in_16_bits(weight: Quantised, dtype: torch.dtype) -> Tensor:
    """As operands of an MMA: each scale is rounded, and then each weight."""
    if isinstance(weight, Fp8Weight):
        scale = (weight.scale.float() * 256).to(dtype).float() / 256
        return replace(weight, scale=scale).dequantize(dtype)
    if isinstance(weight, Fp4Weight):
        return (weight._values().to(dtype) * weight._factors().to(dtype)[..., None]).flatten(-2)
    words = weight._scale.view(torch.int32)
    rounded = (words & ~15).view(torch.float32).to(dtype).float().view(torch.int32)
    return replace(weight, _scale=(rounded | words & 15).view(torch.float32)).dequantize(dtype)


class Way(NamedTuple):
    """One way to multiply by a weight."""

    weights: Tensor  # In float64.
    is_fp8: bool = False  # The activations are rounded to e4m3.

    def operand(self, x: Tensor) -> Tensor:
        return through_fp8(x) if self.is_fp8 else x.double()

    def multiply(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x @ weights.mT, with its slack."""
        x = self.operand(x)
        out = x @ self.weights.mT
        slack = sum_slack(x.abs() @ self.weights.abs().mT, x.shape[-1])
        if self.is_fp8:  # Every term is cut short, at a place that the sum so far sets.
            slack += 48 * FP8_SUMS * (out.abs() + (x.square() @ self.weights.square().mT).sqrt())
        return out, slack


def ways_of(x: Tensor, weight: Weight) -> list[Way]:
    if isinstance(weight, Tensor):
        return [Way(weight.double())]
    ways = [Way(weight.dequantize(torch.float64))]
    if has_tensor_cores(x):
        ways.append(Way(_in_16_bits(weight, x.dtype).double()))
        if isinstance(weight, Fp8Weight) and weight.quantize_activations:
            ways.append(Way(ways[0].weights, is_fp8=True))
    return ways


def any_of(references: Callable[[], Iterator[Expected]]) -> Expected:
    return next(references())._replace(alternatives=references)


def expert_of(weights: Weight, index: int) -> Weight:
    return map_tensors(weights, lambda t: t[index])


def biased(out: Tensor, slack: Tensor, bias: Tensor | None) -> Expected:
    out = out if bias is None else out + bias.double()
    return Expected(out, slack + F32 * out.abs())


def _linear_inputs(
    s: Samples, m: int, n: int, k: int, with_bias: bool = False, kind: str | None = None
) -> Arguments:
    return s.rows(m, k, weight=s.stored(kind, n, k), bias=s.normal(n) if with_bias else None)


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Results:
    return [any_of([biased(*way.multiply(x), bias) for way in ways_of(x, weight)].__iter__)]


def _quantised_row(kind: str, *sizes: int) -> Row:
    name = "/".join([f"linear-{kind.removesuffix('a')}", *map(str, sizes)])
    return Row(name, "linear", Case(*sizes, kind=kind))


def _norm_linear_inputs(
    s: Samples,
    m: int,
    n: int,
    k: int,
    with_bias: bool = False,
    kind: str | None = None,
    **options: Any,
) -> Arguments:
    norm = {"residual": s.normal(m, k), "norm_weight": s.normal(k)}
    return {**_linear_inputs(s, m, n, k, with_bias, kind), **norm, **options}


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Results:
    normed, total = residual_rms_norm(x, residual, norm_weight, eps, None, weight_offset)
    # What is multiplied is a rounding of the norm: one of these two, which are mostly the same.
    low, high = ((normed.value + side * normed.slack).to(x.dtype) for side in (-1, 1))
    references = []
    for way in ways_of(x, weight):
        out, slack = way.multiply(low)
        doubt = (way.operand(high) - way.operand(low)).abs() @ way.weights.abs().T
        references.append(biased(out, slack + doubt, bias))
    return [any_of(references.__iter__), normed, total]


def gate(both: Tensor, slack: Tensor, activation: str) -> Expected:
    """`act_and_mul` of products that are right to `slack`. No activation is steeper than 1.13."""
    gate_slack, up_slack = slack.chunk(2, dim=-1)
    value, value_slack, ups = factors_of(both, activation)
    slack = (1.13 * gate_slack + value_slack) * ups.abs() + value.abs() * up_slack
    return Expected(value * ups, slack)


def _norm_gated_linear_inputs(s: Samples, m: int, n: int, k: int, **options: Any) -> Arguments:
    arguments = _norm_linear_inputs(s, m, 2 * n, k, **options)
    del arguments["bias"]
    return arguments


def norm_gated_linear(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    weight: Weight,
    activation: str = "silu",
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> Results:
    both, *others = norm_linear(x, residual, norm_weight, weight, None, eps, weight_offset)
    assert both.alternatives
    references = []
    for way in both.alternatives():
        value, slack, *_ = gate(way.value, way.slack, activation)
        # The norm's rounding may move a gate and its up product by more than either one's size.
        gate_slack, up_slack = way.slack.chunk(2, dim=-1)
        references.append(Expected(value, slack + 1.13 * gate_slack * up_slack))
    return [any_of(references.__iter__), *others]


def _eager_norm_gated_linear(**arguments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    both, normed, total = _eager_norm_linear(**arguments, bias=None)
    return eager_act_and_mul(both), normed, total


def _eager_norm_linear(
    x: Tensor, residual: Tensor, norm_weight: Tensor, weight: Tensor, bias: None
) -> tuple[Tensor, Tensor, Tensor]:
    normed, total = eager_residual_rms_norm(x, residual, norm_weight, None)
    return F.linear(normed, weight), normed, total


def _batched_gemm_inputs(
    s: Samples, batch: int, m: int, n: int, k: int, transposed: bool = False
) -> Arguments:
    b = s.weights(batch, n, k).mT
    return {"a": s.normal(batch, m, k), "b": b if transposed else b.contiguous()}


def batched_gemm(a: Tensor, b: Tensor) -> Results:
    return [Expected(*Way(b.mT.double()).multiply(a))]


def _group_gemm_inputs(
    s: Samples,
    m: int,
    num_experts: int,
    n: int,
    k: int,
    scatter: bool = False,
    spare: int = 0,
    kind: str | None = None,
) -> Arguments:
    """The last `spare` rows belong to no expert."""
    counts = s.integers(num_experts, m).bincount(minlength=num_experts)
    return {
        "x": s.normal(m + spare, k),
        "weight": s.stored(kind, num_experts, n, k),
        "tokens_per_expert": counts.int(),
        "dst_to_src": s.distinct(m + spare, m + spare).int() if scatter else None,
    }


def group_gemm(
    x: Tensor, weight: Weight, tokens_per_expert: Tensor, dst_to_src: Tensor | None = None
) -> Results:
    zeros = partial(x.new_zeros, (len(x), weight.shape[1]), dtype=torch.float64)
    references = [Expected(zeros(), zeros()) for _ in ways_of(x, expert_of(weight, 0))]
    places = torch.arange(len(x), device=x.device) if dst_to_src is None else dst_to_src.long()
    begin = 0
    for expert, count in enumerate(tokens_per_expert.clamp(min=0).tolist()):
        to, rows = places[begin : begin + count], x[begin : begin + count]
        lands = (to >= 0) & (to < len(x))
        for way, wanted in zip(ways_of(x, expert_of(weight, expert)), references, strict=True):
            wanted.value[to[lands]], wanted.slack[to[lands]] = way.multiply(rows[lands])
        begin += count
    return [any_of(references.__iter__)]


# From the counts of rows per expert to a grouped GEMM of rows and weights.
Grouped = Callable[[Tensor], Callable[[Tensor, Tensor], Tensor]]


def _grouped_mm(counts: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    ends = counts.cumsum(0).int()

    def product(x: Tensor, weight: Tensor) -> Tensor:
        # Elsewhere on a GPU it reads the counts on the host, which a CUDA graph cannot do.
        if x.is_cuda and (x.dtype != torch.bfloat16 or torch.cuda.get_device_capability() < (9, 0)):
            raise RuntimeError("it has no kernel for this dtype on this GPU")
        return torch._grouped_mm(x, weight.mT, ends)

    return product


def _mm_loop(counts: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    ends = counts.cumsum(0).tolist()
    runs = [(e, slice(ends[e] - n, ends[e])) for e, n in enumerate(counts.tolist()) if n]

    def product(x: Tensor, weight: Tensor) -> Tensor:
        out = x.new_empty((len(x), weight.shape[1]))
        for expert, rows in runs:
            torch.mm(x[rows], weight[expert].T, out=out[rows])
        return out

    return product


def _eager_group_gemm(
    grouped: Grouped, x: Tensor, weight: Tensor, tokens_per_expert: Tensor, dst_to_src: None
) -> Call:
    return partial(grouped(tokens_per_expert), x, weight)


def grouped_peers(pipeline: Callable[..., Call]) -> Peers:
    """For one that takes a `Grouped` first. Its sort, or its counts on the host, are free."""
    return lambda *_: {
        "_grouped_mm": partial(pipeline, _grouped_mm),
        "mm loop": partial(pipeline, _mm_loop),
    }


def _operations(operand: str, a: Arguments, outputs: list[Tensor]) -> int:
    return int(2 * outputs[0].numel() * a[operand].shape[-1])


SPECS = [
    Spec(
        "quantize_fp8",
        inputs=Samples.rows,
        reference=quantize_fp8,
        cases=[*ROWS[:3], Case(5, 200)],
        peers=eager(_eager_quantize_fp8),
        cpu_rows=[Case(512, 4096)],
        gpu_rows=[Case(16384, 4096)],
    ),
    Spec(
        "linear",
        inputs=_linear_inputs,
        reference=linear,
        cases=[
            Case(6, 72, 256, with_bias=True),
            Case(1, 1000, 2056),
            Case(1, 4501, 768, with_bias=True),
            Case(1, 1203, 14336),
            Case(1, 3, 1280, kind="fp8r"),
            Case(1, 9000, 4096, kind="fp8r", with_bias=True),
            Case(3, 4501, 768, with_bias=True),
            Case(8, 300, 4352, kind="fp8r"),
            Case(16, 130, 520),
            Case(31, 33, 35, with_bias=True),
            Case(1, 300, 1024, kind="fp8"),
            Case(20, 130, 336, kind="fp8r", with_bias=True),
            Case(700, 1000, 400, kind="fp8r", with_bias=True),
            Case(17, 33, 135, kind="fp8a"),
            Case(3, 130, 512, kind="int4/32", with_bias=True),
            Case(7, 200, 768, kind="int4/256", with_bias=True),
            Case(600, 1030, 352, kind="int4"),
            Case(3, 130, 544, kind="nvfp4", with_bias=True),
            Case(9, 300, 2048, kind="mxfp4"),
            Case(3, 3600, 4128, kind="nvfp4", with_bias=True),
            Case(11, 3600, 4192, kind="mxfp4"),
            Case(300, 520, 352, kind="nvfp4"),
            Case(70, 1000, 4128, kind="mxfp4", with_bias=True),
            Case(7, 130, 2048, kind="fp8a", with_bias=True),
            Case(60, 4099, 136, with_bias=True),
            Case(700, 2304, 200, with_bias=True),
            Case(12, 2200, 520),
            Case(150, 1000, 8200, with_bias=True),
            Case(70, 1000, 4128, kind="int4"),
            Case(300, 600, 4112, kind="fp8r"),
            Case(170, 900, 6800, kind="fp8a"),
            Case(330, 5000, 2320, kind="fp8a"),
            Case(2050, 2040, 72),
            Case(257, 12280, 264, with_bias=True),
            Case(100, 12000, 1032, with_bias=True),
            Case(257, 2040, 4104),
            Case(90, 301, 8200, with_bias=True),
            Case(3, 130, 516),
            Case(70, 130, 516, with_bias=True),
            Case(7, 33, 77),
            Case(1000, 4090, 1168, kind="fp8a", with_bias=True),
        ],
        peers=eager(lambda x, weight, bias: F.linear(x, weight, bias)),
        cpu_rows=[
            _quantised_row("fp8", 1, 12288, 2048),
            _quantised_row("int4", 1, 12288, 2048),
            Case(1, 12288, 2048),
            Case(16, 2048, 4096),
            Case(256, 2048, 2048),
        ],
        gpu_rows=[
            _quantised_row("fp8a", 1, 12288, 2048),
            _quantised_row("fp8a", 256, 2048, 4096),
            _quantised_row("fp8a", 256, 4096, 14336),
            _quantised_row("fp8a", 8192, 12288, 2048),
            _quantised_row("fp8a", 8192, 8192, 8192),
            _quantised_row("int4", 1, 12288, 2048),
            _quantised_row("nvfp4", 1, 12288, 2048),
            Case(1, 12288, 2048),
            Case(1, 2048, 4096),
            Case(16, 2048, 4096),
            Case(1, 256, 2048),
            Case(1, 248320, 2048),
            Case(8192, 8192, 8192),
        ],
        operations=partial(_operations, "x"),
    ),
    Spec(
        "norm_linear",
        inputs=_norm_linear_inputs,
        reference=norm_linear,
        cases=[
            Case(6, 72, 256, with_bias=True),
            Case(1, 2300, 2040, weight_offset=1.0),
            Case(1, 257, 4096, with_bias=True, residual=None, eps=0.1),
            Case(1, 130, 576, kind="fp8"),
            Case(1, 4501, 1024, kind="fp8r"),
            Case(1, 130, 512, kind="int4"),
            Case(2, 130, 544, kind="nvfp4"),
            Case(4, 264, 2048),
            Case(3, 130, 2040, with_bias=True, residual=None),
            Case(2, 70, 576, kind="fp8r"),
            Case(3, 65, 512, out_dtype=torch.float32),
            Case(150, 136, 520, with_bias=True, out_dtype=torch.float32),
            Case(31, 33, 35, with_bias=True),
        ],
        peers=eager(_eager_norm_linear),
        cpu_rows=[Case(1, 12352, 2048)],
        gpu_rows=[Case(1, 12352, 2048)],
    ),
    Spec(
        "norm_gated_linear",
        inputs=_norm_gated_linear_inputs,
        reference=norm_gated_linear,
        cases=[
            Case(6, 72, 256),
            Case(1, 1150, 2040, weight_offset=1.0, activation="gelu"),
            Case(3, 200, 512),
            Case(1, 131, 3072, residual=None, eps=0.1),
            Case(1, 2250, 1024, kind="fp8r", activation="gelu_tanh"),
            Case(1, 65, 512, kind="int4"),
            Case(1, 72, 512, kind="mxfp4", activation="clamped_swiglu"),
            Case(31, 33, 35),
            Case(9, 40, 100),
            Case(40, 136, 4096),
            Case(300, 1032, 520),
            Case(200, 640, 512, kind="fp8a"),
            Case(90, 264, 512, kind="int4"),
        ],
        peers=eager(_eager_norm_gated_linear),
        cpu_rows=[Case(1, 3072, 1024)],
        gpu_rows=[Case(1, 3072, 1024), Case(1, 14336, 4096)],
    ),
    Spec(
        "batched_gemm",
        inputs=_batched_gemm_inputs,
        reference=batched_gemm,
        cases=[
            Case(6, 5, 24, 64),
            Case(3, 70, 33, 45),
            Case(2, 5, 33, 64),
            Case(3, 20, 40, 70),
            Case(2, 300, 200, 136),
            Case(9, 270, 520, 136, transposed=True),
        ],
        peers=eager(lambda a, b: torch.bmm(a, b)),
        cpu_rows=[Case(2, 256, 1024, 1024), Case(2, 256, 1024, 1024, transposed=True)],
        gpu_rows=[Case(32, 256, 1024, 1024), Case(32, 256, 1024, 1024, transposed=True)],
        operations=partial(_operations, "a"),
    ),
    Spec(
        "group_gemm",
        inputs=_group_gemm_inputs,
        reference=group_gemm,
        cases=[
            Case(6, 3, 40, 64, scatter=True),
            Case(90, 300, 33, 45, spare=3),
            Case(1500, 9, 520, 272, scatter=True, spare=3, kind="fp8a"),
            Case(40, 5, 72, 192, kind="int4/96"),
            Case(200, 5, 72, 160, kind="nvfp4"),
            Case(500, 16, 1032, 136, scatter=True, spare=20),
            Case(5000, 19, 776, 72, spare=1),
        ],
        peers=grouped_peers(_eager_group_gemm),
        cpu_rows=[Case(512, 16, 1024, 2048)],
        gpu_rows=[Case(65536, 256, 1024, 2048)],
        operations=partial(_operations, "x"),
    ),
]
