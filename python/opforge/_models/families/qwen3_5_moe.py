"""Qwen3.5-MoE: Qwen3.5 with routed experts, and one shared expert behind a sigmoid gate."""

from typing import ClassVar

from opforge._fields import SIZE
from opforge._models.architecture import NUM_EXPERTS
from opforge._models.families.qwen3_5 import HYBRID_FIELDS, Qwen35
from opforge._models.layers import Block, Layer, Moe


class Qwen35Moe(Qwen35):
    title = "Qwen3.5-MoE"
    model_types = ("qwen3_5_moe", "qwen3_5_moe_text")
    fields: ClassVar = {
        "num_experts": NUM_EXPERTS,
        "num_experts_per_tok": NUM_EXPERTS,
        **HYBRID_FIELDS,
        "moe_intermediate_size": SIZE,
        "shared_expert_intermediate_size": SIZE,
    }

    def feed_forward(self, layer: Layer, norm: str, module: str) -> Block:
        config = self.config
        return Moe(
            layer,
            norm,
            module,
            config.moe_intermediate_size,
            self.activation,
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            shared_width=config.shared_expert_intermediate_size,
        )
