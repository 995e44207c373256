"""Gemma 4's per-layer embeddings: a short vector for each token and layer, which gates a third
block. Every rank has all of their weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opforge._models.layers.block import Block, Layer, Step
from opforge._models.loader import Loader
from opforge._ops.elementwise import Activation, act_and_mul, gather_rows, scale, vector_add
from opforge._ops.gemm import linear
from opforge._ops.norm import rms_norm_add


class LayerInputs:
    """A second table's rows, plus a normed projection of the first's."""

    def __init__(
        self, loader: Loader, shape: tuple[int, int], layers: int, width: int, eps: float
    ) -> None:
        """`shape` is that of the first table."""
        (vocab_size, hidden_size), size = shape, layers * width
        self.table = loader.table(
            "embed_tokens_per_layer.weight", (vocab_size, size), range(size), size
        )
        rows = ("per_layer_model_projection.weight", size, range(size))
        self.projection = loader.matrix([rows], hidden_size)
        self.norm_weight = loader.take("per_layer_projection_norm.weight", (width,))
        self.eps = eps * hidden_size  # In place of dividing the projection by its root.
        self.table_scale = float(torch.tensor(width**0.5, dtype=loader.dtype, device="cpu"))
        self.factor = loader.empty(1, dtype=torch.float32).fill_(0.5**0.5)
        self.shape, self.scratch = (layers, width), 4 * size

    def __call__(self, tokens: Tensor, embeddings: Tensor) -> Tensor:
        """[tokens, layers * 2 * width]. Before each layer's vector is room for its gate."""
        layers, width = self.shape
        rows = gather_rows(self.table, tokens).unflatten(1, self.shape)
        scale(rows, self.table_scale, out=rows)
        projected = linear(embeddings, self.projection).unflatten(1, self.shape)
        both: Tensor = rows.new_empty((len(rows), layers, 2 * width))
        rms_norm_add(
            projected, rows, self.norm_weight, self.eps, factor=self.factor, out=both[..., width:]
        )
        return both.flatten(1)


class LayerInputMlp(Block):
    """down(activation(gate(stream)) * the layer's input)."""

    is_reduced = True

    def __init__(self, layer: Layer, width: int, activation: Activation) -> None:
        loader, size = layer.loader, layer.hidden_size
        gate, down = (layer.path(f"per_layer_{x}.weight") for x in ("input_gate", "projection"))
        self.first_weight = self.gate = loader.matrix([(gate, width, range(width))], size)
        self.down = loader.matrix([(down, size, range(size))], width)
        self.columns = slice(2 * width * layer.index, 2 * width * (layer.index + 1))
        self.activation, self.scratch = activation, width

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: Step, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        assert step.layer_inputs is not None and residual is not None
        both, stream = step.layer_inputs[:, self.columns], vector_add(x, residual)
        linear(stream, self.gate, out=both[:, : self.gate.shape[0]])
        return linear(act_and_mul(both, self.activation), self.down), stream
