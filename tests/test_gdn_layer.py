"""gated_deltanet on prompts, where Hopper's chunk kernels take in the convolution and the norm."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opforge
from helpers import assert_right, assert_same_bits, cloned, poisoned, sample
from opforge._checks.run import run
from opforge._checks.spec import Case

OP = "gated_deltanet"
HALVES = [torch.bfloat16, torch.float16]


def batch(device, lengths, heads, dtype=torch.bfloat16, **options):
    """Sequences of the given lengths, of which every third is new."""
    sizes = (*heads, 128, 128)
    arguments = sample(OP, device, Case(1, sum(lengths), *sizes, **options), dtype)
    pools = sample(OP, device, Case(len(lengths), 1, *sizes, **options), dtype, seed=1)
    return arguments | {
        "conv_state": pools["conv_state"],
        "state": pools["state"],
        "cu_seqlens": torch.tensor([0, *lengths], device=device).cumsum(0),
        "has_state": torch.arange(len(lengths), device=device) % 3 != 2,
    }


def run_as(plan, arguments):
    with opforge.override(plan=f"deltanet={plan}"):
        return run(OP, cloned(arguments))


@given(
    lengths=st.lists(st.sampled_from([0, 1, 3, 4, 8, 9, 11, 63, 64, 65, 129, 330]), max_size=20),
    heads=st.sampled_from([(1, 1), (1, 2), (2, 6), (1, 5)]),
    transposed=st.booleans(),
    dtype=st.sampled_from(HALVES),
)
def test_any_batch_is_right_and_leaves_the_unfused_states(
    hopper, lengths, heads, transposed, dtype
):
    arguments = batch(hopper, [*lengths, 10], heads, dtype, transposed=transposed)
    with opforge.override(plan="deltanet=fused"):
        assert_right(OP, cloned(arguments))
    assert_same_bits(run_as("fused", arguments)[1:], run_as("unfused", arguments)[1:])


@pytest.mark.parametrize("heads", [(16, 32), (16, 48)], ids=str)
@pytest.mark.parametrize("lengths", [[5000], [1500, 3, 1500, 70, 900]], ids=str)
def test_no_kernel_overtakes_another(hopper, lengths, heads):
    """If one did, it would find the rows of the call before."""
    first = batch(hopper, lengths, heads)
    calls = [first, {**first, "qkv": first["qkv"].flip(0)}]
    with opforge.override(dependent_launch=False):
        in_turn = [run(OP, cloned(arguments)) for arguments in calls]
    assert "deltanet_chunks_sm90" in opforge.last_kernels()
    torch.testing.assert_close(in_turn[0][0], run_as("unfused", first)[0], rtol=2**-7, atol=1e-6)
    copies = [cloned(arguments) for arguments in 3 * calls]
    with opforge.override(dependent_launch=True):
        assert_same_bits([run(OP, arguments) for arguments in copies], 3 * in_turn)


def test_nan_stays_in_its_sequence_and_padding_gives_zeros(hopper):
    clean = batch(hopper, [70, 100, 5, 90, 66], (1, 2))
    clean["slots"] = torch.tensor([0, 1, 2, -1, 4], device=hopper)
    dirty = cloned(clean)
    for name in ("qkv", "z", "a", "b"):
        for rows in (slice(70, 170), slice(175, 265)):
            dirty[name][rows] = poisoned(dirty[name][rows])
    ours, theirs = (run_as("fused", arguments)[0] for arguments in (dirty, clean))
    assert_same_bits([ours[:70], ours[170:]], [theirs[:70], theirs[170:]])
    assert not ours[175:265].any()
