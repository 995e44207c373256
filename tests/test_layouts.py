"""Every operator on views, at odd alignments, on empty inputs and at large sizes."""

import pytest
import torch

import opforge
from helpers import (
    CASES,
    GuardBands,
    assert_refused,
    assert_right,
    assert_same_bits,
    cloned,
    every_op,
    mapped,
    one_at_a_time,
    restrided,
    sample,
    stale_memory,
    with_out,
    with_rows,
    written,
)
from opforge._checks.compare import compare
from opforge._checks.run import run
from opforge._checks.samples import Samples
from opforge._checks.spec import Case, tensors_in
from opforge._specs import SPECS

PRODUCTS = ("linear", "batched_gemm", "group_gemm", "fused_moe")
STREAMING = (
    "gather_rows",
    "relu",
    "silu_and_mul",
    "softmax",
    "residual_rms_norm",
    "merge_attention_states",
)


def varied_cases(op, device):
    """The first case, and on a GPU a large one too where that takes other kernels."""
    large = (op in PRODUCTS or op.endswith(("_attention", "_rule"))) and device.type == "cuda"
    return [
        CASES[op][0],
        *([CASES[op][-2 if op in ("linear", "group_gemm", "fused_moe") else -1]] if large else []),
    ]


@every_op
@pytest.mark.parametrize("margin", [16, 3])
def test_views_inside_poisoned_memory(op, device, margin):
    for case in CASES[op]:
        bands = GuardBands(margin)
        assert_right(op, mapped(with_out(op, sample(op, device, case)), bands))
        bands.assert_intact()


@every_op
def test_any_one_argument_off_by_one_element(op, device):
    for case in varied_cases(op, device):
        arguments = with_out(op, sample(op, device, case))
        for _, shifted in one_at_a_time(arguments, lambda t: restrided(t, t.stride(), offset=1)):
            assert_right(op, shifted)


@every_op
def test_dimensions_of_size_one_with_odd_strides(op, device):
    def odd(t):
        return restrided(t, [77 if n == 1 else s for n, s in zip(t.shape, t.stride(), strict=True)])

    assert_right(op, mapped(with_out(op, sample(op, device, with_rows(op, 1))), odd))


@every_op
def test_last_stride_other_than_one(op, device):
    def spread(t):
        return restrided(t, [2 * s for s in t.stride()]) if t.ndim and t.shape[-1] > 1 else None

    for name, arguments in one_at_a_time(with_out(op, sample(op, device)), spread):
        is_conv_state = name == "conv_state" or (op, name) == ("causal_conv1d", "state")
        takes_any_strides = op in ("copy", "block_copy") or is_conv_state
        if name in written(op) and not takes_any_strides:
            assert_refused(op, arguments, rf"^{op}: \w+ must have stride 1 .* got 2")
        else:
            assert_right(op, arguments)


@every_op
def test_inputs_that_repeat_one_row(op, device):
    def repeated(t):
        return t[:1].expand_as(t) if t.ndim > 1 and len(t) > 1 and t.is_floating_point() else None

    for case in varied_cases(op, device):
        for name, arguments in one_at_a_time(sample(op, device, case), repeated):
            if name in written(op):
                assert_refused(op, arguments, "must not overlap itself")
            else:
                assert_right(op, arguments)


@pytest.mark.parametrize(
    "op", ["copy", "relu", "softmax", "reduce_sum", "gated_rms_norm", "silu_and_mul"]
)
def test_permuted_leading_dimensions(op, device):
    case = Case(2, 3, 4, 5, 64)
    arguments = sample(op, device, case)
    if op != "reduce_sum":  # Its output's last dimension would move.
        arguments = with_out(op, arguments)
    assert_right(
        op,
        mapped(arguments, lambda t: t.permute(2, 0, 3, 1, *range(4, t.ndim)) if t.ndim > 1 else t),
    )


def test_linear_with_leading_dimensions_that_do_not_merge(device):
    arguments = sample("linear", device)
    arguments["x"] = arguments["x"].view(2, 3, -1).transpose(0, 1)
    out = arguments["x"].new_empty(2, 3, len(arguments["weight"])).transpose(0, 1)
    assert_right("linear", {**arguments, "out": out})


@every_op
def test_no_rows(op, device):
    assert_right(op, sample(op, device, with_rows(op, 0)))


