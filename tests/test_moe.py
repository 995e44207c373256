"""The MoE steps together, and routings that random ones never give."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opforge
from helpers import assert_right, assert_same_bits, sample, stale_memory
from opforge._checks.compare import Expected, compare, rounding_error
from opforge._checks.run import expect
from opforge._checks.spec import Case


@pytest.mark.parametrize("num_tokens", [1, 300])
def test_the_seven_steps_make_the_layer(num_tokens, device):
    layer = sample("fused_moe", device, Case(num_tokens, 16, 4, 128, 64), torch.float32)
    logits = sample("moe_topk", device, Case(num_tokens, 16, 4))["logits"]
    weights, ids = opforge.moe_topk(logits, 4)
    _, dst_to_src, counts = opforge.moe_compute_index(ids, 16)
    rows = opforge.moe_expand(layer["x"], dst_to_src, 4)
    inner = opforge.act_and_mul(opforge.group_gemm(rows, layer["w13"], counts), "silu")
    y = opforge.group_gemm(inner, layer["w2"], counts, dst_to_src=dst_to_src)
    [expected] = expect("fused_moe", {**layer, "topk_weights": weights, "topk_ids": ids})
    compare(opforge.moe_combine(y, weights), expected)


@pytest.mark.parametrize("num_tokens", [1, 200])
def test_expert_parallel_parts_add_up(num_tokens, device):
    layer = sample("fused_moe", device, Case(num_tokens, 16, 10, 128, 64))
    [(value, slack, *_)] = expect("fused_moe", layer)
    parts = [
        opforge.fused_moe(
            **{**layer, "w13": layer["w13"][e : e + 4], "w2": layer["w2"][e : e + 4]},
            expert_offset=e,
        ).double()
        for e in range(0, 16, 4)
    ]
    slack = slack + sum(rounding_error(part, torch.bfloat16) for part in parts)
    compare(sum(parts), Expected(value, slack))


@pytest.mark.parametrize("num_tokens", [1, 40])
def test_a_map_is_an_offset_in_any_order(num_tokens, device):
    layer = sample(
        "routed_moe", device, Case(num_tokens, 8, 6, 64, 32, elsewhere=8, with_biases=True)
    )
    wanted = opforge.routed_moe(**layer, expert_offset=4)
    reversed_ = {name: layer[name].flip(0) for name in ("w13", "w2", "w13_bias", "w2_bias")}
    places = torch.tensor(
        [*[-1] * 4, *range(7, -1, -1), *[-1] * 4], dtype=torch.int32, device=device
    )
    assert wanted.any() and torch.equal(
        opforge.routed_moe(**layer | reversed_, expert_map=places), wanted
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"expert_map": torch.arange(4), "expert_offset": 1},
            "expert_offset must be 0 beside",
        ),
        ({"expert_map": torch.arange(3).int()}, "an entry for each of the 4 logits, got 3"),
        ({"expert_map": torch.arange(1, 5).int()}, "expert_map must .* 4"),
        ({"w13_bias": torch.ones(4, 32)}, r"w13_bias must have shape \[4, 64\]"),
        ({"num_groups": 3}, "num_groups must divide the 4 experts"),
    ],
)
def test_bad_options_of_experts(change, message):
    layer = sample("routed_moe", torch.device("cpu"), Case(2, 4, 2, 64, 32))
    with pytest.raises(ValueError, match=f"routed_moe: .*{message}"):
        opforge.routed_moe(**layer | change)


def test_the_clamped_activation_at_and_past_its_limits(every_kernel, dtype):
    edges = torch.tensor([-90, -7.5, -7, -1, 0, 6.5, 7, 7.5, 3e4, torch.nan], device=every_kernel)
    x = torch.cartesian_prod(edges, edges).T.reshape(1, -1).to(dtype)
    assert_right("act_and_mul", {"x": x, "activation": "clamped_swiglu"})


@pytest.mark.parametrize("num_tokens", [2, 30, 1500])
def test_every_slot_takes_one_expert(num_tokens, device):
    layer = sample("fused_moe", device, Case(num_tokens, 32, 3, 136, 200))
    layer["topk_ids"].fill_(31)
    assert_right("fused_moe", layer)


def test_weights_in_the_activations_dtype_and_an_unweighted_shared_expert(device):
    for num_tokens in (1, 50):
        layer = sample("fused_moe", device, Case(num_tokens, 8, 2, 64, 32, shared_width=48))
        layer["topk_weights"] = layer["topk_weights"].bfloat16()
        layer["shared"] = layer["shared"]._replace(token_weights=None)
        assert_right("fused_moe", layer)


def test_long_inputs_go_in_pieces(best):
    num_tokens = 9001 if best.type == "cpu" else 40_001
    layer = sample("fused_moe", best, Case(num_tokens, 16, 16, 1024, 8, shared_width=8))
    if best.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = opforge.fused_moe(**layer)
        assert torch.cuda.max_memory_allocated() - before < out.nbytes + 2**30
    assert_right("fused_moe", layer)


EDGES = [n + d for n in (8, 16, 32, 64, 128, 160, 256, 320, 512) for d in (-1, 0, 1)]


@pytest.mark.parametrize(
    "counts",
    [
        [16, 0, 16],
        [0, 0, 0],
        [0, 5, 0],
        EDGES,
        EDGES[:9] * 9,
        [3000, *EDGES[:6], *[0] * 2000],
        [2047, 0, 4097],
    ],
    ids=lambda counts: f"{sum(counts)}_in_{len(counts)}",
)
def test_counts_around_every_tile_size(counts, device):
    arguments = sample(
        "group_gemm", device, Case(sum(counts), len(counts), 520, 72, scatter=True, spare=2)
    )
    assert_right(
        "group_gemm", {**arguments, "tokens_per_expert": torch.tensor(counts, device=device)}
    )


@pytest.mark.parametrize("kind", [None, "fp8a", "int4"])
@pytest.mark.parametrize("hidden_size", [128, 1280])
def test_tiles_that_are_drawn_by_ticket(hopper, hidden_size, kind):
    """Some CTAs take more tiles than their queue has entries, and some tiles have one stage."""
    case = Case(9000, 700, 6, hidden_size, 256, kind=kind, skewed=True)
    arguments = sample("fused_moe", hopper, case)
    first = opforge.fused_moe(**arguments)
    assert_same_bits([opforge.fused_moe(**arguments) for _ in range(3)], 3 * [first])
    compare(first, expect("fused_moe", arguments)[0])


@given(
    tokens=st.sampled_from([129, 256, 700, 2900]),
    top_k=st.sampled_from([1, 3, 10]),
    hidden_size=st.sampled_from([16, 128, 208, 1040]),
    shared_width=st.sampled_from([16, 128, 1168]),
    shared_kind=st.sampled_from([None, "fp8a"]),
    elsewhere=st.sampled_from([{}, {"expert_offset": 5}, {"mapped": 19}]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_the_combine_keeps_its_bits_with_the_shared_expert_inside(
    hopper, tokens, top_k, hidden_size, shared_width, shared_kind, elsewhere, dtype
):
    """The rows of dropped slots hold NaN, and the result takes the place of the input."""
    case = Case(tokens, 12, top_k, hidden_size, 32, shared_width, None, shared_kind, **elsewhere)
    arguments, results = sample("fused_moe", hopper, case, dtype), []
    for plan in ("combine=unfused", "combine=fused"):
        x = arguments["x"].clone()
        with opforge.override(plan=plan, batch_invariant=True), stale_memory():
            results.append(opforge.fused_moe(**arguments | {"x": x}, out=x))
    assert "combine_gemm_sm90" in opforge.last_kernels()
    assert results[0].isfinite().all()
    assert_same_bits(*results)


@pytest.mark.parametrize(("tokens", "fuses"), [(24, False), (100, False), (200, True), (999, True)])
def test_an_fp8_shared_expert_joins_the_combine_with_many_tokens(hopper, tokens, fuses):
    case = Case(tokens, 8, 2, 2048, 512, shared_width=512, kind="fp8a", shared_kind="fp8a")
    assert_right("fused_moe", sample("fused_moe", hopper, case))
    assert ("combine_gemm_sm90" in opforge.last_kernels()) == fuses


def test_a_forced_tile_of_the_shared_expert_runs(hopper):
    arguments = sample("fused_moe", hopper, Case(2000, 8, 2, 1024, 64, shared_width=64))
    for plan, fuses in (("", True), ("shared_w2=gemm_sm90/tile128x128", False)):
        with opforge.override(plan=plan):
            assert_right("fused_moe", arguments)
        assert ("combine_gemm_sm90" in opforge.last_kernels()) == fuses
