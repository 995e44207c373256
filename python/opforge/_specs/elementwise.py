"""Copies, gathers, elementwise functions and gated activations."""

from functools import partial
from typing import get_args

import torch.nn.functional as F
from torch import Tensor

from opforge._checks.compare import F32, Expected, Results
from opforge._checks.samples import Arguments, Samples
from opforge._checks.spec import ROWS, Case, Spec, eager, size_of
from opforge._ops.elementwise import Activation


def copy(x: Tensor) -> Results:
    return [Expected(x.clone())]


def _gather_rows_inputs(s: Samples, count: int, num_rows: int, width: int) -> Arguments:
    return s.rows(num_rows, width, indices=s.integers(num_rows, count))


def gather_rows(x: Tensor, indices: Tensor) -> Results:
    valid = (indices >= 0) & (indices < len(x))
    out = x.new_zeros((*indices.shape, x.shape[1]))
    out[valid] = x[indices[valid].long()]
    return [Expected(out)]


def _gather_rows_bytes(a: Arguments, outputs: list[Tensor]) -> int:
    return len(a["indices"].unique()) * size_of(a["x"][0]) + size_of(outputs)


def _gather_columns_inputs(
    s: Samples, num_tokens: int, width: int, count: int, per_token: bool = False
) -> Arguments:
    shape = (num_tokens, count) if per_token else (count,)
    return s.rows(num_tokens, width, indices=s.integers(width, *shape))


def gather_columns(x: Tensor, indices: Tensor) -> Results:
    indices = indices.long().expand(len(x), -1)
    valid = (indices >= 0) & (indices < x.shape[1])
    return [Expected(x.gather(1, indices * valid).where(valid, 0))]


def _vector_add_inputs(s: Samples, *shape: int) -> Arguments:
    return {"a": s.normal(*shape), "b": s.normal(*shape)}


def vector_add(a: Tensor, b: Tensor) -> Results:
    total = a.double() + b.double()
    return [Expected(total, F32 * total.abs())]


def relu(x: Tensor, negative_slope: float = 0.0) -> Results:
    out = F.leaky_relu(x.double(), negative_slope) if negative_slope else x.double().relu()
    return [Expected(out, 2 * F32 * out.abs())]


def scale(x: Tensor, factor: float = 1.0, softcap: float | None = None) -> Results:
    out = x.double() * factor
    if softcap is None:
        return [Expected(out, 2 * F32 * out.abs())]
    out = softcap * (out / softcap).tanh()
    return [Expected(out, 64 * F32 * out.abs())]


def _eager_scale(x: Tensor, factor: float = 1.0, softcap: float | None = None) -> Tensor:
    return x * factor if softcap is None else softcap * (x * (factor / softcap)).tanh()


def _sigmoid_gate_inputs(s: Samples, *shape: int) -> Arguments:
    return s.rows(*shape, gate=s.normal(*shape, deviation=3))


def sigmoid_gate(x: Tensor, gate: Tensor) -> Results:
    return [Expected(x.double() * gate.double().sigmoid(), 8 * F32 * x.double().abs())]


def activate(gate: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """With its slack. Each is gate * p, for a probability p that is right to 8 roundings."""
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    value = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate=approximate)
    return value, 8 * F32 * gate.abs()


def factors_of(both: Tensor, activation: str) -> tuple[Tensor, Tensor, Tensor]:
    """The activated gate, its slack, and what multiplies it."""
    gate, up = both.tensor_split(2, dim=-1)
    if activation != "clamped_swiglu":
        return *activate(gate, activation), up
    value, slack = activate(1.702 * gate.clamp(max=7), "silu")
    return value / 1.702, slack / 1.702, up.clamp(-7, 7) + 1


def act_and_mul(x: Tensor, activation: str) -> Results:
    value, slack, up = factors_of(x.double(), activation)
    return [Expected(value * up, slack * up.abs())]


def eager_act_and_mul(x: Tensor, activation: str = "silu") -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    if activation == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


def _gated(activation: str, cases: list[Case], cpu_rows: list[Case], gpu_rows: list[Case]) -> Spec:
    reference = partial(act_and_mul, activation=activation)
    peer = partial(eager_act_and_mul, activation=activation)
    return Spec(
        f"{activation}_and_mul", Samples.rows, reference, cases, eager(peer), cpu_rows, gpu_rows
    )


SPECS = [
    Spec(
        "copy",
        inputs=Samples.rows,
        reference=copy,
        cases=ROWS,
        peers=eager(lambda x: x.clone()),
        cpu_rows=[Case(512, 4096)],
        gpu_rows=[Case(16384, 4096)],
    ),
    Spec(
        "gather_rows",
        inputs=_gather_rows_inputs,
        reference=gather_rows,
        cases=[Case(6, 11, 256), Case(70, 5, 33)],
        peers=eager(lambda x, indices: F.embedding(indices, x)),
        cpu_rows=[Case(512, 2048, 2048)],
        gpu_rows=[Case(16384, 65536, 2048)],
        bytes_moved=_gather_rows_bytes,
    ),
    Spec(
        "gather_columns",
        inputs=_gather_columns_inputs,
        reference=gather_columns,
        cases=[Case(6, 256, 200, per_token=True), Case(70, 33, 33)],
        peers=eager(lambda x, indices: x.index_select(1, indices)),
        cpu_rows=[Case(512, 4096, 4096)],
        gpu_rows=[Case(16384, 4096, 4096)],
    ),
    Spec(
        "vector_add",
        inputs=_vector_add_inputs,
        reference=vector_add,
        cases=[*ROWS, Case(7)],
        peers=eager(lambda a, b: a + b),
        cpu_rows=[Case(512, 4096)],
        gpu_rows=[Case(16384, 4096)],
    ),
    Spec(
        "relu",
        inputs=Samples.rows,
        reference=relu,
        cases=[*ROWS, Case(7, 33, negative_slope=0.1)],
        peers=eager(lambda x: x.relu()),
        cpu_rows=[Case(512, 4096)],
        gpu_rows=[Case(16384, 4096)],
    ),
    Spec(
        "scale",
        inputs=Samples.rows,
        reference=scale,
        cases=[
            Case(6, 256, factor=20.0, softcap=30.0),
            Case(2, 3, 102, factor=-59.75),
            Case(3, 4096, factor=300.0, softcap=2.0),
        ],
        peers=eager(_eager_scale),
        cpu_rows=[Case(512, 4096, softcap=30.0)],
        gpu_rows=[Case(16384, 4096, softcap=30.0)],
    ),
    Spec(
        "sigmoid_gate",
        inputs=_sigmoid_gate_inputs,
        reference=sigmoid_gate,
        cases=ROWS[:3],
        peers=eager(lambda x, gate: x * gate.sigmoid()),
        cpu_rows=[Case(512, 4096)],
        gpu_rows=[Case(16384, 4096)],
    ),
    Spec(
        "act_and_mul",
        inputs=Samples.rows,
        reference=act_and_mul,
        cases=[Case(6, 256, activation=name) for name in get_args(Activation)],
        peers=eager(eager_act_and_mul),
        cpu_rows=[Case(4096, 1024, activation="silu")],
        gpu_rows=[Case(131072, 1024, activation="silu")],
    ),
    _gated("silu", [*ROWS, Case(3, 6840)], [Case(200, 9472)], [Case(200, 9472), Case(16384, 9472)]),
    _gated("gelu", ROWS[:3], [Case(512, 9472)], [Case(16384, 9472)]),
    _gated("gelu_tanh", ROWS[:3], [Case(512, 9472)], [Case(16384, 9472)]),
]