@every_op
def test_more_rows_than_a_grid_dimension_holds(op, device):
    # The block_copy reference is a loop, and 70,000 blocks of it add nothing on the CPU.
    if op == "gated_deltanet":
        pytest.skip("its heads are large; test_gdn.py has a large batch of its parts")
    is_slow = op in (*PRODUCTS, "routed_moe", "qk_norm_rope_cache", "gated_delta_rule", "sample")
    rows = 3000 if op == "block_copy" or (device.type == "cpu" and is_slow) else 70_000
    if op.endswith("_attention"):
        pytest.skip("test_attention.py has its own large batch")
    assert_right(op, sample(op, device, with_rows(op, rows)))


@every_op
def test_stale_memory_and_repetition_change_no_bit(op, device):
    for case in CASES[op]:
        arguments = sample(op, device, case)
        clean = run(op, cloned(arguments))
        with stale_memory():
            assert_same_bits(run(op, with_out(op, arguments)), clean)


@every_op
def test_the_number_of_threads_changes_no_bit(op):
    threads = torch.get_num_threads()
    try:
        for case in CASES[op]:
            arguments = sample(op, torch.device("cpu"), case, torch.float32)
            torch.set_num_threads(1)
            alone = run(op, cloned(arguments))
            torch.set_num_threads(3)
            assert_same_bits(run(op, arguments), alone)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("op", [op for op in CASES if SPECS[op].returns])
@pytest.mark.parametrize("shift", [0, 8])
def test_overlap_works_or_is_refused(op, device, shift):
    arguments = with_out(op, sample(op, device))
    for name in arguments.keys() - {"out"}:
        if not isinstance(arguments[name], torch.Tensor):
            continue
        trial = cloned(arguments)
        source, out = trial[name], next(tensors_in(trial["out"]))
        memory = torch.empty(source.nbytes + out.nbytes + shift, dtype=torch.uint8, device=device)
        trial[name] = memory[: source.nbytes].view(source.dtype).view(source.shape).copy_(source)
        inside = memory[shift : shift + out.nbytes].view(out.dtype).view(out.shape)
        trial["out"] = mapped(trial["out"], lambda t, a=out, b=inside: b if t is a else t)
        try:
            assert_right(op, trial)
        except ValueError as error:
            assert "must not overlap" in str(error)
            assert_same_bits(trial[name], source)


@pytest.mark.huge
@every_op
def test_offsets_past_32_bits(op, device):
    def far_apart(t):
        if t.ndim < 2 or len(t) < 2 or t.itemsize != 2:
            return None
        step = (2**31 // (len(t) - 1) // 64 + 1) * 64
        return restrided(t, [step, *t.stride()[1:]])

    for case in varied_cases(op, device):
        for _, arguments in one_at_a_time(with_out(op, sample(op, device, case)), far_apart):
            assert_right(op, arguments)


@pytest.mark.gpu
@pytest.mark.huge
def test_tensors_of_more_than_2_to_the_32_elements():
    x = torch.empty((1048641, 4096), dtype=torch.float16, device="cuda")
    weight, tail = torch.randn_like(x[0]), x[-100:].normal_().clone()
    opforge.rms_norm(x, weight, out=x)
    compare(x[-100:], SPECS["rms_norm"].reference(tail, weight)[0])
    x[-100:] = tail
    opforge.relu(x, out=x)
    compare(x[-100:], SPECS["relu"].reference(tail)[0])
    y, weights = x[-655360:], torch.rand((65536, 10), device="cuda")
    compare(
        opforge.moe_combine(y, weights)[-10:],
        SPECS["moe_combine"].reference(y[-100:], weights[-10:])[0],
    )


@pytest.mark.parametrize("width", [4096, 4099])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", STREAMING)
def test_outputs_large_enough_to_pass_the_caches_by(op, dtype, width):
    rows = 300 * torch.get_num_threads()
    sizes = {"silu_and_mul": (rows, 2 * width), "gather_rows": (rows, 50, width)}
    case = Case(*sizes.get(op, (rows, width)))
    assert_right(op, SPECS[op].arguments(case, Samples(torch.device("cpu"), dtype)))


@pytest.mark.parametrize("width", [4096, 4099])
@pytest.mark.parametrize("to", [torch.float32, torch.bfloat16], ids=str)
def test_copies_and_casts_large_enough_to_pass_the_caches_by(to, width):
    x = Samples(torch.device("cpu"), torch.float16).normal(300 * torch.get_num_threads(), width)
    assert torch.equal(opforge.copy(x), x)
    assert torch.equal(opforge.copy(x, out=torch.empty_like(x, dtype=to)), x.to(to))
