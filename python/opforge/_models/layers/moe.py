"""A mixture of experts: a router, the top k of many gated MLPs, and maybe a shared one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge._models.layers import act_order
from opforge._models.layers.block import Block, Layer, Step, scale_rows
from opforge._models.layers.linear import ColumnParallelLinear, RowParallelLinear, share_inputs
from opforge._ops.elementwise import Activation, gather_rows, scale, vector_add
from opforge._ops.gemm import linear
from opforge._ops.moe import SharedExpert, fused_moe, moe_topk, routed_moe
from opforge._ops.norm import residual_rms_norm, rms_norm
from opforge._ops.weights import Weight, bytes_of


def _routed_experts(layer: Layer, name: str, width: int, own: range, count: int) -> list[Weight]:
    """w13 and w2. They are stored in two tensors, or in three for each expert."""
    loader, hidden_size = layer.loader, layer.hidden_size
    if loader.source.has_matrix(f"{name}.gate_up_proj"):
        ups, down = [("gate_up_proj", 2 * width)], "down_proj"
    else:
        is_numbered = loader.source.has_matrix(f"{name}.0.w1.weight")
        words = ("w1", "w3", "w2") if is_numbered else ("gate_proj", "up_proj", "down_proj")
        gate, up, down = (f"{{}}.{word}.weight" for word in words)
        ups = [(gate, width), (up, width)]
    return [
        loader.experts([(f"{name}.{x}", n, range(n)) for x, n in stored], k, own, count)
        for stored, k in ((ups, hidden_size), ([(down, hidden_size)], width))
    ]


def _shared_expert(layer: Layer, name: str, width: int) -> SharedExpert:
    own = share_inputs(layer, f"{name}.down_proj", width)
    down = RowParallelLinear(layer, f"{name}.down_proj", width, own)
    ups = [(f"{name}.{x}_proj.weight", width, own) for x in ("gate", "up")]
    return SharedExpert(layer.loader.matrix(ups, layer.hidden_size), down.weight)


class _Experts(Block):
    """Each rank has some of the routed experts whole, and some of the shared expert's width."""

    activation: Activation

    def __init__(
        self, layer: Layer, name: str, width: int, count: int, top_k: int, shared: tuple[str, int]
    ) -> None:
        own, (shared_module, shared_width) = layer.ranks.share(count, "experts"), shared
        self.num_experts, self.top_k = count, top_k
        self.w13, self.w2 = _routed_experts(layer, f"{name}.experts", width, own, count)
        self.routed_bytes, self.routed_share = bytes_of(self.w13) + bytes_of(self.w2), top_k / count
        self.shared = None
        if shared_width:
            self.shared = _shared_expert(layer, f"{name}.{shared_module}", shared_width)
        self.scratch = 2 * count + shared_width + (top_k + 1) * (width + layer.hidden_size)
        weights = (self.w13, self.w2, *(self.shared or ()))
        self.is_in_act_order = any(map(act_order.is_in_act_order, weights))
        self.placing: dict[str, Any] = {"expert_offset": own.start}
        if self.is_in_act_order:
            self.placing = {"local_ids": act_order.local_ids(layer.loader, own, count)}
            self.scratch *= 5  # Each slot's input, its int32 order, and the two gathered.

    def mix(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """In place of `x`."""
        options = {"activation": self.activation, "shared": self.shared, "out": x, **self.placing}
        experts = act_order.fused_moe if self.is_in_act_order else fused_moe
        return experts(x, self.w13, self.w2, weights, ids, **options)


class Moe(_Experts):
    """With a softmax router. The shared expert's sigmoid gate is one more row of it."""

    def __init__(
        self,
        layer: Layer,
        norm: str,
        module: str,
        width: int,
        activation: Activation,
        *,
        num_experts: int,
        top_k: int,
        renormalize: bool = True,
        shared_width: int = 0,
    ) -> None:
        name = layer.path(module)
        super().__init__(layer, name, width, num_experts, top_k, ("shared_expert", shared_width))
        self.activation, self.renormalize = activation, renormalize
        gates = [(f"{name}.gate", num_experts, range(num_experts))]
        if shared_width:
            gates.append((f"{name}.shared_expert_gate", 1, range(1)))
        self.router = ColumnParallelLinear(layer, norm, gates)
        self.first_weight = self.router.widest

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        logits, x, residual = self.router(x, residual)
        shared = self.shared and self.shared._replace(token_weights=logits[:, self.num_experts])
        out = (act_order.routed_moe if self.is_in_act_order else routed_moe)(
            x,
            self.w13,
            self.w2,
            logits[:, : self.num_experts],
            self.top_k,
            renormalize=self.renormalize,
            activation=self.activation,
            shared=shared,
            out=x,
            upcoming=self.upcoming,
            **self.placing,
        )
        return out, residual


class BiasedMoe(Block):
    """gpt-oss's: a softmax router and experts that all have biases, and the clamped activation.
    Gate and up rows are stored interleaved. Each rank has some of the experts whole."""

    def __init__(
        self, layer: Layer, norm: str, module: str, width: int, count: int, top_k: int
    ) -> None:
        name, loader, hidden_size = layer.path(module), layer.loader, layer.hidden_size
        own, up, down = (
            layer.ranks.share(count, "experts"),
            f"{name}.experts.gate_up_proj",
            f"{name}.experts.down_proj",
        )
        self.router = ColumnParallelLinear(
            layer, norm, [(f"{name}.router", count, range(count))], bias=True
        )
        self.w13 = loader.experts(
            [(up, width, range(width))] * 2, hidden_size, own, count, is_interleaved=True
        )
        self.w2 = loader.experts(
            [(down, hidden_size, range(hidden_size))], width, own, count, is_interleaved=True
        )
        self.options: dict[str, Any] = {
            "activation": "clamped_swiglu",
            "expert_offset": own.start,
            "w13_bias": loader.take(
                f"{up}_bias",
                (count, 2 * width),
                own,
                arrange=lambda t: torch.cat((t[:, ::2], t[:, 1::2]), 1),
            ),
            "w2_bias": loader.take(f"{down}_bias", (count, hidden_size), own),
        }
        self.num_experts, self.top_k, self.first_weight = count, top_k, self.router.widest
        self.routed_bytes, self.routed_share = bytes_of(self.w13) + bytes_of(self.w2), top_k / count
        self.scratch = 2 * count + (top_k + 1) * (width + hidden_size)

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        logits, x, residual = self.router(x, residual)
        operands = (self.w13, self.w2, logits[:, : self.num_experts], self.top_k)
        return routed_moe(x, *operands, out=x, upcoming=self.upcoming, **self.options), residual


class DeepSeekMoe(_Experts):
    """With float32 scores, and shared experts without a gate. `routing` has the options of
    `moe_topk`. Sigmoid scores come with a bias, which steers only the choice."""

    def __init__(
        self,
        layer: Layer,
        norm: str,
        module: str,
        width: int,
        activation: Activation,
        *,
        num_experts: int,
        top_k: int,
        shared_width: int,
        **routing: Any,
    ) -> None:
        name, loader = layer.path(module), layer.loader
        super().__init__(layer, name, width, num_experts, top_k, ("shared_experts", shared_width))
        self.norm_weight, self.norm_options = layer.norm_weight(norm), layer.norm_options
        rows = (f"{name}.gate.weight", num_experts, range(num_experts))
        self.first_weight = self.router = loader.matrix([rows], layer.hidden_size)
        self.activation, self.routing = activation, routing
        if routing["scoring"] == "sigmoid":
            bias = f"{name}.gate.e_score_correction_bias"
            routing["bias"] = loader.take(bias, (num_experts,), dtype=torch.float32)

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        x, residual = residual_rms_norm(x, residual, self.norm_weight, **self.norm_options)
        logits = linear(x, self.router, out_dtype=torch.float32)
        return self.mix(x, *moe_topk(logits, self.top_k, **self.routing)), residual


class MoeBesideMlp(_Experts):
    """Gemma 4's. The experts, their router and an MLP each norm the stream in their own way, and
    the two results are normed before they are added. Each expert has a factor on its weight."""

    is_reduced = True

    def __init__(
        self, layer: Layer, mlp: Block, activation: Activation, width: int, count: int, top_k: int
    ) -> None:
        name, loader = layer.path("router"), layer.loader
        super().__init__(layer, name.rpartition(".")[0], width, count, top_k, ("", 0))
        self.mlp, self.first_weight, self.activation = mlp, mlp.first_weight, activation
        self.ranks, self.eps = layer.ranks, layer.norm_options["eps"]
        self.router_norm = loader.take(f"{name}.scale", (layer.hidden_size,))
        rows = (f"{name}.proj.weight", count, range(count))
        self.router = loader.matrix([rows], layer.hidden_size)
        self.factors = loader.take(f"{name}.per_expert_scale", (count,), dtype=torch.float32)
        self.input_norm = layer.norm_weight("pre_feedforward_layernorm_2")
        self.output_norms = [layer.norm_weight(f"post_feedforward_layernorm_{i}") for i in (1, 2)]
        self.scratch += mlp.scratch + 4 * layer.hidden_size

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        dense, residual = self.mlp(x, residual, step, pools)
        normed = rms_norm(residual, self.router_norm, self.eps)
        logits = linear(normed, self.router, out_dtype=torch.float32)
        weights, ids = moe_topk(scale(logits, x.shape[1] ** -0.5, out=logits), self.top_k)
        factors = gather_rows(self.factors[:, None], ids.flatten())
        weights = scale_rows(weights.view(-1, 1), factors).view_as(weights)
        x = rms_norm(residual, self.input_norm, self.eps, out=normed)
        routed = self.mix(x, weights, ids)
        parts = zip((dense, routed), self.output_norms, strict=True)
        dense, routed = (rms_norm(self.ranks.add(y), weight, self.eps) for y, weight in parts)
        return vector_add(dense, routed, out=dense), residual
