"""The table of operators, and for each the calls that reach all of its kernels and options."""

from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor

import opforge
from opforge._checks import reference
from opforge._checks.compare import Results, compare
from opforge._checks.samples import Arguments, Samples


class Case:
    """Sizes and options for the method of `Samples` that is named after an operator."""

    def __init__(self, *sizes: int, **options: Any) -> None:
        self.sizes, self.options = sizes, options

    def __str__(self) -> str:
        return "/".join([*map(str, self.sizes), *(f"{k}={v}" for k, v in self.options.items())])

    def arguments(self, op: str, samples: Samples) -> Arguments:
        made: Arguments = getattr(samples, op)(*self.sizes, **self.options)
        return made


_ROWS = [Case(6, 256), Case(2, 3, 102), Case(3, 4096), Case(300, 8), Case(2, 40000)]
_REDUCTIONS = [*_ROWS, Case(3, 70001), Case(5, 70, 9, dim=1)]

_ATTENTION = [
    Case(4, 7, 1, 128, 400, q_len=90, ragged=True, window=150, softcap=2.0, return_lse=True),
    Case(3, 16, 1, 256, 300, q_len=20, ragged=True, extras=True),
    Case(3, 3, 3, 80, 280, q_len=140, ragged=True, causal=False, window=77, extras=True),
    Case(3, 6, 2, 21, 70, q_len=30, ragged=True, causal=False, scale=-0.3),
    Case(4, 4, 2, 200, 200, q_len=40, ragged=True, e4m3=True, return_lse=True),
    Case(3, 6, 2, 200, 300, q_len=20, ragged=True, window=99, softcap=2.0, e4m3=True),
    Case(3, 5, 1, 96, 300, q_len=9, ragged=True, causal=False, window=50, extras=True),
    Case(1, 8, 2, 256, 300, q_len=170, return_lse=True),
]

