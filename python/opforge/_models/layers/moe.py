"""A mixture of experts: a router, the top k of many gated MLPs, and maybe a shared one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge._models.layers import act_order, branch
from opforge._models.layers.block import Block, Layer, Step
from opforge._models.layers.linear import ColumnParallelLinear, RowParallelLinear, share_inputs
from opforge._ops.elementwise import Activation
from opforge._ops.gemm import norm_linear
from opforge._ops.moe import SharedExpert, routed_moe
from opforge._ops.norm import rms_norm, rms_norm_add
from opforge._ops.weights import Weight, bytes_of


def _shared_expert(layer: Layer, name: str, width: int) -> SharedExpert:
    own = share_inputs(layer, f"{name}.down_proj", width)
    down = RowParallelLinear(layer, f"{name}.down_proj", width, own)
    ups = [(f"{name}.{x}_proj.weight", width, own) for x in ("gate", "up")]
    return SharedExpert(layer.loader.matrix(ups, layer.hidden_size), down.weight)


class _Experts(Block):
    """Each rank has some of the routed experts whole, and some of the shared expert's width."""

    def __init__(
        self,
        layer: Layer,
        experts: str,
        width: int,
        count: int,
        top_k: int,
        shared: SharedExpert | None = None,
        **options: Any,
    ) -> None:
        """`options` are those of `routed_moe`."""
        self.own = layer.ranks.share(count, "experts")
        self.num_experts, self.top_k, self.shared = count, top_k, shared
        self.w13, self.w2 = self.read_experts(layer, experts, width)
        self.routed_bytes, self.routed_share = bytes_of(self.w13) + bytes_of(self.w2), top_k / count
        shared_width = shared.w2.shape[1] if shared else 0
        self.scratch = 2 * count + shared_width + (top_k + 1) * (width + layer.hidden_size)
        weights = (self.w13, self.w2, *(shared or ()))
        self.is_in_act_order = any(map(act_order.is_in_act_order, weights))
        self.options: dict[str, Any] = options | {"expert_offset": self.own.start}
        if self.is_in_act_order:
            self.options = options | {
                "local_ids": act_order.local_ids(layer.loader, self.own, count)
            }
            self.scratch *= 5  # Each slot's input, its int32 order, and the two gathered.

    def read_experts(self, layer: Layer, name: str, width: int) -> list[Weight]:
        """w13 and w2. They are stored in two tensors, or in three for each expert."""
        loader, hidden_size = layer.loader, layer.hidden_size
        if loader.source.has_matrix(f"{name}.gate_up_proj"):
            ups, down = [("gate_up_proj", 2 * width)], "down_proj"
        else:
            is_numbered = loader.source.has_matrix(f"{name}.0.w1.weight")
            words = ("w1", "w3", "w2") if is_numbered else ("gate_proj", "up_proj", "down_proj")
            gate, up, down = (f"{{}}.{word}.weight" for word in words)
            ups = [(gate, width), (up, width)]
        place = (self.own, self.num_experts)
        return [
            loader.experts([(f"{name}.{x}", n, range(n)) for x, n in stored], k, *place)
            for stored, k in ((ups, hidden_size), ([(down, hidden_size)], width))
        ]

    def mix(self, x: Tensor, logits: Tensor, shared_logits: Tensor | None = None) -> Tensor:
        """In place of `x`."""
        shared = self.shared and self.shared._replace(token_weights=shared_logits)
        operands = (x, self.w13, self.w2, logits[:, : self.num_experts], self.top_k)
        if self.is_in_act_order:
            return act_order.routed_moe(*operands, shared=shared, out=x, **self.options)
        return routed_moe(*operands, shared=shared, out=x, upcoming=self.upcoming, **self.options)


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
        name, shared = layer.path(module), None
        gates = [(f"{name}.gate", num_experts, range(num_experts))]
        if shared_width:
            gates.append((f"{name}.shared_expert_gate", 1, range(1)))
            shared = _shared_expert(layer, f"{name}.shared_expert", shared_width)
        options = {"activation": activation, "renormalize": renormalize}
        super().__init__(layer, f"{name}.experts", width, num_experts, top_k, shared, **options)
        self.router = ColumnParallelLinear(layer, norm, gates)
        self.first_weight = self.router.widest

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        logits, x, residual = self.router(x, residual)
        return self.mix(x, logits, logits[:, self.num_experts] if self.shared else None), residual


