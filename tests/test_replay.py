"""gated_deltanet with a replay buffer: any schedule of calls, and drafts that are taken back."""

import random
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opforge
from helpers import GuardBands, assert_refused, assert_same_bits, poisoned, sample
from opforge import _runtime
from opforge._checks.compare import compare
from opforge._checks.run import expect
from opforge._checks.spec import Case

OP, PER_TOKEN = "gated_deltanet", ("qkv", "z", "a", "b")


class Sequences:
    """Of `length` tokens each, in shuffled slots of poisoned pools."""

    def __init__(self, device, count, length, sizes, revocable, rows, dtype, **options):
        self.whole = sample(OP, device, Case(count, length, *sizes, **options), dtype)
        self.whole["has_state"] = torch.zeros(count, dtype=torch.bool, device=device)
        self.length, self.positions, self.device = length, [0] * count, device
        self.slots = random.Random(0).sample(range(count + 1), count)
        self.out = poisoned(torch.empty_like(self.whole["z"]))

        self.bands = GuardBands(0)
        conv_state, state = self.whole["conv_state"], self.whole["state"]
        (_, history, channels), (_, heads, key_dim, value_dim) = conv_state.shape, state.shape
        buffer = state.new_empty((count + 1, heads, rows * (key_dim + value_dim + 16)))
        pools = {
            "conv_state": conv_state.new_empty((count + 1, history + revocable, channels)),
            "state": state.new_empty((count + 1, *state.shape[1:])),
            "replay_buffer": buffer,
        }
        self.pools = {name: self.bands(poisoned(pool)) for name, pool in pools.items()}
        self.pools["replay_buffer"] = self.pools["replay_buffer"].unflatten(2, (rows, -1))
        if options.get("transposed"):
            self.pools["state"] = self.pools["state"].flatten(2).unflatten(2, (value_dim, -1)).mT

    def arguments(self, counts, kept, is_packed=True):
        """Each takes `counts` tokens, of which all after the first `kept` are NaN. One that is to
        keep `None` is padding."""
        rows = []
        for index, (count, keep) in enumerate(zip(counts, kept, strict=True)):
            first = index * self.length + self.positions[index]
            rows += [first + i if i < (keep or 0) else -1 for i in range(count)]
        self.rows = torch.tensor(rows, dtype=torch.int64, device=self.device)
        tokens = {name: self.whole[name][self.rows] for name in PER_TOKEN}
        for name in ("qkv", "a", "b"):
            tokens[name][self.rows < 0] = torch.nan
        ends = zip(self.positions, counts, kept, strict=True)
        numbers = {
            "cu_seqlens": [0, *accumulate(counts)] if is_packed else None,
            "slots": self.slots,
            "seq_lens": [0 if keep is None else begin + count for begin, count, keep in ends],
            "has_state": None,
        }
        numbers = {name: x and torch.tensor(x, device=self.device) for name, x in numbers.items()}
        return self.whole | tokens | self.pools | numbers

    def call(self, counts, kept, is_packed=True):
        out = opforge.gated_deltanet(**self.arguments(counts, kept, is_packed))
        self.out[self.rows[self.rows >= 0]] = out[self.rows >= 0]
        for part, keep in zip(out.split(counts), kept, strict=True):
            assert keep is not None or not part.any()
        self.positions = [at + (keep or 0) for at, keep in zip(self.positions, kept, strict=True)]

    def play(self, seed, revocable):
        """Even steps as in decode, and packed ones with long chunks among them, to the end."""
        draw = random.Random(seed)
        while any(left := [self.length - position for position in self.positions]):
            is_packed = draw.random() < 0.3
            counts = [draw.choice([1, revocable])] * len(left)
            if is_packed:
                counts = [draw.choice([0, 1, 2, revocable, revocable + 1, 9, 70]) for _ in left]
            counts = [
                n if n <= revocable else min(n, most) for n, most in zip(counts, left, strict=True)
            ]
            kept = [
                n if n > revocable else min(draw.choice([n, n, draw.randint(0, n)]), most)
                for n, most in zip(counts, left, strict=True)
            ]
            self.call(
                counts, [None if n == 0 and draw.random() < 0.5 else n for n in kept], is_packed
            )
        self.bands.assert_intact()
        return self.out


