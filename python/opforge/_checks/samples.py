"""Random arguments for the operators, from their sizes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opforge._ops.moe import SharedExpert
from opforge._ops.weights import Fp8Weight, Int4Weight, Weight

Arguments = dict[str, Any]


def _offsets(lengths: Tensor) -> Tensor:
    return torch.cat((lengths.new_zeros(1), lengths.cumsum(0))).int()


class Samples:
    """Each method named after an operator takes sizes and options, and returns its arguments."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(
        self, *shape: int, deviation: float = 1.0, dtype: torch.dtype | None = None
    ) -> Tensor:
        empty = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        return empty.normal_(0, deviation, generator=self._generator)

    def weights(self, *shape: int) -> Tensor:
        return self.normal(*shape, deviation=max(shape[-1], 1) ** -0.5)

    def stored(self, kind: str | None, *shape: int) -> Weight:
        """Weights as "fp8", "fp8a" which lets activations be quantised, "fp8r" which has a float32
        scale for every row, or "int4" and a group size."""
        weights = self.weights(*shape)
        if kind is None:
            return weights
        if kind.startswith("int4"):
            return Int4Weight.quantize(weights, group_size=int(kind[5:] or 128))
        fp8 = Fp8Weight.quantize(weights)
        scale = (
            fp8.scale.repeat_interleave(128, -2)[..., : shape[-2], :]
            if kind == "fp8r"
            else fp8.scale
        )
        scale = scale * self.normal(*scale.shape, deviation=0.3, dtype=torch.float32).exp()
        return Fp8Weight(
            fp8.data,
            scale if kind == "fp8r" else scale.bfloat16(),
            quantize_activations=kind != "fp8",
        )

    def integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator, device=self.device)

    def distinct(self, limit: int, count: int) -> Tensor:
        return torch.randperm(limit, generator=self._generator, device=self.device)[:count]

    def lengths(self, num_seqs: int, mean: int, ragged: bool) -> Tensor:
        """Ragged ones vary around `mean`, with the same total under every seed."""
        if not ragged or num_seqs == 0 or mean == 1:
            return torch.full((num_seqs,), mean, device=self.device)
        pattern = torch.tensor([mean + 1, 1, 2 * mean - 1, 0, mean // 2, 2], device=self.device)
        return pattern.repeat(num_seqs)[:num_seqs][self.distinct(num_seqs, num_seqs)]

    def routing(
        self, num_tokens: int, num_experts: int, top_k: int, skewed: bool = False
    ) -> Arguments:
        """If skewed, a tenth of the experts take about four fifths of the slots."""
        logits = self.normal(num_tokens, num_experts, dtype=torch.float32)
        logits[:, ::10] += 2 * skewed
        best = logits.topk(top_k)
        return {"topk_weights": best.values.softmax(-1), "topk_ids": best.indices.int()}

    def _rows(self, *shape: int, **options: Any) -> Arguments:
        return {"x": self.normal(*shape), **options}

    copy = relu = reduce_sum = reduce_max = softmax = quantize_fp8 = _rows
    act_and_mul = silu_and_mul = gelu_and_mul = gelu_tanh_and_mul = _rows

    def gather_rows(self, count: int, num_rows: int, width: int) -> Arguments:
        return self._rows(num_rows, width, indices=self.integers(num_rows, count))

    def gather_columns(
        self, num_tokens: int, width: int, count: int, per_token: bool = False
    ) -> Arguments:
        shape = (num_tokens, count) if per_token else (count,)
        return self._rows(num_tokens, width, indices=self.integers(width, *shape))

    def vector_add(self, *shape: int) -> Arguments:
        return {"a": self.normal(*shape), "b": self.normal(*shape)}

    def sigmoid_gate(self, *shape: int) -> Arguments:
        return self._rows(*shape, gate=self.normal(*shape, deviation=3))

    def rms_norm(self, *shape: int, fp32_weight: bool = False, **options: Any) -> Arguments:
        weight = self.normal(shape[-1], dtype=torch.float32 if fp32_weight else None)
        return self._rows(*shape, weight=weight, **options)

    def fused_add_rms_norm(self, *shape: int, **options: Any) -> Arguments:
        return {**self.rms_norm(*shape), "residual": self.normal(*shape), **options}

    def residual_rms_norm(self, *shape: int, with_bias: bool = False, **options: Any) -> Arguments:
        bias = self.normal(shape[-1]) if with_bias else None
        return self.fused_add_rms_norm(*shape, bias=bias, **options)

    def gated_rms_norm(self, *shape: int, **options: Any) -> Arguments:
        return self.rms_norm(*shape, gate=self.normal(*shape), **options)

    def rotary_embedding(
        self,
        num_tokens: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        rot: int | None = None,
        axes: int = 0,
        fp32_table: bool = True,
        **options: Any,
    ) -> Arguments:
        half, max_position = (rot or head_dim) // 2, 512
        frequencies = 1e4 ** -(torch.arange(half, device=self.device) / half)
        angles = torch.arange(max_position, device=self.device)[:, None] * frequencies
        table = torch.cat((angles.cos(), angles.sin()), dim=1)
        return {
            "positions": self.integers(max_position, *([axes] if axes else []), num_tokens),
            "query": self.normal(num_tokens, num_heads * head_dim),
            "key": self.normal(num_tokens, num_kv_heads, head_dim) if num_kv_heads else None,
            "head_dim": head_dim,
            "cos_sin_cache": table if fp32_table else table.to(self.dtype),
            "position_axes": self.integers(axes, half) if axes else None,
            **options,
        }

    def reshape_paged_cache(
        self,
        num_tokens: int,
        num_kv_heads: int,
        head_dim: int,
        block_size: int = 16,
        e4m3: bool = False,
        **options: Any,
    ) -> Arguments:
        num_blocks = num_tokens // block_size + 3
        arguments = {"slot_mapping": self.distinct(num_blocks * block_size, num_tokens)}
        for name in ("key", "value"):
            arguments[name] = self.normal(num_tokens, num_kv_heads, head_dim)
            cache = self.normal(num_blocks, block_size, num_kv_heads, head_dim)
            arguments[f"{name}_cache"] = cache.to(torch.float8_e4m3fn) if e4m3 else cache
        if e4m3:
            arguments["k_scale"] = torch.full((1,), 0.004, device=self.device)
            arguments["v_scale"] = self.normal(num_kv_heads, dtype=torch.float32).exp()
        return {**arguments, **options}

    def qk_norm_rope_cache(
        self,
        num_tokens: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        e4m3: bool = False,
        **options: Any,
    ) -> Arguments:
        weights = {"q_weight": self.normal(head_dim), "k_weight": self.normal(head_dim)}
        rope = self.rotary_embedding(num_tokens, num_heads, num_kv_heads, head_dim, **options)
        del rope["head_dim"]
        cache = self.reshape_paged_cache(num_tokens, num_kv_heads, head_dim, e4m3=e4m3)
        return {**weights, **cache, **rope}

    def block_copy(self, num_pairs: int, num_layers: int, *block: int, **options: Any) -> Arguments:
        num_blocks = 2 * num_pairs + 1
        blocks = self.distinct(num_blocks, num_blocks)
        sources = blocks[num_pairs:][self.integers(num_pairs + 1, num_pairs)]
        return {
            "key_caches": [self.normal(num_blocks, *block) for _ in range(num_layers)],
            "value_caches": [self.normal(num_blocks, *block) for _ in range(num_layers)],
            "block_mapping": torch.stack((sources, blocks[:num_pairs]), dim=1),
            **options,
        }

    def linear(
        self, m: int, n: int, k: int, with_bias: bool = False, kind: str | None = None
    ) -> Arguments:
        return self._rows(
            m, k, weight=self.stored(kind, n, k), bias=self.normal(n) if with_bias else None
        )

    def norm_linear(
        self,
        m: int,
        n: int,
        k: int,
        with_bias: bool = False,
        kind: str | None = None,
        **options: Any,
    ) -> Arguments:
        norm = {"residual": self.normal(m, k), "norm_weight": self.normal(k)}
        return {**self.linear(m, n, k, with_bias, kind), **norm, **options}

    def batched_gemm(
        self, batch: int, m: int, n: int, k: int, transposed: bool = False
    ) -> Arguments:
        b = self.weights(batch, n, k).mT
        return {"a": self.normal(batch, m, k), "b": b if transposed else b.contiguous()}

    def group_gemm(
        self,
        m: int,
        num_experts: int,
        n: int,
        k: int,
        scatter: bool = False,
        spare: int = 0,
        kind: str | None = None,
    ) -> Arguments:
        """The last `spare` rows belong to no expert."""
        counts = self.integers(num_experts, m).bincount(minlength=num_experts)
        return {
            "x": self.normal(m + spare, k),
            "weight": self.stored(kind, num_experts, n, k),
            "tokens_per_expert": counts.int(),
            "dst_to_src": self.distinct(m + spare, m + spare).int() if scatter else None,
        }

    def moe_topk(
        self, num_tokens: int, num_experts: int, top_k: int, with_bias: bool = False, **options: Any
    ) -> Arguments:
        bias = self.normal(num_experts, deviation=0.1, dtype=torch.float32) if with_bias else None
        return {
            "logits": self.normal(num_tokens, num_experts),
            "top_k": top_k,
            "bias": bias,
            **options,
        }

    def moe_compute_index(self, num_tokens: int, num_experts: int, top_k: int) -> Arguments:
        ids = self.routing(num_tokens, num_experts, top_k)["topk_ids"]
        return {"topk_ids": ids, "num_experts": num_experts}

    def moe_expand(self, num_tokens: int, top_k: int, hidden_size: int) -> Arguments:
        order = self.distinct(num_tokens * top_k, num_tokens * top_k).int()
        return self._rows(num_tokens, hidden_size, dst_to_src=order, top_k=top_k)

    def moe_combine(self, num_tokens: int, top_k: int, hidden_size: int) -> Arguments:
        weights = self.routing(num_tokens, top_k, top_k)["topk_weights"]
        return {"y": self.normal(num_tokens * top_k, hidden_size), "topk_weights": weights}

    def fused_moe(
        self,
        num_tokens: int,
        num_experts: int,
        top_k: int,
        hidden_size: int,
        width: int,
        shared_width: int = 0,
        kind: str | None = None,
        shared_kind: str | None = None,
        skewed: bool = False,
        **options: Any,
    ) -> Arguments:
        if shared_width:
            options["shared"] = SharedExpert(
                self.stored(shared_kind, 2 * shared_width, hidden_size),
                self.stored(shared_kind, hidden_size, shared_width),
                self.normal(num_tokens, 1).sigmoid(),
            )
        return {
            "x": self.normal(num_tokens, hidden_size),
            "w13": self.stored(kind, num_experts, 2 * width, hidden_size),
            "w2": self.stored(kind, num_experts, hidden_size, width),
            **self.routing(num_tokens, num_experts, top_k, skewed),
            **options,
        }

    def routed_moe(
        self,
        num_tokens: int,
        num_experts: int,
        top_k: int,
        *sizes: Any,
        elsewhere: int = 0,
        **options: Any,
    ) -> Arguments:
        """Beside the local experts there are `elsewhere` more."""
        arguments = self.fused_moe(num_tokens, num_experts, top_k, *sizes, **options)
        del arguments["topk_weights"], arguments["topk_ids"]
        logits = self.normal(num_tokens, num_experts + elsewhere)
        return {**arguments, "logits": logits, "top_k": top_k}

    def _attention(
        self,
        num_seqs: int,
        num_heads: int,
        head_dim: int,
        kv_len: int,
        q_len: int = 1,
        ragged: bool = False,
        extras: bool = False,
        **options: Any,
    ) -> tuple[Arguments, Tensor]:
        """All but the keys and values, and the sequences' lengths.

        If ragged, two tokens belong to no sequence, and some sequences have more queries than keys.
        """
        q_lens = self.lengths(num_seqs, q_len, ragged)
        padding = 2 if ragged and q_len > 1 and num_seqs else 0
        options["q"] = self.normal(int(q_lens.sum()) + padding, num_heads, head_dim)
        options["cu_seqlens_q"] = _offsets(q_lens)
        if extras:
            options["kv_starts"] = self.integers(kv_len // 2, num_seqs).int()
            options["alibi_slopes"] = self.normal(num_heads, dtype=torch.float32).abs() / 50
            options["sinks"] = self.normal(num_heads)
        return options, self.lengths(num_seqs, kv_len, ragged)

    def _keys_and_values(self, names: tuple[str, str], e4m3: bool, *shape: int) -> Arguments:
        if not e4m3 or self.dtype == torch.float32:
            return {name: self.normal(*shape) for name in names}
        return {
            **{name: self.normal(*shape, deviation=20).to(torch.float8_e4m3fn) for name in names},
            "k_scale": self.normal(shape[-2], dtype=torch.float32).sigmoid() / 10,
            "v_scale": torch.full((1,), 0.07, device=self.device),
        }

    def paged_attention(
        self,
        num_seqs: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        kv_len: int,
        block_size: int = 16,
        e4m3: bool = False,
        longest: int = 0,
        **options: Any,
    ) -> Arguments:
        """Blocks are shuffled, and unused entries are -1. `longest` sets the first length."""
        arguments, seq_lens = self._attention(num_seqs, num_heads, head_dim, kv_len, **options)
        if options.get("q_len", 1) == 1:
            arguments["cu_seqlens_q"] = None
        if longest:
            seq_lens[0] = longest
        counts = (seq_lens + block_size - 1) // block_size
        used = torch.arange(max(counts.tolist(), default=0), device=self.device) < counts[:, None]
        shape = (int(counts.sum()) + 1, block_size, num_kv_heads, head_dim)
        table = torch.full_like(used, -1, dtype=torch.int32)
        return {
            **arguments,
            **self._keys_and_values(("key_cache", "value_cache"), e4m3, *shape),
            "block_table": table.masked_scatter(used, self.distinct(shape[0], shape[0]).int()),
            "seq_lens": seq_lens.int(),
        }

    def varlen_attention(
        self,
        num_seqs: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        kv_len: int,
        e4m3: bool = False,
        **options: Any,
    ) -> Arguments:
        arguments, lengths = self._attention(num_seqs, num_heads, head_dim, kv_len, **options)
        packed = self._keys_and_values(("k", "v"), e4m3, int(lengths.sum()), num_kv_heads, head_dim)
        return {**arguments, **packed, "cu_seqlens_k": _offsets(lengths)}

    def merge_attention_states(self, *shape: int) -> Arguments:
        lse = partial(self.normal, *shape[:-1], deviation=3, dtype=torch.float32)
        return {
            "out_a": self.normal(*shape),
            "lse_a": lse(),
            "out_b": self.normal(*shape),
            "lse_b": lse(),
        }

    def _sequences(self, num_seqs: int, length: int, ragged: bool) -> tuple[Arguments, int, int]:
        """With the numbers of tokens and slots. If ragged, slots are shuffled, every third sequence
        is new, and some tokens at either end belong to none."""
        offsets = _offsets(self.lengths(num_seqs, length, ragged))
        margin = 2 if ragged and length > 1 and num_seqs else 0
        arguments: Arguments = {"cu_seqlens": offsets + margin if length > 1 else None}
        if ragged:
            arguments["slots"] = self.distinct(num_seqs + 2, num_seqs)
            arguments["has_state"] = self.distinct(num_seqs, num_seqs) % 3 != 2
        return arguments, int(offsets[-1]) + 2 * margin, num_seqs + 2 * ragged

    def causal_conv1d(
        self,
        num_seqs: int,
        length: int,
        channels: int,
        width: int = 4,
        ragged: bool = False,
        transposed: bool = False,
        **options: Any,
    ) -> Arguments:
        sequences, num_tokens, num_slots = self._sequences(num_seqs, length, ragged)
        state = self.normal(num_slots, channels, width - 1).mT
        options["state"] = state if transposed else state.contiguous()
        if ragged:
            options["bias"] = self.normal(channels)
        weight = self.weights(channels, width)
        return self._rows(num_tokens, channels, weight=weight, **sequences, **options)

    def gdn_gating(self, *shape: int) -> Arguments:
        return {
            "a": self.normal(*shape, deviation=6),
            "b": self.normal(*shape, deviation=3),
            "a_log": self.normal(shape[-1], dtype=torch.float32),
            "dt_bias": self.normal(shape[-1]),
        }

    def gated_delta_rule(
        self,
        num_seqs: int,
        length: int,
        num_k_heads: int,
        num_v_heads: int,
        key_dim: int,
        value_dim: int,
        ragged: bool = False,
        transposed: bool = False,
        **options: Any,
    ) -> Arguments:
        """Heads range from forgetting within a token to remembering for thousands."""
        sequences, num_tokens, num_slots = self._sequences(num_seqs, length, ragged)
        gates = partial(self.normal, num_tokens, num_v_heads, dtype=torch.float32)
        keys = self.normal if options.get("normalize_qk", True) else self.weights
        state = self.normal(num_slots, num_v_heads, value_dim, key_dim, dtype=torch.float32).mT / 8
        return {
            "q": keys(num_tokens, num_k_heads, key_dim),
            "k": keys(num_tokens, num_k_heads, key_dim),
            "v": self.normal(num_tokens, num_v_heads, value_dim),
            "g": -(gates() + torch.linspace(-8, 0, num_v_heads, device=self.device)).exp(),
            "beta": gates().sigmoid(),
            "state": state if transposed else state.contiguous(),
            **sequences,
            **options,
        }

    def gated_deltanet(self, *sizes: Any, width: int = 4, **options: Any) -> Arguments:
        """Takes what `gated_delta_rule` does."""
        arguments = self.gated_delta_rule(*sizes, **options)
        q, k, v, g, _ = (arguments.pop(name) for name in ("q", "k", "v", "g", "beta"))
        qkv = torch.cat([x.flatten(1) for x in (q, k, v)], dim=1)
        return {
            **arguments,
            **self.gdn_gating(*g.shape),
            "qkv": qkv,
            "z": self.normal(*v.shape).flatten(1),
            "conv_weight": self.weights(qkv.shape[1], width),
            "norm_weight": self.normal(v.shape[2]),
            "conv_state": self.normal(len(arguments["state"]), width - 1, qkv.shape[1]),
        }

    def sample(
        self,
        num_rows: int,
        vocabulary: int,
        per_row: bool = False,
        fp32: bool = False,
        **options: Any,
    ) -> Arguments:
        def one_of(*values: float) -> Tensor:
            return torch.tensor(values, device=self.device)[self.integers(len(values), num_rows)]

        if per_row:
            options["temperature"] = one_of(0.0, 0.3, 1.0, 1.0, 4.0)
            options["top_k"] = one_of(0, 0, 0, 2, 20, 300)
            options["top_p"] = one_of(1.0, 0.95, 0.3)
            options["min_p"] = one_of(0.0, 0.0, 0.05)
            options["steps"] = self.integers(1000, num_rows)
        dtype = torch.float32 if fp32 else None
        logits = self.normal(num_rows, vocabulary, dtype=dtype)
        return {"logits": logits, "seeds": self.integers(2**31, num_rows), **options}
