"""Bad arguments get a ValueError that names the cause, before anything is written."""

import re

import pytest
import torch

import opforge
from helpers import (
    CASES,
    assert_refused,
    assert_right,
    assert_same_bits,
    cloned,
    every_op,
    mapped,
    one_at_a_time,
    sample,
    with_out,
)
from opforge._checks.run import run

CPU = torch.device("cpu")


@every_op
def test_float64_is_refused(op, best):
    for _, arguments in one_at_a_time(with_out(op, sample(op, best)), torch.Tensor.double):
        assert_refused(op, arguments, rf"^{op}: \w+ must have .* got float64")


@every_op
def test_a_wrong_dtype_is_refused(op, best):
    if op == "block_copy":
        arguments = sample(op, best)
        return assert_refused(
            op, {**arguments, "block_mapping": arguments["block_mapping"].float()}, "dtype"
        )
    for _, arguments in one_at_a_time(with_out(op, sample(op, best)), lambda t: t.to(torch.uint8)):
        assert_refused(op, arguments, rf"^{op}: [\w.]+ must have dtype .* got ")


@every_op
def test_a_wrong_shape_is_refused(op, best):
    # With `out` given, every size is tied to another, but for those of pools, block tables
    # and reduced, sampled or gathered rows.
    changes = [lambda t: t[None], lambda t: torch.cat((t, t[..., :1]), dim=-1)]
    for change in changes[:1] if op.startswith("reduce") else changes:
        for name, arguments in one_at_a_time(with_out(op, sample(op, best)), change):
            is_free = change is changes[1] and (
                name in ("block_table", "history")
                or (name == "logits" and op != "moe_topk")
                or (name, op) == ("x", "gather_columns")
            )
            if name not in ("key_caches", "value_caches") and not is_free:
                assert_refused(op, arguments, rf"^{op}: [\w.]+ must .* got ")


@every_op
def test_scalars_never_crash(op):
    for _, arguments in one_at_a_time(
        with_out(op, sample(op, CPU)), lambda t: t.flatten()[0].clone()
    ):
        assert_refused(op, arguments, rf"^{op}: [\w.]+ must ")


@pytest.mark.gpu
@every_op
def test_two_devices_are_refused(op):
    for _, arguments in one_at_a_time(
        with_out(op, sample(op, torch.device("cuda"))), torch.Tensor.cpu
    ):
        assert_refused(op, arguments, rf"^{op}: [\w.]+ must be on (cpu|cuda:0), got ")


@every_op
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_both_index_types_work(op, device, index_dtype):
    for case in CASES[op]:
        arguments = sample(op, device, case)
        converted = mapped(
            cloned(arguments),
            lambda t: t if t.is_floating_point() or t.dtype == torch.uint8 else t.to(index_dtype),
        )
        converted |= {
            name: arguments[name] for name in arguments.keys() & {"weight", "w13", "w2", "shared"}
        }
        assert_same_bits(run(op, converted), run(op, arguments))


