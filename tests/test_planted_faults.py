"""Each operator's check must fail when the operator is made wrong."""

from dataclasses import replace

import pytest
import torch

import opforge
import tensor_cores
from helpers import CASES, cloned, sample
from opforge import _cli
from opforge._checks.compare import Mismatch, compare
from opforge._checks.run import expect, run
from opforge._checks.samples import Samples
from opforge._checks.spec import Case
from opforge._specs import gemm

CPU = torch.device("cpu")
BY_HEAD = [
    "rotary_embedding",
    "qk_norm_rope_cache",
    "paged_attention",
    "varlen_attention",
    "mla_attention",
    "qk_norm_rope_attention",
    "merge_attention_states",
    "gated_delta_rule",
    "gated_deltanet",
]
QUANTISED = [
    pytest.param(op, case, id=f"{op}/{case}")
    for op, cases in CASES.items()
    for case in cases
    if "kind" in case.options
]


def assert_noticed(outputs, expected):
    with pytest.raises(Mismatch):
        for actual, wanted in zip(outputs, expected, strict=True):
            compare(actual, wanted)


def right_results(op, count=4):
    """For the first cases: what they should give, and what they do."""
    for case in CASES[op][:count]:
        arguments = sample(op, CPU, case)
        yield expect(op, arguments), run(op, arguments)


@pytest.mark.parametrize("op", [op for op in CASES if op not in ("moe_compute_index", "sample")])
def test_a_result_that_is_5_percent_too_large(op):
    # The bound of a fused decode step allows for its three inputs' roundings, and is just wider.
    for expected, outputs in list(right_results(op))[2 * (op == "gated_deltanet") :]:
        for actual, wanted in zip(outputs, expected, strict=True):
            if actual.is_floating_point():
                assert_noticed([(actual.float() * 1.05).to(actual.dtype)], [wanted])


@pytest.mark.parametrize("op", CASES)
def test_a_last_row_that_is_not_written(op):
    for expected, (first, *_) in right_results(op, 2):
        rows = first.view(len(first), -1)
        rows[rows.float().any(1).nonzero()[-1]] = 0
        assert_noticed([first], expected[:1])


@pytest.mark.parametrize("op", BY_HEAD)
def test_two_swapped_heads(op):
    for case, (expected, (first, *_)) in zip(CASES[op], right_results(op), strict=False):
        count = case.sizes[3 if op == "gated_deltanet" else 1]
        heads = first.unflatten(1, (count, -1)) if first.ndim == 2 else first
        heads[:, [0, 1]] = heads[:, [1, 0]]
        assert_noticed([first], expected[:1])


@pytest.mark.parametrize("e4m3", [False, True])
@pytest.mark.parametrize("length", [40, 700, 4096])
def test_a_dropped_key(length, e4m3):
    arguments = sample("paged_attention", CPU, Case(3, 16, 2, 128, length, e4m3=e4m3))
    short = {**arguments, "seq_lens": arguments["seq_lens"] - torch.tensor([0, 1, 0]).int()}
    assert_noticed(run("paged_attention", short), expect("paged_attention", arguments))

    arguments = sample("varlen_attention", CPU, Case(1, 16, 2, 128, length, q_len=9, e4m3=e4m3))
    late = {**arguments, "kv_starts": torch.ones(1, dtype=torch.int32)}
    assert_noticed(run("varlen_attention", late), expect("varlen_attention", arguments))


@pytest.mark.parametrize("repeats_a_block", [False, True])
def test_mlas_bound_allows_rounded_weights_and_no_lost_keys(repeats_a_block):
    """Rounded as tensor cores take them. Where keys recur, so do the errors of their weights."""
    a = sample("mla_attention", CPU, Case(32, 16, 304, 64, value_dim=64))
    if repeats_a_block:
        a["cache"] = a["cache"][:1].expand_as(a["cache"])
    keys = a["cache"][a["block_table"].long()].flatten(1, 2).double()
    scores = a["q"].double() @ keys.mT * a["scale"]

    def attend(weights):
        return [(weights.bfloat16().double() @ keys / weights.sum(-1, keepdim=True)).bfloat16()]

    weights, expected = (scores - scores.amax(-1, True)).exp(), expect("mla_attention", a)
    compare(attend(weights)[0], expected[0])
    assert_noticed(attend(weights * (torch.arange(304) % 16 > 0)), expected)


@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
def test_a_caches_scale_that_is_5_percent_off(name):
    for op in (
        "paged_attention",
        "varlen_attention",
        "reshape_paged_cache",
        "qk_norm_rope_cache",
        "qk_norm_rope_attention",
    ):
        arguments = sample(op, CPU, next(case for case in CASES[op] if "e4m3" in case.options))
        expected = expect(op, arguments)
        assert_noticed(run(op, {**arguments, name: arguments[name] * 1.05}), expected)


