"""Values at the edges: infinities, NaN, ties, tiny weights and the limits of each dtype."""

import pytest
import torch

import opforge
from helpers import assert_right, assert_same_bits, sample
from opforge._checks.spec import Case

INF, NAN = torch.inf, torch.nan


def every_value(dtype, device):
    return torch.arange(-(2**15), 2**15, device=device).short().view(dtype)


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("step", [1, 2])
def test_casts_round_to_nearest_even(narrow, step, every_kernel):
    values = every_value(narrow, every_kernel)
    wide = opforge.copy(values, out=values.new_empty(2**16 * step, dtype=torch.float32)[::step])
    torch.testing.assert_close(wide, values.float(), rtol=0, atol=0, equal_nan=True)
    midpoints = (wide[1:] / 2 + wide[:-1] / 2).view(torch.int32)
    near = torch.cat([midpoints - 1, midpoints, midpoints + 1]).view(torch.float32)
    near = torch.cat([near, near.new_tensor([65519.9, 65520, 3.4e38, -3.4e38, INF])])
    out = opforge.copy(near, out=values.new_empty(len(near) * step)[::step])
    torch.testing.assert_close(out, near.to(narrow), rtol=0, atol=0, equal_nan=True)


def test_an_e4m3_cache_rounds_and_saturates(every_kernel):
    key = every_value(torch.float16, every_kernel).view(512, 1, 128)
    cache = torch.zeros((32, 16, 1, 128), device=every_kernel).to(torch.float8_e4m3fn)
    opforge.reshape_paged_cache(key, None, cache, None, torch.arange(512, device=every_kernel))
    wanted = key.float().clamp(-448, 448).to(torch.float8_e4m3fn).float()
    torch.testing.assert_close(cache.float().view_as(key), wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("wide", [False, True])
def test_activations_on_every_finite_half(activation, wide, every_kernel):
    gate = every_value(torch.float16, every_kernel).nan_to_num()
    x = torch.cat((gate, torch.ones_like(gate)))
    assert_right("act_and_mul", {"x": x.float() if wide else x, "activation": activation})


def test_relu_of_infinities_and_nan(every_kernel):
    out = opforge.relu(torch.tensor([-INF, INF, NAN, -2.0], device=every_kernel))
    torch.testing.assert_close(out.cpu(), torch.tensor([0, INF, NAN, 0]), equal_nan=True)


@pytest.mark.parametrize("width", [50, 3000, 128_000])
def test_softmax_masks_exactly(width, every_kernel, dtype):
    x = sample("softmax", every_kernel, Case(3, width), dtype)["x"]
    x[0, :-50] = -INF
    x[1] = -INF
    x[2, 7] = NAN
    assert_right("softmax", {"x": x})
    out = opforge.softmax(x)
    assert not out[0, :-50].any() and not out[1].any() and out[2].isnan().all()


def test_softmax_of_a_cold_distribution_is_exactly_one(every_kernel):
    logits = torch.tensor([42.0, -20.0], device=every_kernel) / 0.001
    assert opforge.softmax(logits).tolist() == [1, 0]


@pytest.mark.parametrize("width", [5, 300, 70_001])
def test_reductions_propagate_nan(width, every_kernel):
    x = -torch.ones((4, width), device=every_kernel)
    x[0, 0] = x[1, -1] = x[2, width // 2] = NAN
    assert opforge.reduce_max(x).nan_to_num(9).tolist() == [9, 9, 9, -1]
    assert opforge.reduce_sum(x).nan_to_num(9).tolist() == [9, 9, 9, -width]


@pytest.mark.parametrize("shape", [(7, 100), (5, 16_384 + 77), (3, 70_001)], ids=str)
def test_a_sum_on_the_cpu_does_not_depend_on_its_neighbours(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    together = opforge.reduce_sum(x)
    assert together.tolist() == [opforge.reduce_sum(row[None]).item() for row in x]
    torch.testing.assert_close(together.double(), x.double().sum(1), atol=1e-3, rtol=0)


def test_sums_over_nothing(device):
    x = torch.empty((3, 0), device=device, dtype=torch.bfloat16)
    assert opforge.reduce_sum(x).tolist() == [0] * 3
    assert opforge.reduce_max(x).tolist() == [-INF] * 3
    for rows in (3, 200):
        assert_right("linear", sample("linear", device, Case(rows, 5, 0, with_bias=True)))


@pytest.mark.parametrize("op", ["rms_norm", "fused_add_rms_norm", "gated_rms_norm", "softmax"])
def test_activations_near_the_largest_half(op, every_kernel):
    arguments = sample(op, every_kernel, dtype=torch.float16)
    arguments["x"] = arguments["x"].sign() * 65000
    assert_right(op, arguments)


def test_neighbouring_positions_differ_in_bfloat16(device):
    angles = torch.arange(8200.0, device=device)[:, None].expand(-1, 4)
    arguments = {
        "positions": torch.tensor([8192, 8193], device=device),
        "query": torch.ones((2, 8), dtype=torch.bfloat16, device=device),
        "key": None,
        "head_dim": 8,
        "cos_sin_cache": torch.cat((angles.cos(), angles.sin()), dim=1),
    }
    assert_right("rotary_embedding", arguments)
    assert not torch.equal(*arguments["query"])


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_ties_go_to_the_lower_id(scoring, every_kernel):
    logits = torch.tensor([[1, 2, 2, 2, 3], [-0.0, 0, -0.0, 0, 0]], device=every_kernel)
    assert opforge.moe_topk(logits, 3, scoring=scoring)[1].tolist() == [[4, 1, 2], [0, 1, 2]]


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    "options", [{}, {"renormalize": False}, {"with_bias": True, "num_groups": 4, "top_groups": 2}]
)
def test_a_bad_router_row_still_gives_valid_ids(scoring, options, every_kernel):
    arguments = sample("moe_topk", every_kernel, Case(6, 64, 8, scoring=scoring, **options))
    clean = opforge.moe_topk(**arguments)
    logits = arguments["logits"]
    logits[0], logits[1], logits[2] = NAN, INF, -INF
    logits[3, ::2], logits[3, 5] = NAN, INF
    weights, ids = opforge.moe_topk(**arguments)
    assert all(len(set(row) & set(range(64))) == 8 for row in ids.tolist())
    assert weights.isfinite().all()
    assert_same_bits([weights[4:], ids[4:]], [t[4:] for t in clean])


def test_tiny_weights_renormalise(every_kernel):
    logits = torch.tensor([[-200.0, -201, -500]], device=every_kernel)
    assert_right("moe_topk", {"logits": logits, "top_k": 2, "scoring": "sigmoid"})
    # The bias picks two experts whose softmax scores underflow.
    bias = logits.new_tensor([0, 3, 2])
    assert_right(
        "moe_topk", {"logits": logits.new_tensor([[0, -200, -201]]), "top_k": 2, "bias": bias}
    )


@pytest.mark.parametrize("num_tokens", [1, 40, 900])
def test_nan_in_what_is_not_used_stays_out(num_tokens, device):
    arguments = sample("fused_moe", device, Case(num_tokens, 8, 4, 256, 264))
    ids = arguments["topk_ids"]
    ids[ids == 3], ids[:, 0] = 8, -1
    clean = opforge.fused_moe(**arguments)
    arguments["w13"][3] = arguments["w2"][3] = arguments["topk_weights"][:, 0] = NAN
    arguments["x"][1:2] = NAN
    out = opforge.fused_moe(**arguments)
    assert_same_bits([out[:1], out[2:]], [clean[:1], clean[2:]])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_logit_shows_in_its_rows_log_probabilities_alone(bad, device):
    arguments = sample("token_logprobs", device, Case(3, 2500, top=4))
    clean = opforge.token_logprobs(**arguments)
    arguments["logits"][1, 1500] = bad
    chosen, ids, best = opforge.token_logprobs(**arguments)
    assert chosen[1].isnan() and best[1].isnan().all()
    assert len(set(ids[1].tolist()) & set(range(2500))) == 4
    assert_same_bits([x[::2] for x in (chosen, ids, best)], [x[::2] for x in clean])
