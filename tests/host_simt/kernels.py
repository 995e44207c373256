"""The operator tests on simt kernels that run on the host. test_host_simt.py starts these."""

import math
import os
from pathlib import Path

import pytest
import torch

import opforge
from conftest import CPU
from helpers import CASES, GuardBands, assert_right, every_op, mapped, sample, with_out
from opforge import _runtime
from opforge._checks.compare import compare
from opforge._checks.run import expect
from opforge._checks.spec import Case
from opforge._native import c_api, ctypes_binding
from opforge._specs import SPECS
from test_formats import test_published_packings  # noqa: F401
from test_fp4 import test_published_fp4_packings  # noqa: F401
from test_layouts import (  # noqa: F401
    test_any_one_argument_off_by_one_element,
    test_no_rows,
)
from test_properties import test_the_sort_is_stable_and_drops_strangers, test_topk  # noqa: F401
from test_replay import Sequences
from test_sampling import test_any_row_with_ties  # noqa: F401
from test_values import (  # noqa: F401
    test_a_bad_router_row_still_gives_valid_ids,
    test_reductions_propagate_nan,
    test_ties_go_to_the_lower_id,
)

LIBRARY = c_api.load(Path(os.environ["HOST_SIMT_LIBRARY"]))


@pytest.fixture
def device(monkeypatch):
    """The CPU, whose tensors that library takes for those of its GPU."""
    monkeypatch.setattr(c_api, "library", LIBRARY)
    monkeypatch.setattr(ctypes_binding, "device_of", lambda _: c_api.Device(c_api.CUDA, 0))
    return CPU


@pytest.fixture
def every_kernel(device):
    return device


# Products beyond this would take minutes here. Smaller ones stand in for them.
MOST_OPERATIONS = 5e7
STAND_INS = {
    "linear": [Case(70, 130, 96, kind="int4")],
    "group_gemm": [Case(150, 3, 72, 136, scatter=True, spare=3, kind="fp8")],
    "fused_moe": [Case(70, 3, 2, 72, 40, shared_width=24)],
    "paged_attention": [Case(2, 4, 2, 128, 300, q_len=9, e4m3=True)],
}


def test_the_card_is_the_one_asked_for(device):
    card = _runtime.describe(torch.device("cuda"))
    assert (card.name, card.tier) == (os.environ["HOST_SIMT_CARD"], "simt")


@every_op
def test_matches_float64(op, device):
    kernels = set()
    for case in [*CASES[op], *STAND_INS.get(op, [])]:
        if op == "linear" and 2 * math.prod(case.sizes) >= MOST_OPERATIONS:
            continue  # Even their inputs take long.
        arguments = sample(op, device, case)
        expected = expect(op, arguments)
        if SPECS[op].operations(arguments, [e.value for e in expected]) < MOST_OPERATIONS:
            assert_right(op, arguments, expected)
            kernels.update(opforge.last_kernels())
    assert {name.rpartition("_")[2] for name in kernels} == {"simt"}
    if op in ("linear", "batched_gemm", "group_gemm", "fused_moe"):
        assert {"gemm_simt", "gemm_stream_simt"} <= kernels


@every_op
@pytest.mark.parametrize("margin", [16, 3])
def test_each_dtype_inside_poisoned_memory(op, device, dtype, margin):
    bands = GuardBands(margin)
    assert_right(op, mapped(with_out(op, sample(op, device, dtype=dtype)), bands))
    bands.assert_intact()


@pytest.mark.parametrize("kernel", ["gemm_simt", "gemm_stream_simt"])
@pytest.mark.parametrize("rows", [2, 40])
def test_either_gemm_can_be_forced(device, kernel, rows):
    with opforge.override(plan=f"gemm={kernel}"):
        assert_right("linear", sample("linear", device, Case(rows, 24, 40)))
    assert opforge.last_kernels() == [kernel] and len(opforge.other_plans()) == 1


def test_drafts_on_a_replay_buffer(device):
    sequences = Sequences(device, 2, 16, (1, 2, 128, 128), 3, 6, torch.bfloat16)
    compare(sequences.play(0, 3), expect("gated_deltanet", sequences.whole)[0])


def test_the_scan_has_the_bits_of_the_recurrent_kernel(device):
    a = sample("gated_delta_rule", device, Case(1, 35, 1, 1, 120, 40), torch.float32)
    a |= {"slots": None, "has_state": None}
    state = a["state"].clone()
    whole = opforge.gated_delta_rule(**a | {"state": state})
    assert opforge.last_kernels() == ["delta_scan_simt"]
    for t in range(35):
        one = {name: a[name][t : t + 1] for name in ("q", "k", "v", "g", "beta")}
        assert torch.equal(opforge.gated_delta_rule(**a | one | {"cu_seqlens": None})[0], whole[t])
    assert opforge.last_kernels() == ["delta_recurrent_simt"] and torch.equal(a["state"], state)