# An operator's first case is small, starts with its number of rows or tokens, and has the optional
# tensors: the tests vary that one in every way.
CASES: dict[str, list[Case]] = {
    "copy": _ROWS,
    "gather_rows": [Case(6, 11, 256), Case(70, 5, 33)],
    "gather_columns": [Case(6, 256, 200, per_token=True), Case(70, 33, 33)],
    "vector_add": [*_ROWS, Case(7)],
    "relu": [*_ROWS, Case(7, 33, negative_slope=0.1)],
    "sigmoid_gate": _ROWS[:3],
    "reduce_sum": [*_REDUCTIONS, Case(300, 301, dim=None)],
    "reduce_max": [*_REDUCTIONS, Case(300, 301, dim=None)],
    "softmax": _REDUCTIONS,
    "rms_norm": [*_ROWS, Case(5, 8192, fp32_weight=True, weight_offset=1.0, eps=0.1)],
    "fused_add_rms_norm": [*_ROWS, Case(5, 576, weight_offset=1.0)],
    "residual_rms_norm": [Case(6, 256, with_bias=True), *_ROWS[1:], Case(5, 576, residual=None)],
    "gated_rms_norm": [*_ROWS, Case(4, 32, 128, fp32_weight=True)],
    "act_and_mul": [Case(6, 256, activation=name) for name in ("silu", "gelu", "gelu_tanh")],
    "silu_and_mul": [*_ROWS, Case(3, 6840)],
    "gelu_and_mul": _ROWS[:3],
    "gelu_tanh_and_mul": _ROWS[:3],
    "rotary_embedding": [
        Case(6, 4, 2, 128, rot=64),
        Case(33, 7, 1, 64, is_neox=False, fp32_table=False),
        Case(5, 3, 0, 50, rot=38, is_neox=False),
        Case(9, 4, 2, 256, rot=64, axes=3),
        Case(9, 4, 2, 24, axes=3, is_neox=False),
    ],
    "reshape_paged_cache": [
        Case(6, 2, 64),
        Case(40, 3, 128, e4m3=True),
        Case(40, 3, 21, block_size=5, e4m3=True),
        Case(19, 1, 20, block_size=1, value=None, value_cache=None),
    ],
    "qk_norm_rope_cache": [
        Case(6, 4, 2, 128, rot=64),
        Case(19, 4, 2, 256, rot=64, axes=3, weight_offset=1.0, e4m3=True),
        Case(33, 7, 1, 64, is_neox=False, fp32_table=False, q_weight=None),
        Case(5, 3, 3, 50, rot=38, is_neox=False, k_weight=None, e4m3=True),
        Case(5, 2, 1, 600, rot=62, eps=0.1),
        Case(9, 2, 1, 512, fp32_table=False),
        Case(701, 7, 1, 32, rot=16),
    ],
    "block_copy": [Case(6, 2, 4, 2, 32), Case(3, 1, 5, 3, value_caches=None), Case(2, 180, 8)],
    "quantize_fp8": [*_ROWS[:3], Case(5, 200)],
    "linear": [
        Case(6, 72, 256, with_bias=True),
        Case(1, 1000, 2056),
        Case(16, 130, 520),
        Case(31, 33, 35, with_bias=True),
        Case(1, 300, 1024, kind="fp8"),
        Case(20, 130, 336, kind="fp8r", with_bias=True),
        Case(700, 1000, 400, kind="fp8r", with_bias=True),
        Case(17, 33, 135, kind="fp8a"),
        Case(3, 130, 512, kind="int4/32", with_bias=True),
        Case(600, 1030, 352, kind="int4"),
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
        Case(1000, 4090, 1168, kind="fp8a", with_bias=True),
    ],
    "norm_linear": [
        Case(6, 72, 256, with_bias=True),
        Case(1, 2300, 2040, weight_offset=1.0),
        Case(1, 257, 4096, with_bias=True, residual=None, eps=0.1),
        Case(1, 130, 576, kind="fp8"),
        Case(1, 130, 512, kind="int4"),
        Case(31, 33, 35, with_bias=True),
    ],
    "batched_gemm": [
        Case(6, 5, 24, 64),
        Case(3, 70, 33, 45),
        Case(2, 5, 33, 64),
        Case(2, 300, 200, 136),
        Case(9, 270, 520, 136, transposed=True),
    ],
    "group_gemm": [
        Case(6, 3, 40, 64, scatter=True),
        Case(90, 300, 33, 45, spare=3),
        Case(1500, 9, 520, 272, scatter=True, spare=3, kind="fp8a"),
        Case(40, 5, 72, 192, kind="int4/96"),
        Case(500, 16, 1032, 136, scatter=True, spare=20),
        Case(5000, 19, 776, 72, spare=1),
    ],
    "moe_topk": [
        Case(6, 64, 4, with_bias=True),
        Case(70, 256, 8),
        Case(9, 1024, 40, renormalize=False),
        Case(9, 7, 7, scoring="sigmoid", renormalize=False, scale=2.5),
        Case(33, 256, 8, scoring="sigmoid", with_bias=True, num_groups=8, top_groups=4),
        Case(33, 160, 6, num_groups=8, top_groups=3),
    ],
    "moe_compute_index": [Case(6, 8, 2), Case(700, 256, 8), Case(9000, 1500, 10)],
    "moe_expand": [Case(6, 2, 256), Case(33, 3, 51)],
    "moe_combine": [Case(6, 2, 256), Case(33, 10, 51)],
    "fused_moe": [
        Case(6, 4, 2, 64, 32, shared_width=24),
        Case(1, 16, 8, 520, 136, shared_width=264, activation="gelu"),
        Case(3, 64, 4, 128, 64, expert_offset=20),
        Case(37, 5, 3, 45, 19, shared_width=7, activation="gelu_tanh"),
        Case(1, 4, 3, 256, 256, shared_width=256, kind="fp8", shared_kind="fp8r"),
        Case(2, 24, 3, 96, 160, kind="int4/64"),
        Case(1, 4, 2, 160, 96, shared_width=48, kind="int4"),
        Case(9, 4, 2, 160, 96, shared_width=48, kind="int4", shared_kind="fp8"),
        Case(900, 8, 2, 400, 336, shared_width=128, kind="fp8a", shared_kind="fp8"),
        Case(500, 4, 2, 656, 192, shared_width=144, kind="fp8a", shared_kind="fp8r"),
        Case(1500, 64, 2, 272, 448, kind="fp8a", activation="gelu"),
        Case(300, 40, 2, 544, 288, kind="int4"),
        Case(200, 32, 4, 264, 520, expert_offset=3, activation="gelu"),
        Case(1100, 16, 4, 200, 392, shared_width=136, activation="gelu_tanh"),
        Case(600, 3, 2, 72, 2056),
    ],
    "routed_moe": [
        Case(6, 4, 2, 64, 32, shared_width=24, elsewhere=46),
        Case(1, 16, 8, 520, 136, shared_width=264, activation="gelu", renormalize=False),
        Case(3, 300, 10, 64, 32, expert_offset=100, elsewhere=212),
        Case(37, 5, 3, 45, 19, shared_width=7, renormalize=False),
    ],
    "paged_attention": [
        Case(6, 4, 2, 64, 40, q_len=12, ragged=True, extras=True, return_lse=True),
        *_ATTENTION,
        Case(3, 8, 2, 128, 700),
        Case(5, 40, 2, 256, 300, ragged=True, block_size=5, window=100, return_lse=True),
        Case(5, 40, 2, 256, 300, ragged=True, block_size=5, window=200, return_lse=True),
        Case(37, 6, 2, 128, 150, ragged=True, extras=True),
        Case(37, 6, 2, 128, 250, ragged=True, extras=True),
        Case(1, 2, 2, 64, 500, q_len=300, block_size=24),
        Case(2, 4, 2, 128, 600, q_len=200, block_size=256, e4m3=True),
        Case(2, 8, 2, 128, 600, q_len=150),
    ],
    "varlen_attention": [
        Case(6, 4, 2, 64, 40, q_len=12, ragged=True, extras=True, return_lse=True),
        *_ATTENTION,
        Case(2, 8, 2, 128, 600, q_len=150),
    ],
    "merge_attention_states": [Case(6, 4, 64), Case(33, 3, 21)],
    "causal_conv1d": [
        Case(6, 5, 64, ragged=True),
        Case(7, 1, 600, ragged=True, transposed=True),
        Case(7, 19, 51, width=3, ragged=True, activation=None),
        Case(3, 1, 2100, width=2),
        Case(2, 70, 1024),
    ],
    "gdn_gating": [Case(6, 32), Case(2, 70, 5)],
    "gated_delta_rule": [
        Case(6, 10, 1, 2, 16, 24, ragged=True),
        Case(5, 1, 2, 4, 128, 128, ragged=True),
        Case(3, 1, 1, 3, 200, 36, transposed=True),
        Case(4, 6, 2, 2, 21, 150, ragged=True, transposed=True, scale=-0.3),
        Case(5, 12, 4, 20, 72, 200, ragged=True, transposed=True, normalize_qk=False),
        Case(1, 260, 1, 2, 128, 128),
    ],
    "gated_deltanet": [
        Case(6, 1, 1, 2, 128, 128, ragged=True),
        Case(2, 1, 2, 8, 128, 128, transposed=True),
        Case(2, 1, 3, 3, 128, 128),
        Case(4, 10, 2, 6, 16, 24, ragged=True, width=3, eps=0.1),
    ],
    "sample": [
        Case(6, 300, per_row=True),
        Case(60, 5001, per_row=True),
        Case(9, 1, top_p=0.5),
        Case(2, 270000, top_k=2000, top_p=0.9, temperature=0.7),
    ],
}

