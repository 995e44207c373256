"""Every operator against float64, and the comparison itself."""

from copy import deepcopy

import pytest
import torch

import opforge
from helpers import CASES, every_op, sample
from opforge._checks.compare import Expected, Mismatch, compare
from opforge._checks.run import expect, run, verify
from opforge._native.c_api import OPERATORS


@every_op
def test_matches_float64(op, gpu, dtype):
    for case in CASES[op]:
        assert verify(op, sample(op, gpu, case, dtype)) <= 1


@every_op
def test_each_isa_matches_float64(op, dtype):
    """They share the inputs and the reference, which take far longer than the kernels."""
    cpu = torch.device("cpu")
    for case in CASES[op]:
        arguments = sample(op, cpu, case, dtype)
        expected = expect(op, arguments)
        for isa in opforge._runtime.variants(cpu):
            with opforge.override(isa=isa):
                outputs = run(op, deepcopy(arguments))  # A clone would lose a view's strides.
            for actual, wanted in zip(outputs, expected, strict=True):
                assert compare(actual, wanted) <= 1


def test_the_table_covers_every_operator():
    assert {*CASES, "pack_int4", "pack_fp4"} == set(OPERATORS)  # Those have files of their own.
    assert all(getattr(opforge, op).__doc__ and op in opforge.__all__ for op in CASES)


def test_the_cases_reach_every_product_kernel_of_a_tier(gpu):
    wanted = {
        "simt": {"gemm_stream_simt", "gemm_simt"},
        "sm80": {"gemm_stream_sm80", "gemm_sm80"},
        "sm90": {"gemm_stream_sm80", "gemm_sm90"},
    }
    tier = opforge._runtime.current_settings().tier
    for op in ("linear", "batched_gemm", "group_gemm", "fused_moe"):
        seen = set()
        for case in CASES[op]:
            run(op, sample(op, gpu, case))
            seen.update(opforge.last_kernels())
        assert wanted[tier] <= seen, op
        assert all(name.rpartition("_")[2] <= tier for name in seen)
    assert ("gemm_widening_sm90" in seen) == (tier == "sm90")
    assert ("moe_direct_sm80" in seen) == (tier != "simt")


@every_op
def test_one_wrong_element_is_noticed(op):
    arguments = sample(op, torch.device("cpu"), dtype=torch.float16)
    for expected, actual in zip(expect(op, arguments), run(op, arguments), strict=True):
        worst = actual.double().nan_to_num(neginf=0).abs().argmax()
        value, share = actual.view(-1)[worst].item(), 0.1 if actual.itemsize == 1 else 0.03
        actual.view(-1)[worst] = value * (1 - share) if actual.is_floating_point() else value + 1
        with pytest.raises(Mismatch, match=r"^1 of"):
            compare(actual, expected)


def test_an_unexpected_nan_is_noticed():
    with pytest.raises(Mismatch):
        compare(torch.tensor([torch.nan]), Expected(torch.tensor([1.0]).double(), 1e30))


def test_tf32_would_be_noticed():
    arguments = sample("linear", torch.device("cpu"), dtype=torch.float32)
    truncated = (arguments["x"].view(torch.int32) & ~0x1FFF).view(torch.float32)
    with pytest.raises(Mismatch):
        compare(run("linear", {**arguments, "x": truncated})[0], expect("linear", arguments)[0])
