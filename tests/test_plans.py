"""A call's plan can be seen and forced, and every plan on offer gives right results."""

import os
import subprocess
import sys
import threading

import pytest
import torch

import opforge
from conftest import CPU
from helpers import CASES, GuardBands, assert_same_bits, cloned, offered_plans, sample, stale_memory
from opforge import _cli
from opforge._bench import plans
from opforge._checks.compare import compare
from opforge._checks.run import expect, run
from opforge._checks.spec import Case

CHOOSING = [
    *(
        "linear",
        "norm_linear",
        "norm_gated_linear",
        "batched_gemm",
        "group_gemm",
        "fused_moe",
        "routed_moe",
    ),
    *(
        "paged_attention",
        "varlen_attention",
        "mla_attention",
        "qk_norm_rope_attention",
        "gated_delta_rule",
        "gated_deltanet",
    ),
]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "case"), [(op, case) for op in CHOOSING for case in CASES[op]], ids=str
)
def test_every_plan_is_right(op, case):
    arguments = sample(op, torch.device("cuda"), case)
    expected, preferred = expect(op, arguments), run(op, cloned(arguments))
    chosen, others = opforge.last_plan(), opforge.other_plans()
    with opforge.override(plan=chosen):
        assert_same_bits(run(op, cloned(arguments)), preferred)
    for plan in others:
        with opforge.override(plan=plan):
            results = run(op, cloned(arguments))
        assert plan in opforge.last_plan().split()
        for pair in zip(results, expected, strict=True):
            compare(*pair)


@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("linear", Case(250, 48, 136)),
        ("linear", Case(700, 2000, 1032)),
        ("linear", Case(5000, 1800, 72)),
        ("batched_gemm", Case(3, 380, 400, 200, transposed=True)),
    ],
    ids=str,
)
def test_multicasting_weights_changes_no_bit(op, case, hopper):
    arguments = sample(op, hopper, case)
    with opforge.override(batch_invariant=True):
        wanted = run(op, arguments)
    paired = [plan for plan in opforge.other_plans() if plan.endswith("/multicast2w")]
    assert paired
    for plan in paired:
        with opforge.override(plan=plan), stale_memory():
            assert_same_bits(run(op, arguments), wanted)


@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("linear", Case(70, 40, 128, kind="fp8a")),
        ("linear", Case(250, 1000, 4496, kind="fp8a", with_bias=True)),
        ("linear", Case(900, 2003, 384, kind="fp8a")),
        ("norm_gated_linear", Case(330, 1216, 2176, kind="fp8a")),
    ],
    ids=str,
)
def test_the_width_of_an_fp8_tile_changes_no_bit(op, case, hopper):
    arguments = sample(op, hopper, case)
    run(op, arguments)
    plans = offered_plans()

    def results_with(width):
        plan = next(plan for plan in plans if f"gemm_fp8_sm90/tile{width}x" in plan)
        with opforge.override(plan=plan), stale_memory():
            return run(op, arguments)

    wanted = results_with(256)
    for width in (32, 64, 128):
        assert_same_bits(results_with(width), wanted)


@pytest.mark.parametrize("case", CASES["linear"], ids=str)
def test_float32_results_are_the_sums_before_their_rounding(case, device):
    arguments = sample("linear", device, case)
    [expected], [rounded] = expect("linear", arguments), run("linear", arguments)
    for plan in [opforge.last_plan(), *opforge.other_plans()]:
        bands = GuardBands(3)
        with opforge.override(plan=plan):
            out = opforge.linear(**arguments, out=bands(rounded.float() * torch.nan))
            assert_same_bits(out.to(rounded.dtype), opforge.linear(**arguments))
        compare(out, expected)
        bands.assert_intact()
    assert opforge.linear(**arguments, out_dtype=torch.float32).dtype == torch.float32


@pytest.mark.parametrize(
    ("op", "plan"),
    [
        ("rms_norm", ""),
        ("norm_linear", "gemm=gemm_cpu norm_linear=unfused"),
        ("gated_deltanet", "delta_rule=recurrent deltanet=unfused"),
        ("paged_attention", "attention=portable"),
        (
            "routed_moe",
            "moe=sorted w13=gemm_cpu w2=gemm_cpu shared_w13=gemm_cpu shared_w2=gemm_cpu",
        ),
    ],
)
def test_the_plan_is_that_of_the_latest_call_with_its_parts(op, plan):
    run("group_gemm", sample("group_gemm", CPU))
    run(op, sample(op, CPU))
    assert (opforge.last_plan(), opforge.other_plans()) == (plan, [])


@pytest.mark.parametrize("op", ["linear", "norm_linear"])
def test_an_option_that_cannot_run_is_refused_before_any_writing(op):
    arguments = sample(op, CPU)
    outs = [torch.full_like(result, 7) for result in run(op, arguments)]
    message = f"{op}: the forced plan's gemm must be one of gemm_cpu, got 'gemm_sm80'"
    with opforge.override(plan="gemm=gemm_sm80"), pytest.raises(ValueError, match=message):
        getattr(opforge, op)(**arguments, out=tuple(outs) if len(outs) > 1 else outs[0])
    assert all((out == 7).all() for out in outs)


@pytest.mark.parametrize("plan", ["tile=64", "gemm", "gemm=", "=x", "moe=direct moe=sorted"])
def test_a_malformed_plan_is_refused_and_changes_nothing(plan):
    before = opforge._runtime.current_settings()
    refusal = pytest.raises(ValueError, match="plan must have at most one CHOICE=OPTION")
    with refusal, opforge.override(plan=plan, debug=True):
        pass
    assert opforge._runtime.current_settings() == before


def test_a_forced_plan_binds_only_its_thread_and_its_choices():
    arguments, results = sample("linear", CPU), []
    with opforge.override(plan=" gemm=gemm_sm80\tmoe=direct "):
        run("rms_norm", sample("rms_norm", CPU))
        thread = threading.Thread(target=lambda: results.extend(run("linear", arguments)))
        thread.start()
        thread.join()
    assert_same_bits(results, run("linear", arguments))


@pytest.mark.slow
def test_the_variable_forces_a_plan():
    command = [sys.executable, "-m", "opforge", "check", "--op", "linear", "--device", "cpu"]
    env = {**os.environ, "OPFORGE_PLAN": "gemm=fastest"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 2 and "gemm_cpu, got 'fastest'" in result.stderr


def test_bench_times_every_plan(best, capsys):
    row = ["--row", "linear/16/2048/4096", "--device", best.type]
    assert _cli.main(["bench", "--every-plan", *row]) == 0
    assert "gemm=gemm_" in capsys.readouterr().out
    assert _cli.main(["bench", "--every-plan", "--plot"]) == 2


def test_the_table_names_a_faster_plan():
    contest = plans.Contest("row", "gemm=a", {"gemm=a": 6.0, "gemm=b": 4.0, "gemm=c": 5.0}, {})
    cells = [next(column.cells) for column in plans.table([contest]).columns]
    assert cells == ["row", "3", "6.0", "1.50x", "gemm=a", "gemm=b"]
