"""Sources of quantised weights.

Whatever a checkpoint stores, the loader sees a quantised matrix NAME as the two tensors that the
operators take, NAME and NAME_scale_inv.
"""

import math
from typing import Any

import torch
from torch import Tensor

from opforge._models.architecture import require_one_of
from opforge._models.weights import SCALE, Format, Part, Source, covering
from opforge._ops.weights import FP8_BLOCK, Fp8Weight, Int4Weight, int4_group

# What stays as it is when a checkpoint is quantised as it loads.
_SENSITIVE = ("lm_head", ".gate.", "shared_expert_gate", "in_proj_a.", "in_proj_b.")


def _fp8(quantizes_activations: bool) -> Format:
    return Format(torch.float8_e4m3fn, 1, FP8_BLOCK, FP8_BLOCK, quantizes_activations)


class _Adapter:
    """Passes on all that it does not know better."""

    def __init__(self, stored: Source) -> None:
        self._stored = stored

    def has(self, name: str) -> bool:
        return self._stored.has(name)

    def format(self, name: str, depth: int) -> Format | None:
        return None

    def check(self, part: Part) -> None:
        self._stored.check(part)

    def read(self, part: Part, out: Tensor) -> None:
        self._stored.read(part, out)

    def _fetch(self, part: Part, dtype: torch.dtype, device: torch.device) -> Tensor:
        out = torch.empty([len(r) for r in part.ranges], dtype=dtype, device=device)
        self._stored.read(part, out)
        return out


class StoredFp8(_Adapter):
    def __init__(self, stored: Source, quantizes_activations: bool) -> None:
        super().__init__(stored)
        self._format = _fp8(quantizes_activations)

    def format(self, name: str, depth: int) -> Format | None:
        return self._format if self.has(name + SCALE) else None


class Fp8OnLoad(_Adapter):
    """Each piece is quantised with the whole of its blocks, so ranks agree with one another."""

    def format(self, name: str, depth: int) -> Format | None:
        return None if any(word in name for word in _SENSITIVE) else _fp8(True)

    def check(self, part: Part) -> None:
        self._stored.check(self._original(part) if part.matrix else part)

    def _original(self, part: Part) -> Part:
        assert part.matrix is not None
        *leading, rows, columns = part.ranges
        if not part.name.endswith(SCALE):
            rows, columns = covering(rows, FP8_BLOCK), covering(columns, FP8_BLOCK)
        whole = (
            range(size)[r.start * FP8_BLOCK : r.stop * FP8_BLOCK]
            for size, r in zip(part.matrix[-2:], (rows, columns), strict=True)
        )
        return Part(part.name.removesuffix(SCALE), part.matrix, (*leading, *whole))

    def read(self, part: Part, out: Tensor) -> None:
        if part.matrix is None:
            return self._stored.read(part, out)
        weight = Fp8Weight.quantize(self._fetch(self._original(part), torch.float32, out.device))
        skipped = part.ranges[-2].start % FP8_BLOCK
        is_scale = part.name.endswith(SCALE)
        out.copy_(
            weight.scale if is_scale else weight.data[..., skipped : skipped + out.shape[-2], :]
        )


class StoredInt4(_Adapter):
    """GPTQ or AWQ, repacked a piece at a time."""

    def __init__(self, stored: Source, is_awq: bool, group_size: int, v2: bool) -> None:
        super().__init__(stored)
        self._is_awq, self._group_size, self._v2 = is_awq, group_size, v2

    def _is_packed(self, name: str) -> bool:
        return name.endswith(".weight") and self._stored.has(
            name.removesuffix("weight") + "qweight"
        )

    def has(self, name: str) -> bool:
        return self._stored.has(name) or self._is_packed(name)

    def _group(self, depth: int) -> int:
        return depth if self._group_size == -1 else self._group_size

    def format(self, name: str, depth: int) -> Format | None:
        return (
            Format(torch.uint8, 2, 1, int4_group(depth, self._group(depth)))
            if self._is_packed(name)
            else None
        )

    def _packed(self, part: Part) -> list[Part]:
        """Of whole words of the part's rows, and all their columns."""
        assert part.matrix is not None
        (n, k), stem = part.matrix, part.name.removesuffix(SCALE).removesuffix("weight")
        words, groups = covering(part.ranges[0], 8), math.ceil(k / self._group(k))
        rows = range(8 * words.start, 8 * words.stop)
        shape, columns = ((k, n // 8), words) if self._is_awq else ((k // 8, n), rows)
        return [
            Part(stem + "qweight", shape, (range(shape[0]), columns), torch.int32),
            Part(stem + "qzeros", (groups, n // 8), (range(groups), words), torch.int32),
            Part(stem + "scales", (groups, n), (range(groups), rows)),
        ]

    def check(self, part: Part) -> None:
        for stored in self._packed(part) if part.matrix else [part]:
            self._stored.check(stored)

    def read(self, part: Part, out: Tensor) -> None:
        if part.matrix is None:
            return self._stored.read(part, out)
        qweight, qzeros, scales = (
            self._fetch(p, p.dtype or torch.float32, out.device) for p in self._packed(part)
        )
        if self._is_awq:
            weight = Int4Weight.from_awq(qweight, qzeros, scales, group_size=self._group_size)
        else:
            weight = Int4Weight.from_gptq(
                qweight, qzeros, scales, group_size=self._group_size, v2=self._v2
            )
        whole = weight._scale if part.name.endswith(SCALE) else weight._data
        rows, columns = part.ranges
        out.copy_(whole[rows.start % 8 :][: len(rows), columns.start : columns.stop])


def _require(config: dict[str, Any], key: str, *allowed: object) -> Any:
    """The first of `allowed` is the default."""
    value = config.get(key, allowed[0])
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise ValueError(
            f"the quantization_config must have {key} {' or '.join(map(str, allowed))}, "
            f"got {value!r}"
        )
    return value


def adapt(stored: Source, config: dict[str, Any] | None, quantize: str | None) -> Source:
    """For a checkpoint's `quantization_config`. Its tensors show which modules it left alone."""
    if quantize is not None:
        require_one_of("quantize", quantize, ["fp8"])
        if config:
            raise ValueError(
                "quantize must not be given for a checkpoint that is quantised already"
            )
        return Fp8OnLoad(stored)
    if not config:
        return stored
    method = config.get("quant_method")
    require_one_of("the quantisation method", method, ["fp8", "gptq", "awq"])
    if method == "fp8":
        _require({"weight_block_size": None, **config}, "weight_block_size", [FP8_BLOCK, FP8_BLOCK])
        return StoredFp8(
            stored, _require(config, "activation_scheme", "dynamic", "static") == "dynamic"
        )

    _require(config, "bits", 4)
    group_size = config.get("group_size", 128)
    if not isinstance(group_size, int) or not (
        group_size == -1 or (group_size > 0 and group_size % 32 == 0)
    ):
        raise ValueError(
            "the quantization_config must have a group_size of -1 or one that 32 divides, "
            f"got {group_size!r}"
        )
    if method == "awq":
        _require(config, "version", "gemm")
        _require(config, "zero_point", True)
        return StoredInt4(stored, True, group_size, False)
    if config.get("desc_act") and not config.get("static_groups") and group_size != -1:
        raise ValueError(
            "the checkpoint must not be in act-order (desc_act), which is not supported"
        )
    layout = _require(
        config,
        "checkpoint_format" if "checkpoint_format" in config else "format",
        "gptq",
        "gptq_v2",
    )
    return StoredInt4(stored, False, group_size, layout == "gptq_v2")
