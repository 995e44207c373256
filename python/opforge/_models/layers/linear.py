"""A block's first and last projections, split among ranks as in Megatron-LM."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from torch import Tensor

from opforge._models.formats.matrix import Matrix
from opforge._models.layers.block import Layer
from opforge._models.loader import Rows
from opforge._models.ranks import scaled
from opforge._ops.elementwise import vector_add
from opforge._ops.gemm import linear, norm_linear
from opforge._ops.weights import Weight


def sections(parent: str, modules: Sequence[str], *shares: tuple[int, range]) -> list[Rows]:
    """Projections that are stored in a module each, or end to end in one. A share is a
    projection's height, and this rank's rows of it."""
    if len(modules) > 1:
        return [(f"{parent}.{x}", *share) for x, share in zip(modules, shares, strict=True)]
    *starts, total = accumulate((height for height, _ in shares), initial=0)
    return [
        (f"{parent}.{modules[0]}", total, scaled(rows, 1, start))
        for start, (_, rows) in zip(starts, shares, strict=True)
    ]


def named(tensor: str, rows: Iterable[Rows]) -> list[Rows]:
    """From rows of modules to those of one of their tensors."""
    return [(f"{module}.{tensor}", height, own) for module, height, own in rows]


def share_inputs(layer: Layer, module: str, width: int) -> range:
    """This rank's columns of a row-parallel projection, in whole scale groups."""
    form = layer.loader.source.matrix(f"{module}.weight", (layer.hidden_size, width)).format
    if form.kind == "plain":
        return layer.ranks.share_width(width, 8)
    is_one_group = form.block_columns >= width
    return layer.ranks.share_width(width, 32 if is_one_group else form.block_columns)


class ColumnParallelLinear:
    """A block's norm, if it has one, and all the projections of its result as one GEMM."""

    def __init__(
        self, layer: Layer, norm: str | None, rows: Sequence[Rows], bias: bool = False
    ) -> None:
        hidden_size, loader = layer.hidden_size, layer.loader

        def matrix_of(part: Rows) -> Matrix:
            return loader.source.matrix(f"{part[0]}.weight", (part[1], hidden_size))

        self.norm_weight = layer.norm_weight(norm) if norm else None
        self.options = layer.norm_options
        # A quantised checkpoint may have left some as they were. Each format is one GEMM.
        runs = [[rows[0]]]
        for part in rows[1:]:
            if not matrix_of(part).goes_with(matrix_of(runs[-1][0])):
                runs.append([])
            runs[-1].append(part)
        self.gemms: list[tuple[Weight, Tensor | None]] = []
        for run in runs:
            multiple = 8 if run is runs[-1] else 1
            weight = loader.matrix(named("weight", run), hidden_size, multiple=multiple)
            biases = loader.stack((), *named("bias", run), multiple=multiple) if bias else None
            self.gemms.append((weight, biases))
        self.widest = max((weight for weight, _ in self.gemms), key=lambda weight: weight.shape[0])

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """As `norm_linear`. The projections are padded to a multiple of 8 columns."""
        if len(self.gemms) == 1 and self.norm_weight is not None:
            return norm_linear(x, residual, self.norm_weight, *self.gemms[0], **self.options)
        widths = [weight.shape[0] for weight, _ in self.gemms]
        whole = x.new_empty((len(x), sum(widths) + -sum(widths) % 8))
        outs = whole[:, : sum(widths)].split(widths, dim=1)
        others = list(zip(self.gemms, outs, strict=True))
        if self.norm_weight is None:
            normed = total = x if residual is None else vector_add(x, residual)
        else:
            if len(x) <= 4:
                # The narrowest takes in the norm, and behind it the next one's weights can load.
                others.sort(key=lambda product: product[1].shape[1])
            first, out = others.pop(0)
            results = _, normed, total = out, x.new_empty(x.shape), x.new_empty(x.shape)
            norm_linear(x, residual, self.norm_weight, *first, **self.options, out=results)
        for gemm, out in others:
            linear(normed, *gemm, out=out)
        return whole, normed, total


class RowParallelLinear:
    """A block's last projection. Each rank has some of its inputs, and the first the bias."""

    def __init__(
        self, layer: Layer, module: str, width: int, inputs: range, bias: bool = False
    ) -> None:
        hidden_size, loader = layer.hidden_size, layer.loader
        rows = (f"{module}.weight", hidden_size, range(hidden_size))
        self.weight = loader.matrix([rows], width, inputs)
        stored = loader.take(f"{module}.bias", (hidden_size,)) if bias else None
        self.bias = stored if layer.ranks.rank == 0 else None

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
