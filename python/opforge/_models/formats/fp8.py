"""e4m3 weights, with a scale for each block, each row or the whole tensor."""

import math
import re

import torch
from torch import Tensor

from opforge._fields import Fields, one_of
from opforge._models.formats.matrix import Format, Matrix
from opforge._models.weights import Shape, Stored, Tensors, covering
from opforge._ops.weights import Fp8Weight, Weight
from opforge._ops.weights.fp8 import FP8_BLOCK

E4M3 = ("F8_E4M3",)


def blocks_of(shape: Shape) -> Shape:
    return tuple(math.ceil(size / FP8_BLOCK) for size in shape)


def _write_scales(out: Fp8Weight, scales: Tensor, rows: range) -> None:
    """From those of the blocks that `rows` touch. `out` may have one for each row."""
    if len(out.scale) > len(scales):
        scales = scales.repeat_interleave(FP8_BLOCK, 0)[rows.start % FP8_BLOCK :][: len(rows)]
    out.scale.copy_(scales)


class Fp8Matrix(Matrix):
    def __init__(self, data: Stored, scale: Stored, quantizes_activations: bool) -> None:
        self._data, self._scale = self.parts = data, scale
        height, depth = data.shape
        down, across = (*scale.shape, 1, 1)[:2]
        self._is_uniform = down == across == 1
        self.format = Format(
            "fp8",
            1 if down == height else FP8_BLOCK,
            depth if across == 1 else FP8_BLOCK,
            quantizes_activations,
        )

    def read(self, rows: range, columns: range, out: Weight) -> None:
        if isinstance(out, Tensor):
            shape = (len(rows), len(columns))
            data = out.new_empty(shape, dtype=torch.float8_e4m3fn)
            scale = out.new_empty((len(rows), blocks_of(shape)[1]), dtype=torch.float32)
            self.read(rows, columns, weight := Fp8Weight(data, scale))
            out.copy_(weight.dequantize())
            return
        assert isinstance(out, Fp8Weight)
        self._data.read(out.data, rows, columns)
        _, height, width, _ = self.format
        if self._is_uniform:
            out.scale.copy_(self._scale.view().reshape(1, 1))
        elif height == 1:
            self._scale.read(out.scale, rows, covering(columns, width))
        else:
            _write_scales(
                out, self._scale.view(covering(rows, height), covering(columns, width)), rows
            )


class BlockFp8:
    """The method "fp8". Despite its name, `weight_scale_inv` multiplies."""

    def __init__(self, config: Fields) -> None:
        config.require("weight_block_size", one_of([FP8_BLOCK, FP8_BLOCK]))
        config.read("fmt", one_of("e4m3", "float8_e4m3fn"))
        activations = config.read("activation_scheme", one_of("dynamic", "static"), "dynamic")
        self._is_dynamic = activations.lower() == "dynamic"
        config.ignore("modules_to_not_convert", "ignored_layers", "scale_fmt")
        config.ignore_at({"weight_per_tensor": False, "act_per_tensor": False, "dequantize": False})

    def matrix(self, tensors: Tensors, name: str, shape: tuple[int, int]) -> Matrix | None:
        if not tensors.has(f"{name}_scale_inv"):
            return None
        scale = tensors.claim(f"{name}_scale_inv", blocks_of(shape))
        return Fp8Matrix(tensors.claim(name, shape, dtypes=E4M3), scale, self._is_dynamic)


class _QuantisedOnLoad(Matrix):
    """Each piece is quantised with the whole of its blocks, so ranks agree with one another."""

    format = Format("fp8", FP8_BLOCK, FP8_BLOCK, True)

    def __init__(self, stored: Stored) -> None:
        self._stored, self.parts = stored, (stored,)

    def read(self, rows: range, columns: range, out: Weight) -> None:
        assert isinstance(out, Fp8Weight)
        blocks = (covering(rows, FP8_BLOCK), covering(columns, FP8_BLOCK))
        whole = [
            range(size)[r.start * FP8_BLOCK : r.stop * FP8_BLOCK]
            for size, r in zip(self._stored.shape, blocks, strict=True)
        ]
        plain = out.scale.new_empty([len(r) for r in whole])
        self._stored.read(plain, *whole)
        weight = Fp8Weight.quantize(plain)
        data = weight.data[rows.start % FP8_BLOCK :, columns.start % FP8_BLOCK :]
        out.data.copy_(data[: len(rows), : len(columns)])
        _write_scales(out, weight.scale, rows)


class Fp8OnLoad:
    """For `quantize="fp8"`, on a checkpoint that is not quantised."""

    _SENSITIVE = re.compile(
        r"embed_|lm_head|mtp\.fc|\.gate\.|shared_expert_gate|in_proj_(a\.|b)|kv_b_proj|router"
    )

    def matrix(self, tensors: Tensors, name: str, shape: tuple[int, int]) -> Matrix | None:
        if self._SENSITIVE.search(name):
            return None
        return _QuantisedOnLoad(tensors.claim(name, shape))