# The arguments that an operator changes. Those in place return nothing.
IN_PLACE = {
    "fused_add_rms_norm": ("x", "residual"),
    "rotary_embedding": ("query", "key"),
    "reshape_paged_cache": ("key_cache", "value_cache"),
    "block_copy": ("key_caches", "value_caches"),
}
CHANGED = {
    **IN_PLACE,
    "qk_norm_rope_cache": ("key_cache", "value_cache"),
    "causal_conv1d": ("state",),
    "gated_delta_rule": ("state",),
    "gated_deltanet": ("conv_state", "state"),
}


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value):
        yield from tensors_in(vars(value))
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def run(op: str, arguments: Arguments) -> list[Tensor]:
    """Call an operator, and return the tensors that it returned or changed."""
    returned = getattr(opforge, op)(**arguments)
    return list(tensors_in([returned, [arguments[name] for name in CHANGED.get(op, ())]]))


def expect(op: str, arguments: Arguments) -> Results:
    results: Results = getattr(reference, op)(**arguments)
    return results


def verify(op: str, arguments: Arguments) -> float:
    """Return the worst error of one call as a share of its bound, or raise `Mismatch`."""
    expected = expect(op, arguments)
    return max(compare(*pair) for pair in zip(run(op, arguments), expected, strict=True))
