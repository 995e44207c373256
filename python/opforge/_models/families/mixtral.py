"""Mixtral: Llama's attention in one window for all layers, and routed experts for its MLP."""

from collections.abc import Iterator
from typing import ClassVar

from opforge._fields import SIZE, whole
from opforge._models.architecture import NUM_EXPERTS, Architecture
from opforge._models.layers import Attention, Block, Layer, Moe


class Mixtral(Architecture):
    title = "Mixtral"
    model_types = ("mixtral",)
    fields: ClassVar = {
        "intermediate_size": SIZE,
        "num_experts": NUM_EXPERTS,
        "num_local_experts": NUM_EXPERTS,
        "num_experts_per_tok": NUM_EXPERTS,
        "sliding_window": whole(0),
    }

    def blocks(self, layer: Layer) -> Iterator[Block]:
        config, window = self.config, self.window(layer)
        yield Attention(layer, "input_layernorm", "self_attn", self.heads, window=window)
        yield Moe(
            layer,
            "post_attention_layernorm",
            "mlp" if layer.stores("mlp.gate") else "block_sparse_moe",
            config.intermediate_size,
            self.activation,
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
        )
