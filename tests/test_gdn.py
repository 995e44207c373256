"""Gated DeltaNet: long sequences, every kind of decay, pieces, and states that must not be read."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opforge
from helpers import (
    CASES,
    GuardBands,
    assert_refused,
    assert_right,
    assert_same_bits,
    cloned,
    mapped,
    poisoned,
    sample,
    with_out,
)
from opforge import _runtime
from opforge._checks.compare import Mismatch, compare, roundoff
from opforge._checks.run import expect, run
from opforge._checks.spec import Case

RULE, CONV = "gated_delta_rule", "causal_conv1d"
PER_TOKEN = {RULE: ("q", "k", "v", "g", "beta"), CONV: ("x",)}

both_ops = pytest.mark.parametrize("op", [RULE, CONV])


def batch(op, device, lengths, *sizes, dtype=torch.bfloat16, **options):
    """Sequences of the given lengths."""
    sizes = sizes or ((1, 2, 128, 128) if op == RULE else (72,))
    arguments = sample(op, device, Case(1, sum(lengths), *sizes, **options), dtype)
    states = sample(op, device, Case(len(lengths), 1, *sizes, **options), dtype, seed=1)["state"]
    offsets = torch.tensor([0, *lengths], device=device).cumsum(0)
    return {**arguments, "state": states, "cu_seqlens": offsets}


def assert_right_on_every_tier(op, arguments, device):
    """With one run of the reference, which is slow."""
    expected = expect(op, arguments)
    for settings in _runtime.variants(device).values():
        with opforge.override(**settings._asdict()):
            for actual, wanted in zip(run(op, cloned(arguments)), expected, strict=True):
                compare(actual, wanted)


def set_decays(g):
    """One kind per head."""
    draws = torch.rand(len(g), generator=torch.Generator().manual_seed(0)).to(g.device)
    g[:, 0] = 0
    g[:, 1] = -1e-6
    g[:, 2] = -20 * draws
    g[:, 3] = torch.where(draws < 0.3, -1e4, -1e-3)
    g[:, 4] = torch.where(draws < 0.02, -torch.inf, -0.01)
    g[:, 5] = torch.where(draws < 0.5, -80.0, -0.1)


@pytest.mark.slow
def test_32768_tokens_under_every_kind_of_decay(best, dtype):
    size = 128 if best.type == "cuda" else 32
    arguments = batch(RULE, best, [32768], 2, 6, size, size, dtype=dtype)
    set_decays(arguments["g"])
    assert_right_on_every_tier(RULE, arguments, best)


def test_every_kind_of_decay(best, dtype):
    arguments = batch(RULE, best, [200, 1, 7], 2, 6, 128, 64, dtype=dtype)
    set_decays(arguments["g"])
    assert_right_on_every_tier(RULE, arguments, best)


def test_no_history_is_cut(device):
    """The first token is all that is ever written, and the last one still reads it."""
    arguments = batch(RULE, device, [5000], 1, 1, 16, 16)
    arguments["g"].fill_(-1e-4)
    arguments["beta"].zero_()[0] = 1
    arguments["q"][-1] = arguments["k"][0]
    out = opforge.gated_delta_rule(**arguments, has_state=torch.tensor([False], device=device))
    wanted = arguments["v"][0].float() / 4 * torch.tensor(-0.4999).exp()
    torch.testing.assert_close(out[-1].float(), wanted, rtol=4 * roundoff(out.dtype), atol=0)


@pytest.mark.parametrize("spread", [0.0, 0.1, 0.5])
@pytest.mark.parametrize("beta", [0.05, 1.0])
def test_keys_that_nearly_repeat(best, dtype, spread, beta):
    """These make the triangular system far from the identity."""
    arguments = batch(RULE, best, [200], dtype=dtype)
    for name in ("q", "k"):
        arguments[name] = arguments["k"][:1] + spread * arguments[name]
    arguments["beta"].fill_(beta)
    assert_right_on_every_tier(RULE, arguments, best)


@pytest.mark.parametrize("beta", [0.3, 0.9, 0.99])
def test_roundings_do_not_add_up_over_equal_keys(device, beta):
    """With the triangular inverse merely rounded to bfloat16, beta = 0.99 would be 6% off."""
    arguments = batch(RULE, device, [260], dtype=torch.bfloat16)
    for name in ("q", "k"):
        arguments[name] = arguments[name][:1].expand_as(arguments[name]).contiguous()
    arguments["g"].zero_()
    arguments["beta"].fill_(beta)
    wanted = expect(RULE, arguments)[0].value
    assert (opforge.gated_delta_rule(**arguments) - wanted).norm() < 0.02 * wanted.norm()


def test_keys_of_any_length_in_float16(best):
    arguments = batch(RULE, best, [150, 1], dtype=torch.float16)
    for name in ("q", "k"):
        arguments[name][0::4] *= 12000
        arguments[name][1::4] *= 1e-4
        arguments[name][2::8] = 0
    arguments["v"] *= 1000
    assert_right_on_every_tier(RULE, arguments, best)


@pytest.mark.parametrize("name", ["g", "beta"])
def test_gates_in_the_dtype_of_the_values(device, name):
    arguments = batch(RULE, device, [70, 1])
    assert_right(RULE, {**arguments, name: arguments[name].bfloat16()})


@pytest.mark.parametrize("name", ["beta", "g"])
def test_the_bound_notices_a_small_fault(name):
    arguments = batch(RULE, torch.device("cpu"), [200], dtype=torch.float16)
    expected = expect(RULE, arguments)
    arguments[name][100] *= 0.9
    with pytest.raises(Mismatch):
        compare(run(RULE, arguments)[0], expected[0])


@both_ops
def test_a_sequence_in_pieces(op, device, dtype):
    arguments = batch(op, device, [300], dtype=dtype)
    expected, parts = expect(op, arguments), []
    for begin, end in pairwise([0, 1, 3, 3, 131, 132, 140, 299, 300]):
        piece = {name: arguments[name][begin:end] for name in PER_TOKEN[op]}
        piece["cu_seqlens"] = torch.tensor([0, end - begin], device=device)
        parts.append(run(op, {**arguments, **piece})[0])
    compare(torch.cat(parts), expected[0])
    compare(arguments["state"], expected[1])


@both_ops
def test_a_recycled_slot_and_stray_tokens_are_not_read(op, device):
    for case in (case for case in CASES[op] if case.options.get("ragged")):
        clean = sample(op, device, case)
        stale = cloned(clean)
        offsets = clean["cu_seqlens"]
        is_new = ~clean["has_state"] & (True if offsets is None else offsets.diff() > 0)
        stale["state"][clean["slots"][is_new]] = torch.nan
        for name in PER_TOKEN[op] if offsets is not None else ():
            poisoned(stale[name][:2]), poisoned(stale[name][-2:])
        assert_same_bits(run(op, stale), run(op, clean))


@both_ops
def test_nan_stays_in_its_sequence(op, device):
    arguments = batch(op, device, [70, 30, 1, 70])
    clean = run(op, cloned(arguments))
    for name in PER_TOKEN[op]:
        poisoned(arguments[name][70:100])
    out, state = run(op, arguments)
    assert out[70:100].isnan().all()
    assert_same_bits(
        [out[:70], out[100:], state[[0, 2, 3]]],
        [clean[0][:70], clean[0][100:], clean[1][[0, 2, 3]]],
    )


@both_ops
def test_empty_sequences_leave_their_states(op, device):
    arguments = sample(op, device)
    arguments["cu_seqlens"].fill_(3)
    before = arguments["state"].clone()
    assert not run(op, with_out(op, arguments))[0].any()
    assert_same_bits(arguments["state"], before)


@both_ops
@pytest.mark.parametrize("offsets", [[0, 90, 0, 90, 0, 90, 0], [-5, 40, 2**40, 3, 80, 7, 2**31]])
def test_bad_offsets_are_refused_or_stay_in_bounds(op, device, offsets):
    bands = GuardBands(16)
    arguments = mapped(with_out(op, batch(op, device, [15] * 6)), bands)
    arguments["cu_seqlens"] = torch.tensor(offsets, device=device)
    with opforge.override(debug=device.type == "cuda"):
        assert_refused(op, arguments, "cu_seqlens must rise")
    if device.type == "cuda":
        run(op, arguments)
        bands.assert_intact()


@pytest.mark.huge
@pytest.mark.parametrize("length", [1, 70])
def test_a_state_past_32_bits(device, length):
    arguments = batch(RULE, device, [length] * 2)
    pool = torch.empty((65540, 2, 128, 128), device=device)
    expected = expect(RULE, arguments)
    pool[-2:] = arguments["state"]
    slots = torch.tensor([65538, 65539], device=device)
    compare(run(RULE, {**arguments, "state": pool, "slots": slots})[0], expected[0])
    compare(pool[-2:], expected[1])


def test_2050_sequences_of_32_heads(device):
    assert_right(RULE, sample(RULE, device, Case(2050, 5, 2, 32, 8, 8, ragged=True)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("heads", [(16, 32), (32, 32), (4, 20)], ids=str)
@pytest.mark.parametrize("lengths", [[70], [5000], [1500, 30, 1500]], ids=str)
def test_the_pass_never_overtakes_its_terms(gpu, lengths, heads, dtype):
    """If it did, it would find those of the call before, which had other keys."""
    first = batch(RULE, gpu, lengths, *heads, 128, 128, dtype=dtype)
    calls = [first, {**first, "k": first["k"].flip(0)}]
    with opforge.override(dependent_launch=False):
        in_turn = [run(RULE, cloned(arguments)) for arguments in calls]
    copies = [cloned(arguments) for arguments in 3 * calls]
    with opforge.override(dependent_launch=True):
        assert_same_bits([run(RULE, arguments) for arguments in copies], 3 * in_turn)


def test_the_chunk_kernels_run_where_they_should(gpu):
    tier = _runtime.current_settings().tier
    chunked = ["delta_recurrent_simt", "delta_prepare_sm80", f"delta_chunks_{tier}"]
    run(RULE, batch(RULE, gpu, [100, 1]))
    assert opforge.last_kernels() == (["delta_scan_simt"] if tier == "simt" else chunked)
    run(RULE, batch(RULE, gpu, [100, 1], dtype=torch.float32))
    assert opforge.last_kernels() == ["delta_scan_simt"]


def test_gating_at_the_extremes(every_kernel, dtype):
    arguments = sample("gdn_gating", every_kernel, Case(1, 10), dtype)
    extremes = [-torch.inf, -6e4, -90, -20, -1e-4, 0, 20, 90, 6e4, torch.inf]
    arguments["a"] = arguments["b"] = torch.tensor([extremes], device=every_kernel, dtype=dtype)
    assert_right("gdn_gating", arguments)


lengths = st.lists(
    st.sampled_from([0, 1, 2, 3, 4, 7, 8, 9, 31, 33, 63, 64, 65, 128, 129, 193]),
    min_size=1,
    max_size=4,
).filter(any)
dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
head_sizes = st.sampled_from([1, 8, 20, 56, 64, 72, 128, 136, 256])


@given(
    lengths=lengths,
    group=st.sampled_from([1, 2, 3, 4, 7]),
    key_dim=head_sizes,
    value_dim=head_sizes,
    transposed=st.booleans(),
    dtype=dtypes,
)
def test_any_delta_rule(best, lengths, group, key_dim, value_dim, transposed, dtype):
    sizes = (1, group, key_dim, value_dim)
    arguments = batch(RULE, best, lengths, *sizes, dtype=dtype, transposed=transposed)
    assert_right_on_every_tier(RULE, arguments, best)


@given(
    lengths=lengths,
    channels=st.integers(1, 40) | st.sampled_from([512, 520]),
    width=st.integers(2, 4),
    transposed=st.booleans(),
    dtype=dtypes,
)
def test_any_convolution(best, lengths, channels, width, transposed, dtype):
    arguments = batch(CONV, best, lengths, channels, width, dtype=dtype, transposed=transposed)
    assert_right_on_every_tier(CONV, arguments, best)
