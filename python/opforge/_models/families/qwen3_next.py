"""Qwen3-Next: Qwen3.5-MoE, with Gated DeltaNet's projections stored key head by key head. Some
layers may stay dense, as in Qwen3-MoE."""

from typing import ClassVar

from opforge._fields import SIZE, Fields
from opforge._models.families.qwen3_5 import HYBRID_FIELDS, Qwen35
from opforge._models.families.qwen3_moe import SPARSE_FIELDS, sparse_or_dense
from opforge._models.layers import Block, Layer


class Qwen3Next(Qwen35):
    title = "Qwen3-Next"
    model_types = ("qwen3_next",)
    fields: ClassVar = {**SPARSE_FIELDS, **HYBRID_FIELDS, "shared_expert_intermediate_size": SIZE}
    interleaves_projections: ClassVar = True

    @classmethod
    def text_config(cls, stored: Fields) -> Fields:
        return stored

    def feed_forward(self, layer: Layer, norm: str, module: str) -> Block:
        shared_width = self.config.shared_expert_intermediate_size
        return sparse_or_dense(self, layer, norm, module, shared_width)
