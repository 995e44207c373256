"""The rows of the table, and the work that each must do at the least."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from opforge._checks.cases import Case, tensors_in
from opforge._checks.samples import Arguments


class Row(NamedTuple):
    name: str
    op: str
    case: Case
    # In a sweep.
    series: str | None = None
    tokens: int | None = None


# Experts, top-k, hidden size and expert width.
_MODELS = {
    "qwen35": (256, 8, 2048, 512),
    "qwen35-i256": (256, 8, 2048, 256),
    "qwen35-i128": (256, 8, 2048, 128),
    "qwen397": (512, 10, 4096, 1024),
    "qwen3": (128, 8, 2048, 768),
    "mixtral": (8, 2, 4096, 14336),
    "wide": (16, 2, 3584, 4736),
    "small": (16, 2, 2048, 512),
}


def plain_row(op: str, *sizes: int, **options: object) -> Row:
    """Named after its operator, its sizes, and the options that are switched on."""
    flags = [name for name, value in options.items() if value is True]
    return Row("/".join([op, *map(str, sizes), *flags]), op, Case(*sizes, **options))


def moe_row(model: str, num_tokens: int, kind: str | None = None, skewed: bool = False) -> Row:
    variant = (f"-{kind.removesuffix('a')}" if kind else "") + "-skewed" * skewed
    case = Case(num_tokens, *_MODELS[model], kind=kind, skewed=skewed)
    return Row(f"moe/{model}{variant}/{num_tokens}", "fused_moe", case)


def _moe(model: str, *token_counts: int, kind: str | None = None) -> list[Row]:
    return [moe_row(model, count, kind) for count in token_counts]


def _quantised_linear(kind: str, *sizes: int) -> Row:
    name = "/".join([f"linear-{kind.removesuffix('a')}", *map(str, sizes)])
    return Row(name, "linear", Case(*sizes, kind=kind))


def attention_row(phase: str, head_dim: int, num_seqs: int, length: int) -> Row:
    heads = (16, 2) if head_dim == 256 else (32, 8)
    case = Case(num_seqs, *heads, head_dim, length, q_len=1 if phase == "decode" else length)
    return Row(f"{phase}/{head_dim}/{num_seqs}/{length}", "paged_attention", case)


def gdn_row(num_seqs: int, length: int) -> Row:
    case = Case(num_seqs, length, 16, 32, 128, 128)
    return Row(f"gdn/{num_seqs}/{length}", "gated_delta_rule", case)


def sample_row(num_rows: int, name: str = "", **options: object) -> Row:
    case = Case(num_rows, 248320, fp32=True, **(options or {"top_k": 20, "top_p": 0.95}))
    return Row(f"sample/{num_rows}{name}", "sample", case)


def _other_rows(tokens: int, experts: int, slots: int) -> list[Row]:
    """One row for each operator that has no row of its own for a device."""
    return [
        plain_row("residual_rms_norm", tokens, 4096),
        plain_row("gated_rms_norm", tokens * 32, 128),
        plain_row("act_and_mul", tokens * 8, 1024, activation="silu"),
        plain_row("gelu_and_mul", tokens, 9472),
        plain_row("gelu_tanh_and_mul", tokens, 9472),
        plain_row("sigmoid_gate", tokens, 4096),
        plain_row("quantize_fp8", tokens, 4096),
        plain_row("reduce_max", tokens, 4096),
        plain_row("copy", tokens, 4096),
        plain_row("gather_rows", tokens, tokens * 4, 2048),
        plain_row("gather_columns", tokens, 4096, 4096),
        plain_row("vector_add", tokens, 4096),
        plain_row("relu", tokens, 4096),
        plain_row("rotary_embedding", tokens, 32, 8, 128),
        plain_row("qk_norm_rope_cache", tokens, 16, 2, 256, rot=64),
        plain_row("reshape_paged_cache", tokens, 8, 128),
        plain_row("block_copy", tokens // 128, 32, 16, 8, 128),
        plain_row("batched_gemm", experts // 8, 256, 1024, 1024),
        plain_row("batched_gemm", experts // 8, 256, 1024, 1024, transposed=True),
        plain_row("moe_topk", tokens, 256, 8),
        plain_row("moe_compute_index", tokens, 256, 8),
        plain_row("moe_expand", tokens // 2, 8, 2048),
        plain_row("group_gemm", slots, experts, 1024, 2048),
        plain_row("moe_combine", tokens // 2, 8, 2048),
        plain_row("varlen_attention", 2, 32, 8, 128, tokens // 4, q_len=tokens // 4),
        plain_row("merge_attention_states", tokens, 32, 128),
        plain_row("causal_conv1d", 64, 1, 8192),
        plain_row("causal_conv1d", 2, tokens // 4, 8192),
        plain_row("gated_deltanet", 1, 1, 16, 32, 128, 128),
        plain_row("norm_linear", 1, 12352, 2048),
        plain_row("routed_moe", 1, experts, 8, 2048, 512),
        plain_row("gdn_gating", tokens, 32),
    ]


def rows_for(device: torch.device) -> list[Row]:
    if device.type == "cpu":
        return [
            *_moe("small", 1, 16, 256),
            _quantised_linear("fp8", 1, 12288, 2048),
            _quantised_linear("int4", 1, 12288, 2048),
            plain_row("linear", 1, 12288, 2048),
            plain_row("linear", 16, 2048, 4096),
            plain_row("linear", 256, 2048, 2048),
            plain_row("rms_norm", 200, 3584),
            plain_row("rms_norm", 16384, 128),
            plain_row("fused_add_rms_norm", 512, 4096),
            plain_row("silu_and_mul", 200, 9472),
            plain_row("softmax", 1, 248320),
            plain_row("softmax", 512, 4096),
            plain_row("reduce_sum", 1, 2**24),
            attention_row("decode", 128, 1, 4096),
            attention_row("decode", 256, 8, 1024),
            attention_row("prefill", 128, 1, 512),
            attention_row("prefill", 256, 1, 512),
            gdn_row(1, 1),
            gdn_row(8, 1),
            gdn_row(1, 256),
            sample_row(1),
            sample_row(8, "/nucleus", top_p=0.95),
            *_other_rows(512, 16, 512),
        ]
    return [
        *_moe("qwen35", 1, 16, 128, 1024, 8192),
        *_moe("qwen3", 1, 8192),
        *_moe("mixtral", 1, 8192),
        *_moe("wide", 1024, 8192),
        *_moe("qwen35", 1, 16, 128, 8192, kind="fp8a"),
        *_moe("qwen35", 1, 16, 128, 8192, kind="int4"),
        _quantised_linear("fp8a", 1, 12288, 2048),
        _quantised_linear("fp8a", 8192, 8192, 8192),
        _quantised_linear("int4", 1, 12288, 2048),
        plain_row("linear", 1, 12288, 2048),
        plain_row("linear", 1, 2048, 4096),
        plain_row("linear", 16, 2048, 4096),
        plain_row("linear", 1, 256, 2048),
        plain_row("linear", 1, 248320, 2048),
        plain_row("linear", 8192, 8192, 8192),
        plain_row("rms_norm", 200, 3584),
        plain_row("rms_norm", 16384, 4096),
        plain_row("rms_norm", 262144, 128),
        plain_row("fused_add_rms_norm", 16384, 4096),
        plain_row("silu_and_mul", 200, 9472),
        plain_row("silu_and_mul", 16384, 9472),
        plain_row("softmax", 1, 248320),
        plain_row("softmax", 16384, 4096),
        plain_row("reduce_sum", 1, 2**27),
        attention_row("decode", 128, 1, 4096),
        attention_row("decode", 128, 64, 4096),
        attention_row("decode", 256, 1, 4096),
        attention_row("decode", 256, 1, 32768),
        attention_row("decode", 256, 64, 4096),
        Row("decode-fp8/256/64/4096", "paged_attention", Case(64, 16, 2, 256, 4096, e4m3=True)),
        # The same number of keys, evenly and as one sequence of 32,768 with 63 of 256.
        attention_row("decode", 128, 64, 764),
        Row("decode/128/64/ragged", "paged_attention", Case(64, 32, 8, 128, 256, longest=32768)),
        attention_row("prefill", 128, 8, 1024),
        attention_row("prefill", 128, 1, 8192),
        attention_row("prefill", 256, 1, 8192),
        gdn_row(1, 1),
        gdn_row(64, 1),
        gdn_row(1, 8192),
        gdn_row(8, 1024),
        sample_row(1),
        sample_row(64),
        sample_row(1, "/nucleus", top_p=0.95),
        sample_row(64, "/nucleus", top_p=0.95),
        *_other_rows(16384, 256, 65536),
    ]


def _size(value: object) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(value))


def bytes_moved(op: str, a: Arguments, outputs: list[Tensor]) -> int:
    """Each input that is needed read once, and each output written once."""
    if op == "fused_moe":
        used = len(a["topk_ids"].unique())
        return used * _size([a["w13"], a["w2"]]) // int(a["w2"].shape[0]) + _size([a["x"], outputs])
    if op == "routed_moe":
        return bytes_moved("fused_moe", {**a, "topk_ids": a["logits"].topk(a["top_k"])[1]}, outputs)
    if op == "gather_rows":
        return len(a["indices"].unique()) * _size(a["x"][0]) + _size(outputs)
    if op == "paged_attention":
        return 2 * int(a["seq_lens"].sum()) * _size(a["key_cache"][0, 0]) + _size([a["q"], outputs])
    if op == "reshape_paged_cache":
        return 2 * _size([a["key"], a["value"]])
    if op == "qk_norm_rope_cache":
        return 2 * _size([a["query"], a["key"], a["value"]])
    if op == "block_copy":
        return len(a["block_mapping"].unique()) * _size([pool[0] for pool in outputs])
    return _size([a, outputs])


def operations(op: str, a: Arguments, outputs: list[Tensor]) -> int:
    """Floating-point operations of matrix products. Other arithmetic is not counted."""
    if op == "fused_moe":
        return int(6 * a["topk_ids"].numel() * math.prod(a["w2"].shape[1:]))
    if op in ("paged_attention", "varlen_attention"):
        kv_lens = (a["seq_lens"] if "seq_lens" in a else a["cu_seqlens_k"].diff()).long()
        q_lens = 1 if a["cu_seqlens_q"] is None else a["cu_seqlens_q"].diff()
        causal_pairs = q_lens * kv_lens - q_lens * (q_lens - 1) // 2
        return int(4 * causal_pairs.sum() * a["q"][0].numel())
    if op in ("linear", "group_gemm", "batched_gemm"):
        return int(2 * outputs[0].numel() * a["a" if op == "batched_gemm" else "x"].shape[-1])
    return 0