LAYERS = [
    pytest.param((1, 2, 128, 128), 1, 5, {}, id="decode"),
    pytest.param((2, 2, 128, 128), 4, 8, {}, id="drafts"),
    pytest.param((1, 4, 128, 128), 8, 16, {}, id="most"),
    pytest.param((2, 6, 20, 72), 3, 7, {"width": 2}, id="narrow"),
    pytest.param((1, 1, 256, 256), 2, 4, {"transposed": True, "width": 3}, id="wide"),
]


@pytest.mark.parametrize(("sizes", "revocable", "rows", "options"), LAYERS)
def test_rejected_drafts_leave_no_trace(device, dtype, sizes, revocable, rows, options):
    sequences = Sequences(device, 3, 90, sizes, revocable, rows, dtype, **options)
    compare(sequences.play(0, revocable), expect(OP, sequences.whole)[0])


@pytest.mark.parametrize(("sizes", "revocable", "rows", "options"), LAYERS)
def test_under_batch_invariance_no_bit_changes(device, sizes, revocable, rows, options):
    sequences = Sequences(device, 3, 90, sizes, revocable, rows, torch.bfloat16, **options)
    with opforge.override(batch_invariant=True):
        assert_same_bits(sequences.play(1, revocable), opforge.gated_deltanet(**sequences.whole))


@given(
    seed=st.integers(0, 999),
    revocable=st.integers(1, 8),
    spare_rows=st.integers(0, 5),
    head_dim=st.sampled_from([4, 36, 128, 128]),
    ratio=st.integers(1, 3),
)
def test_any_schedule(best, seed, revocable, spare_rows, head_dim, ratio):
    sizes, rows = (1, ratio, head_dim, head_dim), min(2 * revocable + spare_rows, 16)
    sequences = Sequences(best, 2, 30, sizes, revocable, rows, torch.bfloat16)
    compare(sequences.play(seed, revocable), expect(OP, sequences.whole)[0])


def test_prompts_through_the_fused_chunk_kernels(hopper):
    sequences = Sequences(hopper, 3, 200, (1, 2, 128, 128), 2, 5, torch.bfloat16)
    for counts in ([70, 9, 2], [2, 1, 100], [1, 130, 2], [127, 60, 96]):
        with opforge.override(plan="deltanet=fused"):
            sequences.call(counts, counts)
    sequences.bands.assert_intact()
    compare(sequences.out, expect(OP, sequences.whole)[0])


def test_decode_writes_the_state_at_every_fourth_step(device):
    sequences = Sequences(device, 1, 10, (1, 2, 128, 128), 1, 5, torch.bfloat16)
    state, writes = sequences.pools["state"][sequences.slots[0]], []
    for _ in range(10):
        before = state.clone()
        sequences.call([1], [1], is_packed=False)
        writes.append(not torch.equal(state, before))
    assert [step for step, did in enumerate(writes) if did] == [0, 4, 8]


@pytest.mark.parametrize("tokens", [1, 4])
def test_more_heads_than_the_card_holds_take_one_launch(gpu, tokens):
    sequences = Sequences(
        gpu, 40, 3 * tokens, (16, 32, 128, 128), tokens, 2 * tokens, torch.float16
    )
    for _ in range(3):
        sequences.call([tokens] * 40, [tokens] * 40, is_packed=False)
    is_fused = _runtime.current_settings().tier != "simt"
    assert (opforge.last_kernels() == ["deltanet_replay_sm80"]) == is_fused
    compare(sequences.out, expect(OP, sequences.whole)[0])


def test_what_does_not_fit_is_refused(best):
    sequences = Sequences(best, 2, 8, (1, 2, 8, 8), 2, 4, torch.float32)
    right = sequences.arguments([2, 2], [2, 2], is_packed=False)
    buffer, lengths = right["replay_buffer"], right["seq_lens"]
    for match, wrong in {
        "must come together": {"seq_lens": None},
        "has_state must not be given": {"has_state": lengths},
        "share the tokens equally": {"seq_lens": lengths[[0, 0, 1]], "slots": None},
        "conv_state must have from 1 to 8 rows more": {"conv_state": right["conv_state"][:, :3]},
        "replay_buffer must have from 4 to 16 rows": {"replay_buffer": buffer[:, :, :3]},
        "replay_buffer must have shape": {"replay_buffer": buffer[..., :16]},
    }.items():
        assert_refused(OP, right | wrong, match)