@every_op
def test_results_carry_no_gradient(op):
    arguments = sample(op, CPU)
    for name in ("weight", "w13", "logits", "a", "y", "cos_sin_cache"):
        if name in arguments:
            arguments[name].requires_grad_()
    assert not any(t.requires_grad for t in run(op, arguments))


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        (
            "act_and_mul",
            {"activation": "tanh"},
            "activation must be 'silu', 'gelu', 'gelu_tanh' or 'clamped_swiglu', got 'tanh'",
        ),
        (
            "fused_moe",
            {"activation": ""},
            "activation must be 'silu', 'gelu', 'gelu_tanh' or 'clamped_swiglu', got ''",
        ),
        ("fused_moe", {"expert_offset": -1}, "expert_offset must not be negative, got -1"),
        ("scale", {"softcap": 0.0}, "softcap must be positive and finite, got 0"),
        ("rms_norm", {"eps": -1.0}, "eps must be zero or more, got -1"),
        ("rms_norm", {"weight": torch.ones(255)}, "weight must have shape [256], got [255]"),
        ("softmax", {"dim": 2}, "dim must be a dimension of shape [6, 256], got 2"),
        ("moe_topk", {"top_k": 65}, "top_k must be from 1 to 64, got 65"),
        ("moe_topk", {"top_k": -1}, "top_k must be from 1 to 64, got -1"),
        ("moe_topk", {"scoring": "max"}, "scoring must be 'softmax' or 'sigmoid', got 'max'"),
        ("moe_topk", {"num_groups": 5}, "num_groups must divide the 64 experts, got 5"),
        ("moe_topk", {"num_groups": 32, "top_groups": 1}, "top_k must be from 1 to 2, got 4"),
        (
            "moe_topk",
            {"out": torch.empty(6, 4)},
            "out must be a tuple of 2 tensors, got one tensor",
        ),
        ("moe_compute_index", {"num_experts": 0}, "num_experts must be from 1 to 4096, got 0"),
        ("paged_attention", {"window": 0}, "window must be at least 1, got 0"),
        ("paged_attention", {"softcap": 0.0}, "softcap must be positive and finite, got 0"),
        ("paged_attention", {"scale": torch.nan}, "scale must be finite, got nan"),
        (
            "paged_attention",
            {"q": torch.ones(2, 4, 513)},
            "q must have a head_dim from 1 to 512, got 513",
        ),
        ("mla_attention", {"value_dim": 73}, "value_dim must be from 1 to 72, got 73"),
        (
            "varlen_attention",
            {"q": torch.ones(2, 3, 64).bfloat16()},
            "k must have a number of heads that divides q's 3, got 2",
        ),
        ("causal_conv1d", {"activation": "gelu"}, "activation must be silu or none"),
        (
            "causal_conv1d",
            {"weight": torch.ones(64, 5)},
            "weight must have a width from 2 to 4, got 5",
        ),
        ("gated_delta_rule", {"scale": torch.inf}, "scale must be finite, got inf"),
        (
            "gated_delta_rule",
            {"slots": None, "state": torch.ones(5, 2, 16, 24)},
            "state must have a slot for each of the 6 sequences, got 5",
        ),
        ("sample", {"logits": torch.ones(6, 0)}, "logits must have from 1 to"),
        ("token_logprobs", {"top": 71}, "top must be from 0 to 70, got 71"),
        ("token_logprobs", {"top": -1}, "top must be from 0 to 70, got -1"),
        ("ngram_drafts", {"longest": 65}, "longest must be from 1 to 64, got 65"),
        ("ngram_drafts", {"count": -1}, "count must not be negative, got -1"),
        ("apply_penalties", {"repetition": 0.0}, "repetition must be positive and finite, got 0"),
        ("apply_penalties", {"presence": torch.inf}, "presence must be finite, got inf"),
        (
            "linear",
            {"out_dtype": torch.float16},
            "out must have dtype bfloat16 or float32, got float16",
        ),
        (
            "linear",
            {"out_dtype": torch.float32, "out": torch.ones(6, 72).bfloat16()},
            "out must have dtype torch.float32, as out_dtype",
        ),
        (
            "qk_norm_rope_attention",
            {"slot_mapping": torch.arange(6)},
            "slot_mapping must give token",
        ),
        ("moe_expand", {"top_k": 0}, "top_k must be from 1 to 4096, got 0"),
        ("rotary_embedding", {"head_dim": 0}, "head_dim must be positive, got 0"),
        ("reshape_paged_cache", {"value": None}, "value and value_cache must be given together"),
        (
            "reshape_paged_cache",
            {"k_scale": torch.ones(1)},
            "k_scale must come with a float8_e4m3fn cache",
        ),
        (
            "block_copy",
            {"value_caches": torch.ones(2, 13)},
            "value_caches must be a list of tensors",
        ),
    ],
)
def test_bad_options(op, change, message):
    assert_refused(op, {**sample(op, CPU), **change}, re.escape(f"{op}: {message}"))


