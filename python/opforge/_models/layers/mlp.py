"""The gated feed-forward network: down(activation(gate(x)) * up(x))."""

from collections.abc import Sequence

from torch import Tensor

from opforge._models.layers.act_order import is_in_act_order
from opforge._models.layers.block import Block, Layer, Step
from opforge._models.layers.linear import (
    ColumnParallelLinear,
    RowParallelLinear,
    sections,
    share_inputs,
)
from opforge._ops.elementwise import Activation, act_and_mul
from opforge._ops.gemm import norm_gated_linear


class Mlp(Block):
    def __init__(
        self,
        layer: Layer,
        norm: str | None,
        module: str,
        width: int,
        activation: Activation,
        *,
        gate_up: Sequence[str] = ("gate_proj", "up_proj"),
        bias: bool = False,
    ) -> None:
        name = layer.path(module)
        own = share_inputs(layer, f"{name}.down_proj", width)
        rows = sections(name, gate_up, (width, own), (width, own))
        self.gate_up_proj = ColumnParallelLinear(layer, norm, rows, bias)
        self.first_weight = self.gate_up_proj.widest
        self.down_proj = RowParallelLinear(layer, f"{name}.down_proj", width, own, bias)
        self.width, self.activation, self.scratch = len(own), activation, 3 * len(own)
        (weight, _), *others = self.gate_up_proj.gemms
        is_whole = not others and weight.shape[0] == 2 * self.width
        self.is_fused = is_whole and norm is not None and not bias and not is_in_act_order(weight)

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        ups = self.gate_up_proj
        if self.is_fused and ups.norm_weight is not None:
            operands = (ups.norm_weight, ups.gemms[0][0], self.activation)
            inner, _, residual = norm_gated_linear(x, residual, *operands, **ups.options)
            return self.down_proj(inner), residual
        both, _, residual = ups(x, residual)
        return self.down_proj(act_and_mul(both[:, : 2 * self.width], self.activation)), residual