class BiasedMoe(_Experts):
    """gpt-oss's: a softmax router and experts that all have biases, and the clamped activation.
    Gate and up rows are stored interleaved."""

    def __init__(
        self, layer: Layer, norm: str, module: str, width: int, count: int, top_k: int
    ) -> None:
        name, take = layer.path(module), layer.loader.take
        super().__init__(layer, f"{name}.experts", width, count, top_k, activation="clamped_swiglu")
        self.options["w13_bias"] = take(
            f"{name}.experts.gate_up_proj_bias",
            (count, 2 * width),
            self.own,
            arrange=lambda t: torch.cat((t[:, ::2], t[:, 1::2]), 1),
        )
        down_bias = f"{name}.experts.down_proj_bias"
        self.options["w2_bias"] = take(down_bias, (count, layer.hidden_size), self.own)
        rows = (f"{name}.router", count, range(count))
        self.router = ColumnParallelLinear(layer, norm, [rows], bias=True)
        self.first_weight = self.router.widest

    def read_experts(self, layer: Layer, name: str, width: int) -> list[Weight]:
        hidden_size, place = layer.hidden_size, (self.own, self.num_experts)
        ups = [(f"{name}.gate_up_proj", width, range(width))] * 2
        down = [(f"{name}.down_proj", hidden_size, range(hidden_size))]
        return [
            layer.loader.experts(parts, depth, *place, is_interleaved=True)
            for parts, depth in ((ups, hidden_size), (down, width))
        ]

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        logits, x, residual = self.router(x, residual)
        return self.mix(x, logits), residual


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
        if routing["scoring"] == "sigmoid":
            bias = f"{name}.gate.e_score_correction_bias"
            routing["bias"] = loader.take(bias, (num_experts,), dtype=torch.float32)
        shared = _shared_expert(layer, f"{name}.shared_experts", shared_width)
        sizes = (width, num_experts, top_k)
        super().__init__(layer, f"{name}.experts", *sizes, shared, activation=activation, **routing)
        self.norm_weight, self.norm_options = layer.norm_weight(norm), layer.norm_options
        rows = (f"{name}.gate.weight", num_experts, range(num_experts))
        self.first_weight = self.router = loader.matrix([rows], layer.hidden_size)

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        logits, x, residual = norm_linear(
            x, residual, self.norm_weight, self.router, **self.norm_options, out_dtype=torch.float32
        )
        return self.mix(x, logits), residual


class MoeBesideMlp(_Experts):
    """Gemma 4's. The experts, their router and an MLP each norm the stream in their own way, and
    the two results are normed before they are added. Each expert has a factor on its weight."""

    is_reduced = True

    def __init__(
        self, layer: Layer, mlp: Block, activation: Activation, width: int, count: int, top_k: int
    ) -> None:
        name, loader, size = layer.path("router"), layer.loader, layer.hidden_size
        factors = loader.take(f"{name}.per_expert_scale", (count,), dtype=torch.float32)
        options: dict[str, Any] = {"activation": activation, "expert_scales": factors}
        super().__init__(layer, layer.path("experts"), width, count, top_k, **options)
        self.mlp, self.first_weight = mlp, mlp.first_weight
        self.ranks, self.eps = layer.ranks, layer.norm_options["eps"]
        self.router_norm = loader.take(
            f"{name}.scale", (size,), arrange=lambda t: t.float() * size**-0.5
        )
        self.router = loader.matrix([(f"{name}.proj.weight", count, range(count))], size)
        self.input_norm = layer.norm_weight("pre_feedforward_layernorm_2")
        self.dense_norm = layer.norm_weight("post_feedforward_layernorm_1")
        self.routed_norm = layer.norm_weight("post_feedforward_layernorm_2")
        self.scratch += mlp.scratch + 4 * size

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        logits, x, residual = norm_linear(
            x, residual, self.router_norm, self.router, eps=self.eps, out_dtype=torch.float32
        )
        with branch.fork(x.device):
            dense = self.mlp(residual, None, step, pools)[0]
            if self.ranks.size == 1:
                rms_norm(dense, self.dense_norm, self.eps, out=dense)
        rms_norm(residual, self.input_norm, self.eps, out=x)
        routed = self.mix(x, logits)
        branch.join(x.device)
        if self.ranks.size > 1:  # Collectives stay on one stream.
            dense, routed = self.ranks.add(dense), self.ranks.add(routed)
            rms_norm(dense, self.dense_norm, self.eps, out=dense)
        return rms_norm_add(routed, dense, self.routed_norm, self.eps, out=routed), residual
