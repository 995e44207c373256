"""Random tensors, from which the operators' arguments are made."""

from typing import Any

import torch
from torch import Tensor

from opforge._ops.weights import Fp4Weight, Fp8Weight, Int4Weight, Weight

Arguments = dict[str, Any]


def offsets(lengths: Tensor) -> Tensor:
    return torch.cat((lengths.new_zeros(1), lengths.cumsum(0))).int()


class Samples:
    """Seeded random tensors on one device."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(
        self, *shape: int, deviation: float = 1.0, dtype: torch.dtype | None = None
    ) -> Tensor:
        empty = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        return empty.normal_(0, deviation, generator=self._generator)

    def weights(self, *shape: int) -> Tensor:
        return self.normal(*shape, deviation=max(shape[-1], 1) ** -0.5)

    def stored(self, kind: str | None, *shape: int) -> Weight:
        """Weights as "fp8", "fp8a" which lets activations be quantised, "fp8r" which has a float32
        scale for every row, "mxfp4", "nvfp4", or "int4" and a group size."""
        weights = self.weights(*shape)
        if kind is None:
            return weights
        if kind in ("mxfp4", "nvfp4"):
            return Fp4Weight.quantize(weights, format="mxfp4" if kind == "mxfp4" else "nvfp4")
        if kind.startswith("int4"):
            return Int4Weight.quantize(weights, group_size=int(kind[5:] or 128))
        fp8 = Fp8Weight.quantize(weights)
        scale = (
            fp8.scale.repeat_interleave(128, -2)[..., : shape[-2], :]
            if kind == "fp8r"
            else fp8.scale
        )
        scale = scale * self.normal(*scale.shape, deviation=0.3, dtype=torch.float32).exp()
        return Fp8Weight(
            fp8.data,
            scale if kind == "fp8r" else scale.bfloat16(),
            quantize_activations=kind != "fp8",
        )

    def integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator, device=self.device)

    def distinct(self, limit: int, count: int) -> Tensor:
        return torch.randperm(limit, generator=self._generator, device=self.device)[:count]

    def lengths(self, num_seqs: int, mean: int, ragged: bool) -> Tensor:
        """Ragged ones vary around `mean`, with the same total under every seed."""
        if not ragged or num_seqs == 0 or mean == 1:
            return torch.full((num_seqs,), mean, device=self.device)
        pattern = torch.tensor([mean + 1, 1, 2 * mean - 1, 0, mean // 2, 2], device=self.device)
        return pattern.repeat(num_seqs)[:num_seqs][self.distinct(num_seqs, num_seqs)]

    def routing(
        self,
        num_tokens: int,
        num_experts: int,
        top_k: int,
        skewed: bool = False,
        alike: bool = False,
    ) -> Arguments:
        """If skewed, a tenth of the experts take about four fifths of the slots. Tokens that are
        alike all choose the same experts."""
        logits = self.normal(num_tokens, num_experts, dtype=torch.float32)
        logits[:, ::10] += 2 * skewed
        best = (logits[:1].expand_as(logits) if alike else logits).topk(top_k)
        return {"topk_weights": best.values.softmax(-1), "topk_ids": best.indices.int()}

    def rows(self, *shape: int, **options: Any) -> Arguments:
        return {"x": self.normal(*shape), **options}
