"""The blocks that mix tokens, and the one operator that leads from one of them to the next."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from opforge._models.layers.act_order import is_in_act_order
from opforge._models.layers.block import Block, Network, Step
from opforge._models.layers.linear import ColumnParallelLinear, RowParallelLinear
from opforge._ops.feed_forward import InProjection, fused_feed_forward

MOST_LINKED_TOKENS = 16

Link = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From a mixer's result and the residual stream, the next one's projections and the new stream."""


class Mixer(Block, ABC):
    """Attention or a recurrence, between two projections."""

    in_proj: ColumnParallelLinear
    out_proj: RowParallelLinear

    @abstractmethod
    def mix(self, projected: Tensor, step: Step, pools: Sequence[Tensor]) -> Tensor: ...


def link(before: Block, network: Block, after: Block) -> Link | None:
    """If `fused_feed_forward` can stand for `network` and the projections on either side of it."""
    arguments = network.fused if isinstance(network, Network) else None
    if not (isinstance(before, Mixer) and arguments and isinstance(after, Mixer)):
        return None
    out_proj, in_proj = before.out_proj, after.in_proj
    weights, biases = zip(*in_proj.gemms, strict=True)
    if (
        in_proj.norm_weight is None
        or any(t is not None for t in (out_proj.bias, before.post_norm, network.post_norm))
        or len(weights) > (2 if biases[0] is None else 1)
        or any(map(is_in_act_order, (out_proj.weight, *weights)))
    ):
        return None
    extra = weights[1] if len(weights) > 1 else None
    return partial(
        fused_feed_forward,
        out_proj=out_proj.weight,
        in_proj=InProjection(in_proj.norm_weight, weights[0], extra, biases[0]),
        **arguments,
        **in_proj.options,
    )
