"""The multi-token-prediction head: from the model's last hidden state at one token and the
embedding of the next, a hidden state that predicts the one after."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from opforge._models.architecture import Architecture
from opforge._models.layers import Attention, Caching, Step
from opforge._models.loader import Loader
from opforge._models.ranks import Ranks
from opforge._models.stack import Stack
from opforge._models.weights import MTP_INPUT, Stored
from opforge._ops.gemm import linear
from opforge._ops.norm import rms_norm
from opforge._ops.weights import Int4Weight, Weight

_GROUP, _ROWS_AT_ONCE = 128, 1024


class MtpHead:
    def __init__(self, arch: Architecture, loader: Loader, ranks: Ranks, caching: Caching) -> None:
        blocks = arch.mtp_blocks(replace(arch.layer(0, loader, ranks, caching), prefix="mtp."))
        if not loader.source.has_matrix(MTP_INPUT):
            raise ValueError(f"speculate='mtp' needs an MTP head, and the weights lack {MTP_INPUT}")
        size, self._norm_options = arch.config.hidden_size, arch.norm_options
        self._norms = [
            loader.take(f"mtp.pre_fc_norm_{x}.weight", (size,)) for x in ("embedding", "hidden")
        ]
        self._fc = loader.matrix([(MTP_INPUT, size, range(size))], 2 * size)
        self.stack = Stack(arch, loader, ranks, blocks, "mtp.norm")

    def _joined(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        both = hidden.new_empty((len(hidden), 2, hidden.shape[1]))
        for x, weight, out in zip((embedded, hidden), self._norms, both.unbind(1), strict=True):
            rms_norm(x, weight, **self._norm_options, out=out)
        return linear(both.flatten(1), self._fc)

    def fill_cache(
        self, embedded: Tensor, hidden: Tensor, step: Step, pools: Sequence[Sequence[Tensor]]
    ) -> None:
        """No more than later tokens need."""
        attention, _ = self.stack.blocks
        assert isinstance(attention, Attention)
        attention.fill_cache(self._joined(embedded, hidden), step, pools[0])

    def __call__(
        self,
        embedded: Tensor,
        hidden: Tensor,
        step: Step,
        pools: Sequence[Sequence[Tensor]],
        picks: Tensor | None = None,
    ) -> Tensor:
        return self.stack(self._joined(embedded, hidden), [step] * len(pools), pools, picks)


def rough_copy(head: Weight, stored: tuple[Stored, ...], loader: Loader) -> Weight:
    """The output layer in int4, if that is smaller. It is most of a draft's cost, and a draft need
    not be exact."""
    height, depth = head.shape
    if not isinstance(head, Tensor) or head.dtype == torch.float32 or depth % _GROUP:
        return head
    copy = Int4Weight(
        loader.empty(height, depth // 2, dtype=torch.uint8),
        loader.empty(height, depth // _GROUP, dtype=torch.float32),
    )
    loader.add(stored, partial(_quantize, head, copy))
    return copy


def _quantize(weight: Tensor, out: Int4Weight) -> Iterator[int]:
    pieces = (tensor.split(_ROWS_AT_ONCE) for tensor in (weight, out._data, out._scale))
    for rows, data, scale in zip(*pieces, strict=True):
        made = Int4Weight.quantize(rows, group_size=_GROUP)
        yield data.copy_(made._data).nbytes + scale.copy_(made._scale).nbytes