def test_a_dropped_token_of_a_recurrence():
    for case in CASES["gated_delta_rule"]:
        arguments = sample("gated_delta_rule", CPU, case)
        expected = expect("gated_delta_rule", arguments)
        arguments["beta"][len(arguments["beta"]) // 2] = 0
        assert_noticed(run("gated_delta_rule", arguments), expected)


def scaled(weight, factor):
    if isinstance(weight, opforge.Fp8Weight):
        return replace(weight, scale=weight.scale.float() * factor)
    if isinstance(weight, opforge.Fp4Weight):  # As NVFP4, which holds MXFP4's scales too.
        factors = weight._factors()
        overall = factors.amax(-1) / 256
        if weight._scale.dtype != torch.uint8:
            overall = weight._scale[..., 0].view(torch.float32)
        scales = (factors / overall[..., None]).to(torch.float8_e4m3fn)
        return replace(
            opforge.Fp4Weight.from_nvfp4(weight._data, scales, overall * factor), _data=weight._data
        )
    words = weight._scale.view(torch.int32)
    larger = (weight._scale * factor).view(torch.int32) & ~15 | words & 15
    return replace(weight, _scale=larger.view(torch.float32))


def without_the_least_expert(arguments):
    """Of the last token."""
    weights = arguments["topk_weights"].clone()
    weights[-1, -1] = 0
    return {**arguments, "topk_weights": weights}


@pytest.mark.parametrize(("op", "case"), QUANTISED)
def test_scales_that_are_5_percent_off(op, case, best):
    arguments = sample(op, best, case)
    expected = expect(op, arguments)
    for name in arguments.keys() & {"weight", "w13", "w2"}:
        wrong = {**cloned(arguments), name: scaled(arguments[name], 1.05)}
        assert_noticed(run(op, wrong), expected)


def test_a_dropped_expert(best):
    for case in CASES["fused_moe"]:
        arguments = sample("fused_moe", best, case)
        expected, ids = expect("fused_moe", arguments), arguments["topk_ids"]
        places = arguments["expert_map"][ids] if "expert_map" in arguments else ids
        last = ids[places >= arguments.get("expert_offset", 0)][-1]
        wrong = {**arguments, "topk_ids": ids.masked_fill(ids == last, -1)}
        assert_noticed(run("fused_moe", wrong), expected)


def test_the_command_reports_it(monkeypatch, capsys):
    right = opforge.fused_moe

    def wrong(x, w13, **others):
        return right(x, w13, **others) * (1 if isinstance(w13, torch.Tensor) else 1.05)

    monkeypatch.setattr(opforge, "fused_moe", wrong)
    assert _cli.main(["check", "--op", "fused_moe", "--dtype", "bfloat16", "--device", "cpu"]) == 1
    printed = capsys.readouterr().out
    for case in CASES["fused_moe"]:
        assert (f"WRONG fused_moe/{case}," in printed) == ("kind" in case.options)


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(gemm, "has_tensor_cores", lambda x: True)


WAYS = [
    ("fp8a", tensor_cores.in_fp8),
    ("fp8a", tensor_cores.in_16_bits),
    ("fp8r", tensor_cores.in_16_bits),
    ("int4", tensor_cores.in_16_bits),
]


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("kind", "multiply"), WAYS)
def test_the_gpus_bounds_for_a_product(kind, multiply, half):
    arguments = sample("linear", CPU, Case(70, 256, 1152, kind=kind), half)
    x, weight, expected = arguments["x"], arguments["weight"], expect("linear", arguments)
    compare(multiply(x, weight, half).to(half), *expected)
    one_block = torch.tensor([1.05] + [1] * 8)
    for factor in (1.01, one_block):
        assert_noticed([multiply(x, scaled(weight, factor), half).to(half)], expected)


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize(("kind", "multiply"), WAYS)
def test_the_gpus_bounds_for_experts_of_qwens_shape(kind, multiply):
    arguments = sample("fused_moe", CPU, Case(4, 8, 8, 2048, 512, kind=kind))
    arguments |= Samples(CPU, torch.bfloat16).routing(4, 256, 8)
    arguments["topk_ids"] = torch.arange(8).expand(4, 8)
    expected = expect("fused_moe", arguments)
    right = tensor_cores.fused_moe(multiply, **arguments)
    compare(right, *expected)
    assert_noticed([right * 1.05], expected)
    assert_noticed([right / 1.05], expected)
    dropped = tensor_cores.fused_moe(multiply, **without_the_least_expert(arguments))
    assert_noticed([dropped], expected)
    if multiply is tensor_cores.in_fp8:
        fused = tensor_cores.fused_moe(multiply, **arguments, rounds_activations=False)
        compare(fused, *expected)
