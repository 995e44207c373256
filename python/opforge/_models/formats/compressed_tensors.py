"""LLM Compressor's compressed-tensors: int4, NVFP4, and FP8 by block, channel or tensor."""

from typing import NamedTuple

from opforge._fields import FLAG, Fields, one_of
from opforge._models.formats.fp4 import nvfp4_matrix
from opforge._models.formats.fp8 import E4M3, Fp8Matrix, blocks_of
from opforge._models.formats.int4 import GROUP_SIZE, WORDS, Packed, groups_in, packed_matrix
from opforge._models.formats.matrix import Matrix
from opforge._models.weights import Shape, Tensors
from opforge._ops.weights.fp8 import FP8_BLOCK

_FORMATS = one_of(
    "pack-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)

# Each with its sizes of groups and its strategies.
_KINDS = {
    "int4": (GROUP_SIZE, ("group", "channel")),
    "fp8": (one_of(None, -1), ("tensor", "channel", "block")),
    "nvfp4": (one_of(16), ("tensor_group",)),
}


class _Group(NamedTuple):
    """One of the config's groups. A module belongs to one whose scales have the shape of its own,
    which holds even where `targets` and `ignore` name the modules of another model class."""

    kind: str
    strategy: str
    group_size: int
    is_symmetric: bool
    quantizes_activations: bool

    @staticmethod
    def read(config: Fields) -> "_Group":
        config.ignore("targets")
        config.read("format", _FORMATS)
        config.read("output_activations", one_of(None))
        weights, inputs = config.inner("weights"), config.inner("input_activations")
        is_int4 = weights.read("type", one_of("int", "float"), "int").lower() == "int"
        bits = weights.require("num_bits", one_of(4) if is_int4 else one_of(8, 4))
        kind = "int4" if is_int4 else "fp8" if bits == 8 else "nvfp4"
        sizes, strategies = _KINDS[kind]
        size = weights.read("group_size", sizes, -1)
        strategy = weights.read("strategy", one_of(*strategies), strategies[0]).lower()
        if strategy == "block":
            weights.require("block_structure", one_of([FP8_BLOCK] * 2, f"{FP8_BLOCK}x{FP8_BLOCK}"))
        weights.read("dynamic", one_of(False))
        is_symmetric = weights.read("symmetric", FLAG if is_int4 else one_of(True), True)
        weights.ignore("actorder", "observer*", "scale_dtype", "zp_dtype")
        if inputs.values:
            (
                inputs.require("type", one_of("float")),
                inputs.read("num_bits", one_of(4 if kind == "nvfp4" else 8)),
            )
        # Static scales were calibrated for a coarser rounding than any here, so those stay 16-bit.
        is_dynamic = kind != "nvfp4" and inputs.read("dynamic", FLAG, False)
        inputs.ignore("*")
        return _Group(kind, strategy, size, is_symmetric, is_dynamic)

    def scale_shapes(self, n: int, k: int) -> list[Shape]:
        if self.strategy == "tensor":
            return [(1,), (), (1, 1)]
        if self.strategy == "block":
            return [blocks_of((n, k))]
        return [(n, groups_in(k, self.group_size)[1])]


class CompressedTensors:
    def __init__(self, config: Fields) -> None:
        config.read("format", _FORMATS)
        listed = config.inner("config_groups")
        self._groups = [_Group.read(listed.inner(name)) for name in listed.values]
        if transforms := config.inner("transform_config").values:
            raise config.refusal("transform_config", "be empty: rotations are not run", transforms)
        sparsity = config.inner("sparsity_config")
        sparsity.read("format", one_of("dense"))  # Then the zeros are stored like other weights.
        sparsity.ignore("*")
        # `kv_cache` chooses the cache, and an FP8 one uses the stored scales.
        config.ignore("kv_cache_scheme", "ignore", "quantization_status", "version")
        config.ignore("global_compression_ratio", "run_compressed")

    def matrix(self, tensors: Tensors, name: str, shape: tuple[int, int]) -> Matrix | None:
        is_packed, (n, k) = tensors.has(f"{name}_packed"), shape
        if not is_packed and not tensors.has(f"{name}_scale"):
            return None
        kind = "nvfp4" if tensors.has(f"{name}_global_scale") else "int4" if is_packed else "fp8"
        groups = [group for group in self._groups if group.kind == kind]
        if not groups:
            stored = tensors.full_name(f"{name}_packed" if is_packed else f"{name}_scale")
            raise ValueError(f"{stored} is quantised in a way that none of config_groups is")
        if kind == "nvfp4":
            names = (f"{name}_packed", f"{name}_scale", f"{name}_global_scale")
            return nvfp4_matrix(tensors, names, shape, divides=True)
        scale = tensors.claim(f"{name}_scale", *(s for g in groups for s in g.scale_shapes(n, k)))
        groups = [group for group in groups if scale.shape in group.scale_shapes(n, k)]
        if kind == "fp8":
            data = tensors.claim(name, shape, dtypes=E4M3)
            return Fp8Matrix(data, scale, all(group.quantizes_activations for group in groups))

        size, count = groups_in(k, groups[0].group_size)
        codes = tensors.claim(f"{name}_packed", (n, -(-k // 8)), dtypes=WORDS)
        if tensors.has(f"{name}_shape"):
            tensors.claim(f"{name}_shape", (2,), dtypes=("I32", "I64"))
        zeros, symmetries = None, {group.is_symmetric for group in groups}
        if True not in symmetries or (False in symmetries and tensors.has(f"{name}_zero_point")):
            zeros = tensors.claim(f"{name}_zero_point", (-(-n // 8), count), dtypes=WORDS)
        packed = Packed("compressed_tensors", shape, size, codes, zeros, scale)
        return packed_matrix(packed, tensors, f"{name}_g_idx")
