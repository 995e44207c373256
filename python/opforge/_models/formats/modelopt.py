"""NVIDIA's ModelOpt: NVFP4, FP8 with a scale for each tensor, or some modules in each."""

from opforge._fields import Fields, one_of
from opforge._models.formats.fp4 import nvfp4_matrix
from opforge._models.formats.fp8 import E4M3, Fp8Matrix
from opforge._models.formats.matrix import Matrix
from opforge._models.weights import Tensors

_ALGORITHMS = ("nvfp4", "w4a16_nvfp4", "fp8")


class ModelOpt:
    """Its activations' scales are static, so as under compressed-tensors they stay in 16 bits."""

    def __init__(self, config: Fields) -> None:
        config.require("quant_algo", one_of(*_ALGORITHMS, "mixed_precision"))
        config.read("group_size", one_of(16))
        listed = config.inner("quantized_layers")
        for module in map(listed.inner, listed.values):
            module.require("quant_algo", one_of(*_ALGORITHMS))
            module.read("group_size", one_of(16))
        config.ignore("config_groups", "ignore", "exclude_modules", "producer")
        # `kv_cache` chooses the cache, and an FP8 one uses the stored scales.
        config.ignore("kv_cache_scheme", "kv_cache_quant_algo")

    def matrix(self, tensors: Tensors, name: str, shape: tuple[int, int]) -> Matrix | None:
        if tensors.has(f"{name}_scale_2"):
            return nvfp4_matrix(tensors, (name, f"{name}_scale", f"{name}_scale_2"), shape, False)
        if not tensors.has(f"{name}_scale"):
            return None
        data = tensors.claim(name, shape, dtypes=E4M3)
        return Fp8Matrix(data, tensors.claim(f"{name}_scale", (), (1,)), False)
