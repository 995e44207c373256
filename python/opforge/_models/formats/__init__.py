"""The formats that checkpoints store their matrices in: one file for each `quant_method`."""

from collections.abc import Callable

from opforge._fields import Fields, one_of
from opforge._models.formats.awq import Awq
from opforge._models.formats.compressed_tensors import CompressedTensors
from opforge._models.formats.fp4 import Mxfp4
from opforge._models.formats.fp8 import BlockFp8
from opforge._models.formats.gptq import Gptq
from opforge._models.formats.matrix import Scheme
from opforge._models.formats.modelopt import ModelOpt

_METHODS: dict[str, Callable[[Fields], Scheme]] = {
    "fp8": BlockFp8,
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "mxfp4": Mxfp4,
    "modelopt": ModelOpt,
}


def read_scheme(config: Fields, default_method: str | None = None) -> Scheme:
    """From a `quantization_config`. Its lists of the modules that were left alone are often
    incomplete, so no scheme reads them: a module's stored tensors decide."""
    kind = one_of(*_METHODS)
    method = config.read("quant_method", kind, default_method) or config.require(
        "quant_method", kind
    )
    return _METHODS[method.lower()](config)
