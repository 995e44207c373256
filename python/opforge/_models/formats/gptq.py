"""GPTQ, as AutoGPTQ, GPTQModel and their kin write it."""

import re
import warnings
from typing import NamedTuple

from opforge._fields import FLAG, Fields, Kind, one_of
from opforge._models.formats.int4 import GROUP_SIZE, WORDS, Packed, groups_in, packed_matrix
from opforge._models.formats.matrix import Matrix
from opforge._models.weights import Stored, Tensors
from opforge._ops.weights.int4 import Int4Layout

# They record how the checkpoint was made, choose a kernel, or are overruled by the stored tensors.
_HARMLESS = (
    "*exllama*",
    "act_group_aware",
    "backend",
    "batch_size",
    "block_name_to_quantize",
    "cache_block_outputs",
    "damp_*",
    "dataset",
    "desc_act",
    "lm_head",
    "max_input_length",
    "meta",
    "model_*",
    "module_name_preceding_first_block",
    "modules_*",
    "mse",
    "pad_token_id",
    "static_groups",
    "tokenizer",
    "true_sequential",
    "use_cuda_fp16",
)


class _Settings(NamedTuple):
    bits: int = 4
    group_size: int = 128
    is_symmetric: bool = False
    layout: Int4Layout = "gptq"

    def updated(self, config: Fields, bits: Kind) -> "_Settings":
        layouts = one_of("gptq", "gptq_v2")
        layout = config.read("format", layouts, self.layout)
        config.read("pack_dtype", one_of("int32"))
        config.read("is_marlin_format", one_of(False))
        config.ignore(*_HARMLESS)
        return _Settings(
            config.read("bits", bits, self.bits),
            config.read("group_size", GROUP_SIZE, self.group_size),
            config.read("sym", FLAG, self.is_symmetric),
            config.read("checkpoint_format", layouts, layout).lower(),
        )


class Gptq:
    def __init__(self, config: Fields) -> None:
        self._usual = _Settings().updated(config, one_of(4))
        self._may_lose_zeros = "gptqmodel" not in str(config.values.get("meta")).lower()
        self._overrides: list[tuple[re.Pattern[str], _Settings]] = []
        dynamic = config.inner("dynamic")
        for key in dynamic.values:
            if key.startswith("-:"):  # It has no packed tensors.
                dynamic.ignore_at({key: dynamic.values[key]})
                continue
            try:
                pattern = re.compile(key.removeprefix("+:"))
            except re.error as error:
                raise config.refusal("dynamic", f"have regular expressions: {error}", key) from None
            self._overrides.append((pattern, self._usual.updated(dynamic.inner(key), one_of(4, 8))))

    def matrix(self, tensors: Tensors, name: str, shape: tuple[int, int]) -> Matrix | None:
        stem, (n, k) = name.removesuffix("weight"), shape
        if not tensors.has(f"{stem}qweight"):
            return None
        module = tensors.full_name(f"{stem}qweight").removesuffix(".qweight")
        matches = (settings for pattern, settings in self._overrides if pattern.match(module))
        bits, group_size, is_symmetric, layout = next(matches, self._usual)
        (size, groups), per_word = groups_in(k, group_size), 32 // bits
        codes = tensors.claim(f"{stem}qweight", (k // per_word, n), dtypes=WORDS)
        scales = tensors.claim(f"{stem}scales", (groups, n))
        zeros = None
        if tensors.has(f"{stem}qzeros") or not is_symmetric:
            zeros = tensors.claim(f"{stem}qzeros", (groups, -(-n // per_word)), dtypes=WORDS)
        if is_symmetric:
            zeros = None  # Some files hold 7 there and others 8, under the same config.
        if zeros and layout == "gptq" and bits == 4 and self._may_lose_zeros:
            self._look_for_lost_zeros(zeros)
        packed = Packed(layout, shape, size, codes, zeros, scales, bits)
        return packed_matrix(packed, tensors, f"{stem}g_idx")

    def _look_for_lost_zeros(self, zeros: Stored) -> None:
        """AutoGPTQ writes a zero point of 0 as ones in all the higher bits of its word."""
        if (zeros.view() >> 24 == -1).any():
            self._may_lose_zeros = False
            warnings.warn(
                f"opforge: {zeros.name} has zero points that AutoGPTQ overwrote as it packed "
                "them, so some weights are off; quantise again with GPTQModel, or with sym=True",
                stacklevel=2,
            )
