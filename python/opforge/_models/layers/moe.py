"""A mixture of experts: a softmax router, the top k of many gated MLPs, and maybe a shared one."""

from functools import partial

from torch import Tensor

from opforge._models.layers import act_order
from opforge._models.layers.block import Layer, Network
from opforge._models.layers.linear import ColumnParallelLinear, RowParallelLinear, share_inputs
from opforge._ops.elementwise import Activation
from opforge._ops.feed_forward import GatedMlp, RoutedExperts
from opforge._ops.moe import SharedExpert, routed_moe
from opforge._ops.weights import Weight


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


class Moe(Network):
    """Each rank has some of the routed experts whole, and some of the shared expert's width. The
    shared expert's sigmoid gate is one more row of the router."""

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
        name, own = layer.path(module), layer.ranks.share(num_experts, "experts")
        self.num_experts, self.top_k = num_experts, top_k
        self.activation, self.renormalize = activation, renormalize
        self.w13, self.w2 = _routed_experts(layer, f"{name}.experts", width, own, num_experts)
        gates, self.shared = [(f"{name}.gate", num_experts, range(num_experts))], None
        if shared_width:
            self.shared = _shared_expert(layer, f"{name}.shared_expert", shared_width)
            gates.append((f"{name}.shared_expert_gate", 1, range(1)))
        self.router = ColumnParallelLinear(layer, norm, gates)
        self.first_weight = self.router.widest
        self.scratch = num_experts + shared_width + (top_k + 1) * (width + layer.hidden_size)
        self.routed_moe = partial(routed_moe, expert_offset=own.start)
        if any(map(act_order.is_in_act_order, (self.w13, self.w2, *(self.shared or ())))):
            local_ids = act_order.local_ids(layer.loader, own, num_experts)
            self.routed_moe = partial(act_order.routed_moe, local_ids=local_ids)
            self.scratch *= 5  # Each slot's input, its int32 order, and the two gathered.
        elif len(self.router.gemms) == 1 and isinstance(self.first_weight, Tensor):
            router = self.first_weight[: num_experts + len(gates) - 1]
            self.fused = {
                "norm_weight": self.router.norm_weight,
                "dense": self.shared and GatedMlp(self.shared.w13, self.shared.w2),
                "routed": RoutedExperts(router, self.w13, self.w2, top_k, renormalize),
                "activation": activation,
            }

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        logits, x, residual = self.router(x, residual)
        shared = self.shared and self.shared._replace(token_weights=logits[:, self.num_experts])
        out = self.routed_moe(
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
        )
        return out, residual
