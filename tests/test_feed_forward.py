"""fused_feed_forward's persistent kernel, which runs only under a forced plan."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opforge
from conftest import CPU, GPU, on_variant
from helpers import (
    CASES,
    GuardBands,
    assert_refused,
    assert_right,
    assert_same_bits,
    mapped,
    poisoned,
    sample,
    stale_memory,
    with_out,
)
from opforge._checks.run import run
from opforge._checks.spec import Case
from tiny_models import FAMILIES, generate_with_logits, load, prompts_of, saved

OP = "fused_feed_forward"
PERSISTENT = [
    *CASES[OP][:6],
    Case(16, 1024, 256, 4104, 128, experts=(64, 10, 128), kind="fp8r"),
    Case(4, 2048, 4096, 12288, 512, experts=(32, 8, 512), extra=64, kind="fp8"),
    Case(5, 4096, 4096, 6144, 3072, with_bias=True),
]
every_case = pytest.mark.parametrize("case", PERSISTENT, ids=str)


@pytest.fixture(params=[pytest.param("sm90", marks=pytest.mark.gpu)])
def persistent(request):
    for device in on_variant(request.param):
        with opforge.override(plan="feed_forward=persistent"):
            yield device


@every_case
def test_it_is_right_inside_poisoned_memory(case, persistent):
    bands, arguments = GuardBands(16), sample(OP, persistent, case)
    with stale_memory():
        assert_right(OP, mapped(with_out(OP, arguments), bands))
    assert opforge.last_kernels() == ["feed_forward_sm90"]
    bands.assert_intact()


@every_case
def test_it_is_within_a_few_roundings_of_the_separate_operators(case, persistent):
    arguments = sample(OP, persistent, case)
    with opforge.override(plan="feed_forward=unfused"):
        wanted = run(OP, arguments)
    for ours, theirs in zip(run(OP, arguments), wanted, strict=True):
        assert (ours.float() - theirs.float()).norm() < 2**-7 * theirs.float().norm()


@pytest.mark.parametrize("case", [case for case in PERSISTENT if case.sizes[0] > 1], ids=str)
@pytest.mark.parametrize("name", ["x", "residual"])
def test_a_token_with_the_bits_of_an_unwritten_value_spoils_only_itself(case, name, persistent):
    arguments = sample(OP, persistent, case)
    wanted = run(OP, arguments)
    poisoned(arguments[name][0])
    for ours, theirs in zip(run(OP, arguments), wanted, strict=True):
        assert ours[0].isnan().all()
        assert_same_bits(ours[1:], theirs[1:])


@pytest.mark.parametrize("size", [2.0**-20, 2.0**40])
def test_small_and_large_values_meet_fp8_weights(size, persistent):
    arguments = {**sample(OP, persistent, CASES[OP][3]), "eps": 0.0}
    arguments["x"] *= size
    arguments["residual"] *= size
    assert_right(OP, arguments)


@every_case
@pytest.mark.parametrize("constant_weights", [False, True])
def test_a_chain_repeats_its_bits(case, constant_weights, persistent):
    """Calls run ahead of each other, over one workspace and with inputs that come late."""
    arguments = sample(OP, persistent, case)

    def chain():
        stream = arguments["residual"]
        for _ in range(8):
            x = opforge.copy(arguments["x"], out=poisoned(torch.empty_like(arguments["x"])))
            for _ in range(2):
                out, stream = run(OP, {**arguments, "x": x, "residual": stream})
        return out, stream

    with opforge.override(dependent_launch=False):
        wanted = chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), opforge.override(constant_weights=constant_weights):
        results = chain()
    for _ in range(10):
        graph.replay()
        assert_same_bits(results, wanted)


def test_a_weight_written_by_the_preceding_kernel(persistent):
    arguments = sample(OP, persistent, PERSISTENT[-1])
    wanted, late = run(OP, arguments), torch.empty_like(arguments["out_proj"])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        opforge.copy(arguments["out_proj"], out=poisoned(late))
        results = run(OP, {**arguments, "out_proj": late})
    graph.replay()
    assert_same_bits(results, wanted)


def test_two_streams_do_not_wait_for_each_others_sms(persistent):
    arguments = sample(OP, persistent, PERSISTENT[-1])
    wanted = run(OP, arguments)
    torch.cuda.synchronize()

    def on_own_stream(_):
        settings = opforge.override(plan="feed_forward=persistent", constant_weights=True)
        with torch.cuda.stream(torch.cuda.Stream(GPU)), settings:
            results = [run(OP, arguments) for _ in range(300)][-1]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(2) as pool:
        assert_same_bits(list(pool.map(on_own_stream, range(2))), [wanted] * 2)


@pytest.mark.parametrize("quantize", [None, "fp8"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_moe_text"])
def test_a_model_on_it_gives_the_same_logits(family, quantize, persistent, tmp_path):
    """Every expert is chosen, so that none can flip."""
    widths = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
    sizes = dict.fromkeys(widths, 128) | {"num_experts_per_tok": 8, "linear_value_head_dim": 32}
    sizes = {key: size for key, size in sizes.items() if key in FAMILIES[family]}
    saved(tmp_path, family, **sizes, hidden_size=128, initializer_range=0.04)
    logits = []
    for plan in ("persistent", "unfused"):
        llm = load(tmp_path, persistent, dtype="bfloat16", quantize=quantize)
        with opforge.override(plan=f"feed_forward={plan}"):
            logits.append(
                torch.cat(generate_with_logits(llm, prompts_of(5, 1, 2), max_new_tokens=1)[1])
            )
    assert 0 < (logits[0] - logits[1]).norm() < 2**-4 * logits[1].norm()


def test_a_network_must_be_whole():
    arguments = sample(OP, CPU)
    routed = arguments["routed"]
    assert_refused(OP, {**arguments, "dense": None, "routed": None}, "dense or routed must be")
    assert_refused(OP, {**arguments, "dense": None}, r"router must have shape \[6, 128\], got \[7,")
    assert_refused(OP, {**arguments, "routed": routed._replace(top_k=7)}, "from 1 to 6, got 7")
