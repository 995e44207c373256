"""Attention: long contexts, stale caches, replayed graphs, and lengths at every boundary."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opforge
from helpers import (
    CASES,
    assert_refused,
    assert_right,
    assert_same_bits,
    poisoned,
    sample,
    with_out,
)
from opforge._checks.compare import Expected, compare, rounding_error
from opforge._checks.run import expect, run
from opforge._checks.samples import Samples
from opforge._checks.spec import Case

OP = "paged_attention"


def batch(
    device,
    q_lens,
    kv_lens,
    heads=(4, 2),
    head_dim=64,
    block_size=16,
    dtype=torch.bfloat16,
    room=1,
    **options,
):
    """Sequences of the given lengths, in a shuffled cache with room for the longest in each row."""
    case = Case(
        len(kv_lens),
        *heads,
        head_dim,
        max(*kv_lens, room),
        block_size=block_size,
        return_lse=True,
        **options,
    )
    return {
        **sample(OP, device, case, dtype),
        "q": Samples(device, dtype, seed=1).normal(sum(q_lens), heads[0], head_dim),
        "seq_lens": torch.tensor(kv_lens, device=device),
        "cu_seqlens_q": torch.tensor([0, *q_lens], device=device).cumsum(0),
    }


def poison_what_no_query_sees(a):
    live = torch.zeros(a["key_cache"].shape[:2], dtype=torch.bool, device=a["q"].device)
    block_size, offsets = live.shape[1], a["cu_seqlens_q"].tolist()
    for s, length in enumerate(a["seq_lens"].tolist()):
        q_len = offsets[s + 1] - offsets[s]
        first = max(
            length - q_len - a.get("window", length) + 1,
            int(a["kv_starts"][s]) if "kv_starts" in a else 0,
        )
        keys = torch.arange(min(first, length) if q_len else length, length, device=live.device)
        live[a["block_table"][s, keys // block_size].long(), keys % block_size] = True
        entries = torch.arange(a["block_table"].shape[1], device=live.device)
        a["block_table"][s, ~torch.isin(entries, keys // block_size)] = -1 if s % 2 else 2**31 - 1
    for name in ("key_cache", "value_cache"):
        raw = a[name].view(torch.uint8)
        raw[~live] = poisoned(raw[~live])


@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_a_long_fp8_decode_keeps_the_range_of_bfloat16(size, head_dim, gpu):
    """Its MMAs are in float16. One key, whose value is zero, outweighs each other by about e^17."""
    arguments = batch(gpu, [1] * 16, [4096] * 16, head_dim=head_dim, e4m3=True)
    q, first = arguments["q"], arguments["block_table"][:, 0].long()
    q[..., 0] = 17 * head_dim**0.5 / 448
    keys, values = (arguments[name].float() for name in ("key_cache", "value_cache"))
    keys /= 64
    keys[..., 0], keys[first, 0, :, 0], values[first, 0] = 0, 448, 0
    changes = {
        "q": q * size,
        "scale": head_dim**-0.5 / size,
        "key_cache": keys.to(torch.float8_e4m3fn),
        "value_cache": values.to(torch.float8_e4m3fn),
        "k_scale": None,
    }
    assert_right(OP, arguments | changes)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("options", [{}, {"window": 290}, {"extras": True, "e4m3": True}], ids=str)
@pytest.mark.parametrize(
    "lengths",
    [([1, 0, 300, 3, 45, 1], [777, 50, 300, 513, 1001, 0]), ([1, 0, 30, 1], [77, 50, 113, 0])],
    ids=["long", "brief"],
)
def test_nan_in_every_unused_row_changes_no_bit(lengths, head_dim, options, device):
    arguments = batch(device, *lengths, head_dim=head_dim, **options)
    clean = opforge.paged_attention(**arguments)
    poison_what_no_query_sees(arguments)
    assert_same_bits(opforge.paged_attention(**arguments), clean)
    assert_right(OP, arguments)


@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("q_len", [1, 20])
def test_131072_cached_tokens(head_dim, q_len, device):
    arguments = batch(device, [q_len], [131072], heads=(4, 1), head_dim=head_dim)
    arguments["q"] *= 3  # Sharper weights, so that one wrong key shows.
    assert_right(OP, arguments)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_lengths_around_every_tile_size(head_dim, device):
    edges = [n + d for n in (16, 32, 64, 80, 128, 160, 256) for d in (-1, 0, 1)]
    assert_right(OP, batch(device, edges, edges, heads=(2, 2), head_dim=head_dim))
    assert_right(OP, batch(device, [1] * len(edges), edges, head_dim=head_dim))
    for length in (63, 64, 65, 127, 128):
        assert_right(OP, batch(device, [length, 1], [length] * 2, head_dim=head_dim))


# The room in the table decides between kernels.
@pytest.mark.parametrize("room", [1, 300])
@pytest.mark.parametrize("lengths", [[0, 40, 40], [40, 40, 0], [0, 0, 0]], ids=str)
def test_empty_sequences(lengths, room, device):
    assert_right(OP, with_out(OP, batch(device, lengths, lengths, room=room)))
    assert_right(OP, with_out(OP, batch(device, [1, 1, 40], lengths, room=room)))


@pytest.mark.parametrize("room", [1, 300])
def test_a_query_that_sees_nothing(room, device):
    out, lse = opforge.paged_attention(**batch(device, [1, 50], [0, 0], room=room))
    assert not out.any() and lse.isneginf().all()


@pytest.mark.parametrize("heads", [(32, 8), (7, 1), (32, 2)], ids=str)
@pytest.mark.parametrize("room", [0, 16])
def test_2050_sequences(heads, room, device):
    arguments = sample(OP, device, Case(2050, *heads, 64, 20, ragged=True))
    arguments["block_table"] = torch.nn.functional.pad(
        arguments["block_table"], (0, room), value=-1
    )
    out = opforge.paged_attention(**arguments)
    for rows in (slice(0, 20), slice(1015, 1035), slice(2030, None)):
        part = {name: arguments[name][rows] for name in ("q", "block_table", "seq_lens")}
        compare(out[rows], expect(OP, {**arguments, **part})[0])


def test_more_row_blocks_than_sms(device):
    lengths = [900, 35, 1, 640, 130] * (3 if device.type == "cuda" else 1)
    assert_right(OP, batch(device, lengths, lengths, heads=(12, 3), head_dim=128))


def test_one_graph_for_any_lengths(gpu):
    arguments = batch(gpu, [100, 100, 100, 100], [3000] * 4, head_dim=128)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = opforge.paged_attention(**arguments)
    for q_lens, kv_lens in [
        ([1, 1, 1, 1], [3000, 5, 0, 77]),
        ([397, 1, 0, 2], [500, 2999, 9, 2]),
        ([0] * 4, [0] * 4),
    ]:
        arguments["cu_seqlens_q"][1:] = torch.tensor(q_lens).cumsum(0)
        arguments["seq_lens"].copy_(torch.tensor(kv_lens))
        graph.replay()
        for actual, expected in zip(outputs, expect(OP, arguments), strict=True):
            compare(actual, expected)


@pytest.mark.parametrize("layout", ["head_major", "side_by_side"])
def test_cache_layouts(layout, device):
    arguments = batch(device, [1, 200], [300, 400], head_dim=128)
    wanted = opforge.paged_attention(**arguments)
    keys, values = arguments["key_cache"], arguments["value_cache"]
    if layout == "head_major":
        keys, values = (
            torch.stack((keys, values), 1).transpose(2, 3).contiguous().transpose(2, 3).unbind(1)
        )
    else:
        keys, values = torch.cat((keys, values), -1).chunk(2, -1)
    assert_same_bits(
        opforge.paged_attention(**{**arguments, "key_cache": keys, "value_cache": values}), wanted
    )


def test_two_parts_merge_into_the_whole(device):
    whole = batch(device, [1, 70], [320, 320], causal=False)
    sinks = torch.randn(4, device=device)
    near = opforge.paged_attention(**{**whole, "seq_lens": whole["seq_lens"] - 100}, sinks=sinks)
    far = opforge.paged_attention(**whole, kv_starts=whole["seq_lens"] - 100)
    out, lse = opforge.merge_attention_states(*near, *far)
    wanted, wanted_lse = expect(OP, {**whole, "sinks": sinks})
    parts = rounding_error(near[0].double().abs().maximum(far[0].abs()), torch.bfloat16)
    compare(out, Expected(wanted.value, wanted.slack + parts))
    compare(lse, wanted_lse)


@pytest.mark.parametrize("empty", [-torch.inf, torch.inf])
def test_merging_ignores_an_empty_part(empty, every_kernel):
    a = sample("merge_attention_states", every_kernel)
    a["lse_a"][:4] = a["lse_b"][2:] = empty
    a["out_a"][:4] = a["out_b"][2:] = torch.nan
    out, lse = opforge.merge_attention_states(**a)
    assert_same_bits(
        [out[:2], lse[:2], out[4:], lse[4:]],
        [a["out_b"][:2], a["lse_b"][:2], a["out_a"][4:], a["lse_a"][4:]],
    )
    assert not out[2:4].any() and lse[2:4].isneginf().all()


@pytest.mark.parametrize("softcap", [1e6, 1e9, 1e30, 3e38])
def test_a_large_softcap_tends_to_none(softcap, every_kernel, dtype):
    arguments = batch(every_kernel, [1, 150], [200, 200], dtype=dtype)
    outputs = run(OP, {**arguments, "softcap": softcap})
    for actual, expected in zip(outputs, expect(OP, arguments), strict=True):
        compare(actual, expected)


def test_logits_beyond_the_range_of_a_half(device):
    arguments = batch(device, [1, 60], [200, 200], dtype=torch.float16)
    arguments["q"] *= 300
    arguments["key_cache"] *= 300
    arguments["value_cache"] = arguments["value_cache"].sign() * 60000
    assert opforge.paged_attention(**arguments)[0].isfinite().all()
    assert_right(OP, arguments)


@pytest.mark.parametrize("q_len", [1, 200])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("seq_lens", 257, "seq_lens must be from 0 to the 256 tokens .* got 257"),
        ("seq_lens", -5, "seq_lens must be from 0 .* got -5"),
        ("block_table", 2, "block_table must name one of the 2 blocks .* got 2 in sequence 0"),
        ("block_table", -1, "block_table must name one of the 2 blocks .* got -1"),
    ],
)
def test_lengths_and_blocks_out_of_range(q_len, name, value, message, device):
    arguments = with_out(OP, batch(device, [q_len], [256], block_size=256))
    arguments[name].fill_(value)
    with opforge.override(debug=device.type == "cuda"):
        assert_refused(OP, arguments, message)
    if device.type == "cuda":
        assert_right(OP, arguments)


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_offsets_that_fall_or_overshoot(name, best):
    arguments = with_out("varlen_attention", sample("varlen_attention", best))
    arguments[name][2] = 10**6
    with opforge.override(debug=best.type == "cuda"):
        assert_refused("varlen_attention", arguments, f"{name} must rise .* got 1000000")


def test_each_tier_uses_its_own_kernels(gpu):
    opforge.paged_attention(**sample(OP, gpu, CASES[OP][-1]))
    tier = opforge._runtime.current_settings().tier
    wanted = "attention_simt" if tier == "simt" else f"attention_prefill_{tier}"
    assert wanted in opforge.last_kernels()


@pytest.mark.parametrize(
    ("case", "wanted"),
    [
        (Case(3, 8, 2, 128, 100), ["brief"]),
        (Case(1, 8, 2, 128, 50, q_len=50), ["brief"]),
        (Case(3, 8, 2, 128, 500), ["cluster"]),
        (Case(3, 8, 2, 128, 9000), ["split"]),
        (Case(1, 8, 2, 128, 9000, q_len=9), ["query", "prefill", "merge"]),
        (Case(1, 8, 2, 128, 1000, q_len=9), ["cluster"]),
        (Case(1, 8, 2, 128, 1000, q_len=100), ["prefill"]),
        (Case(1, 8, 2, 128, 600, q_len=200, e4m3=True), ["query", "keys", "prefill"]),
        (Case(2, 8, 2, 128, 500, q_len=50), ["query", "prefill", "split"]),
    ],
    ids=str,
)
def test_the_kernels_of_small_batches(case, wanted, gpu):
    opforge.paged_attention(**sample(OP, gpu, case))
    tier = opforge._runtime.current_settings().tier
    if tier == "simt":
        wanted = ["simt"]
    elif tier == "sm80" and wanted == ["cluster"]:
        wanted = ["prefill" if "q_len" in case.options else "split"]
    elif tier == "sm80" and "keys" in wanted:
        wanted = ["prefill"]
    assert [name.split("_")[1] for name in opforge.last_kernels()] == wanted


@pytest.mark.parametrize("length", [100, 500])
@pytest.mark.parametrize(("begin", "end"), [(0, 0), (0, 1), (3, 5), (2, 60)])
def test_a_lone_sequence_among_padding(begin, end, length, device):
    arguments = sample(OP, device, Case(1, 8, 2, 128, length, q_len=70, return_lse=True))
    arguments["cu_seqlens_q"] = torch.tensor([begin, end], device=device)
    assert_right(OP, arguments)


@pytest.mark.parametrize("name", ["seq_lens", "block_table"])
@pytest.mark.parametrize("length", [40, 500])
@pytest.mark.parametrize("num_seqs", [1, 5, 40, 192, 193])
def test_indices_that_change_while_the_kernel_starts(num_seqs, length, name, gpu):
    """They are the end of a long copy, so the kernel first sees the earlier ones."""
    arguments = sample(OP, gpu, Case(num_seqs, 8, 2, 64, length))
    wanted, indices = opforge.paged_attention(**arguments), arguments[name]
    later = torch.zeros(1 << 24, dtype=torch.int32, device=gpu)
    later[-indices.numel() :] = indices.flatten()
    earlier = later.clone()
    changing = earlier[-indices.numel() :].view(indices.shape)
    changing[-1] = 17 if name == "seq_lens" else indices[-1].roll(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        opforge.copy(later, out=earlier)
        out = opforge.paged_attention(**{**arguments, name: changing})
    graph.replay()
    assert torch.equal(out, wanted)


@pytest.mark.gpu
def test_extra_memory_does_not_grow_with_the_square_of_the_length():
    arguments = batch(torch.device("cuda"), [32768], [32768], head_dim=128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, lse = opforge.paged_attention(**arguments)
    assert torch.cuda.max_memory_allocated() - before < out.nbytes + lse.nbytes + (16 << 20)


@given(
    lengths=st.lists(
        st.tuples(st.sampled_from([0, 1, 1, 2, 5, 33, 140]), st.integers(0, 600)),
        min_size=1,
        max_size=5,
    ),
    group=st.sampled_from([1, 2, 3, 8, 17, 40]),
    head_dim=st.sampled_from([8, 40, 64, 96, 128, 192, 256, 1, 255]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    options=st.fixed_dictionaries(
        {"block_size": st.sampled_from([1, 7, 8, 16, 48, 128, 1024]), "causal": st.booleans()},
        optional={
            "window": st.integers(1, 400),
            "softcap": st.just(1.5),
            "e4m3": st.just(True),
            "scale": st.sampled_from([0.0, 0.5]),
        },
    ),
)
def test_any_batch(every_kernel, lengths, group, head_dim, dtype, options):
    q_lens, kv_lens = zip(*lengths, strict=True)
    assert_right(
        OP, batch(every_kernel, q_lens, kv_lens, (2 * group, 2), head_dim, dtype=dtype, **options)
    )


@pytest.mark.parametrize("head_dim", [136, 256])
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1, 8, 2, 700), {"q_len": 700}),
        ((5, 6, 1, 300), {"q_len": 200, "ragged": True}),
        ((1, 8, 2, 5000), {"q_len": 30}),
        ((40, 8, 2, 3000), {"ragged": True}),
    ],
    ids=["prompt", "mixed", "split", "decode"],
)
def test_the_output_gate_has_the_same_bits_inside_attention(sizes, options, head_dim, hopper):
    case = Case(*sizes[:3], head_dim, sizes[3], gate=True, **options)
    arguments = sample("qk_norm_rope_attention", hopper, case)
    with opforge.override(plan="rope_attention=unfused"):
        plain = opforge.qk_norm_rope_attention(**arguments | {"gate": None})
        kernels = opforge.last_kernels()
        gated = opforge.qk_norm_rope_attention(**arguments)
    assert opforge.last_kernels() == kernels
    assert_same_bits(gated, opforge.sigmoid_gate(plain, arguments["gate"]))