INDEXED = [
    ("gather_rows", "indices"),
    ("gather_columns", "indices"),
    ("rotary_embedding", "positions"),
    ("reshape_paged_cache", "slot_mapping"),
    ("qk_norm_rope_cache", "positions"),
    ("qk_norm_rope_cache", "slot_mapping"),
    ("causal_conv1d", "slots"),
    ("gated_delta_rule", "slots"),
    ("gated_deltanet", "slots"),
    ("token_logprobs", "token_ids"),
    ("apply_penalties", "slots"),
    ("apply_penalties", "new_tokens"),
    ("ngram_drafts", "slots"),
    ("ngram_drafts", "lengths"),
    ("block_copy", "block_mapping"),
    ("moe_expand", "dst_to_src"),
    ("group_gemm", "dst_to_src"),
]


@pytest.mark.parametrize(("op", "name"), [*INDEXED, ("group_gemm", "tokens_per_expert")])
@pytest.mark.parametrize("index", [600, 2**31, 2**32 + 1, 2**63 - 1])
def test_an_index_past_the_end(op, name, index, device):
    arguments = with_out(op, sample(op, device))
    arguments[name] = arguments[name].long()
    arguments[name].view(-1)[1] = index
    with opforge.override(debug=device.type == "cuda"):
        assert_refused(op, arguments, f"{op}: {name} must .*{index}")
    if device.type == "cuda":
        assert_right(op, arguments)


@pytest.mark.parametrize(
    ("op", "name"), [*INDEXED, ("fused_moe", "topk_ids"), ("moe_compute_index", "topk_ids")]
)
@pytest.mark.parametrize("which", [slice(0, None, 3), slice(None)])
def test_negative_indices_are_padding(op, name, which, device):
    for case in CASES[op]:
        arguments = with_out(op, sample(op, device, case))
        if arguments.get(name) is not None:
            arguments[name].view(-1)[which] = -1
            assert_right(op, arguments)


@pytest.mark.parametrize(
    ("op", "name", "values", "message"),
    [
        ("reshape_paged_cache", "slot_mapping", [0, 3, -1, -1, 3, 9], "once, got 3 twice"),
        ("gated_delta_rule", "slots", [0, 3, -1, -1, 3, 5], "once, got 3 twice"),
        ("group_gemm", "dst_to_src", [0, 1, 2, 3, 4, 0], "once, got 0 twice"),
        ("group_gemm", "tokens_per_expert", [3, -1, 3], "must not be negative, got -1"),
        ("block_copy", "block_mapping", [[0, 1], [2, 1]], "once, got 1 twice"),
        ("block_copy", "block_mapping", [[0, 1], [1, 2]], "both source and destination, got 1"),
    ],
)
def test_conflicting_indices(op, name, values, message, best):
    arguments = {**with_out(op, sample(op, best)), name: torch.tensor(values, device=best)}
    with opforge.override(debug=best.type == "cuda"):
        assert_refused(op, arguments, message)


def test_settings_are_restored_and_checked():
    before = opforge._runtime.current_settings()
    with pytest.raises(KeyError), opforge.override(tier="simt", isa="baseline"):
        assert opforge._runtime.current_settings()[:2] == ("simt", "baseline")
        raise KeyError
    with pytest.raises(ValueError, match="tier must be one of cpu, simt, sm80, sm90, got 'sm70'"):
        opforge.override(tier="sm70").__enter__()
    assert opforge._runtime.current_settings() == before


@pytest.mark.gpu
def test_work_never_moves_to_another_device():
    with opforge.override(tier="cpu"):
        assert_refused("relu", sample("relu", torch.device("cuda")), "capped at cpu, got cuda:0")
