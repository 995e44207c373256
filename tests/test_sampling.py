"""sample: its support exactly, its distribution statistically, and what a draw depends on."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opforge
from helpers import assert_refused, assert_right, mapped, sample
from opforge._checks.run import expect
from opforge._checks.spec import Case
from opforge._specs.sampling import _noise, log_weights

INF, NAN = math.inf, math.nan


def draws(logits, count=4000, vary="seeds", **options):
    numbers = torch.arange(count, device=logits.device)
    streams = {"seeds": torch.full_like(numbers, 7), vary: numbers}
    return opforge.sample(logits.expand(count, -1), **streams, **options)


def spread(values, device, gap):
    """The values `gap` apart, with -inf between them."""
    logits = torch.full((1, len(values) * gap), -INF, device=device)
    logits[0, ::gap] = torch.tensor(values, dtype=torch.float32)
    return logits


def logs(*shares):
    return [math.log(share) for share in shares]


@pytest.mark.parametrize("gap", [1, 301])
@pytest.mark.parametrize(
    ("values", "options", "support"),
    [
        ([1, 2, 2, 2, 3], {"top_k": 3}, {1, 2, 4}),
        ([1, 2, 2, 2, 3], {"top_k": 99}, {0, 1, 2, 3, 4}),
        ([1, 2, 2, 2, 3], {"top_k": -1}, {0, 1, 2, 3, 4}),
        ([1, 3, 3], {"temperature": 0}, {1}),
        ([1, 3, 3], {"top_p": 0}, {1}),
        ([1, 3, 3], {"min_p": 1}, {1, 2}),
        ([0.0, -0.0, 0.0, -0.0], {"top_p": 0.5}, {0, 1}),
        ([0, 0, 0, 0], {"top_p": 0.501}, {0, 1, 2}),
        (logs(0.1, 0.4, 0.2, 0.3), {"top_p": 0.75}, {1, 2, 3}),
        # Top-p sees what top-k has left, renormalised, and comes before min-p.
        (logs(0.1, 0.4, 0.2, 0.3), {"top_p": 0.75, "top_k": 3}, {1, 3}),
        (logs(0.1, 0.4, 0.2, 0.3), {"top_p": 0.5, "min_p": 0.6}, {1, 3}),
        (logs(0.1, 0.4, 0.2, 0.3), {"min_p": 0.3, "temperature": 0.5}, {1, 3}),
        ([42, -20], {"temperature": 0.001}, {0}),
        ([5, 5, 4.999], {"temperature": 1e-42}, {0, 1}),
        ([3e38, -3e38, 3e38], {}, {0, 2}),
        ([1, -INF, -5], {"temperature": 3e38}, {0, 2}),
        ([NAN, 1, -INF, 1], {"top_k": 3}, {1, 3}),
        ([1, INF, 2, INF], {"top_p": 0.9}, {1, 3}),
        ([NAN, -INF, NAN], {}, {0}),
        ([NAN, -INF, NAN], {"temperature": 0}, {0}),
    ],
)
def test_support(best, values, options, support, gap):
    drawn = draws(spread(values, best, gap), 1000, **options)
    assert set(drawn.tolist()) == {gap * token for token in support}


@pytest.mark.parametrize("vary", ["seeds", "steps"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 2.5},
        {"top_k": 40},
        {"top_p": 0.6},
        {"min_p": 0.1},
        {"temperature": 0.8, "top_k": 300, "top_p": 0.9, "min_p": 0.01},
    ],
    ids=str,
)
def test_distribution(best, options, vary):
    logits = torch.randn((1, 700), generator=torch.Generator().manual_seed(0)).to(best)
    count = 100_000
    wanted = count * log_weights(logits, **options)[0].softmax(0)
    seen = draws(logits, count, vary, **options).bincount(minlength=700)
    assert not seen[wanted == 0].any()
    # Pearson's statistic, within four of its deviations on either side.
    chi_square = ((seen - wanted).square() / wanted)[wanted > 0].sum()
    freedom = int((wanted > 0).sum()) - 1
    assert abs(chi_square - freedom) < 4 * math.sqrt(2 * freedom)


def test_consecutive_steps_are_independent(best):
    drawn = draws(torch.zeros((1, 16), device=best), 100_001, "steps")
    pairs = (16 * drawn[:-1] + drawn[1:]).bincount(minlength=256)
    assert abs((pairs - 100_000 / 256).square().sum() * 256 / 100_000 - 255) < 4 * math.sqrt(510)


@pytest.mark.parametrize("options", [{}, {"top_k": 20}, {"top_k": 5000, "top_p": 0.9}], ids=str)
def test_only_the_last_logits_are_finite(best, options):
    logits = torch.full((1, 128000), -INF, device=best)
    logits[0, -50:] = 0
    kept = 20 if options.get("top_k") == 20 else 45 if options else 50
    assert set(draws(logits, 1000, **options).tolist()) == set(range(127950, 127950 + kept))


def test_the_most_extreme_noise_beside_a_masked_token(best):
    tokens = torch.arange(2**22, device=best)
    seeds = torch.zeros(1, dtype=torch.int64, device=best)
    noise = _noise(seeds, seeds, tokens)
    logits = torch.full((1, len(tokens)), -INF, device=best)
    logits[0, noise.argmin()] = -3e38
    assert opforge.sample(logits, seeds=seeds) == noise.argmin()


def test_a_draw_does_not_depend_on_its_place(best, dtype):
    arguments = sample("sample", best, Case(70, 3000, per_row=True), dtype)
    together = opforge.sample(**arguments)
    assert torch.equal(opforge.sample(**mapped(arguments, lambda t: t.flip(0))), together.flip(0))
    for row in range(20):
        alone = {n: t[row : row + 1] for n, t in arguments.items()}
        numbers = {n: alone[n].item() for n in ("temperature", "top_k", "top_p", "min_p")}
        assert opforge.sample(**{**alone, **numbers}) == together[row]


def test_all_64_bits_of_seed_and_step_count(best):
    logits = torch.zeros((64, 100_000), device=best)
    bits = 1 << torch.arange(64, device=best)
    assert len(opforge.sample(logits, seeds=bits).unique()) == 64
    assert len(opforge.sample(logits, seeds=0 * bits, steps=bits).unique()) == 64


def test_without_seeds_the_generator_decides(best):
    logits = torch.zeros((50, 1000), device=best)
    torch.manual_seed(3)
    first, second = opforge.sample(logits), opforge.sample(logits)
    torch.manual_seed(3)
    assert torch.equal(opforge.sample(logits), first)
    assert (first != second).sum() > 45


@pytest.mark.gpu
@pytest.mark.parametrize("seeded", [False, True])
def test_each_replay_of_a_graph_draws_afresh(seeded):
    logits, steps = torch.zeros((50, 1000), device="cuda"), torch.arange(50, device="cuda")
    streams = {"seeds": steps.clone(), "steps": steps} if seeded else {}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        drawn = opforge.sample(logits, top_p=0.99, **streams)
        steps += 1
    graph.replay()
    first = drawn.clone()
    graph.replay()
    assert (drawn != first).sum() > 45


@pytest.mark.parametrize(
    ("name", "value", "acts_like"),
    [
        ("temperature", -1.0, 0.0),
        ("temperature", NAN, 0.0),
        ("top_p", 1.5, 1.0),
        ("min_p", 2.0, 1.0),
    ],
)
def test_options_out_of_range(best, name, value, acts_like):
    arguments = sample("sample", best, Case(6, 300))
    each = {**arguments, name: torch.full((6,), value, device=best)}
    with opforge.override(debug=best.type == "cuda"):
        for bad in ({**arguments, name: value}, each):
            assert_refused("sample", bad, f"sample: {name} must be .*, got {value:g}")
    if best.type == "cuda":
        assert torch.equal(opforge.sample(**each), opforge.sample(**arguments, **{name: acts_like}))


def test_the_reference_is_hardly_ever_in_doubt():
    arguments = sample("sample", torch.device("cpu"), Case(2000, 500, per_row=True))
    assert expect("sample", arguments)[0].slack.count_nonzero() <= 1


@given(
    vocabulary=st.sampled_from([2, 31, 255, 256, 257, 8193, 248320]),
    levels=st.sampled_from([0.1, 1.0, 1000.0]),
    top_k=st.sampled_from([0, 1, 2, 20, 255, 256, 970, 1025, 100_000]),
    top_p=st.sampled_from([1.0, 0.951, 0.01]),
    min_p=st.sampled_from([0.0, 0.2]),
)
def test_any_row_with_ties(every_kernel, vocabulary, levels, top_k, top_p, min_p):
    case = Case(3, vocabulary, top_k=top_k, top_p=top_p, min_p=min_p)
    arguments = sample("sample", every_kernel, case, torch.float32)
    arguments["logits"] = (arguments["logits"] * levels).round() / levels
    assert_right("sample", arguments)
