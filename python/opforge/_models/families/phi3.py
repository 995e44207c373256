"""Phi-3, 3.5 and 4: Llama with its projections stored fused, one window, and LongRoPE."""

from collections.abc import Iterator
from typing import ClassVar

from opforge._fields import SIZE, Fields
from opforge._models.architecture import Architecture
from opforge._models.layers import Attention, Block, Layer, Mlp


class Phi3(Architecture):
    title = "Phi-3"
    model_types = ("phi3",)
    fields: ClassVar = {
        "intermediate_size": SIZE,
        "original_max_position_embeddings": SIZE,
        "sliding_window": SIZE,
    }
    has_partial_rope = True
    rope_aliases: ClassVar = {"su": "longrope", "yarn": "longrope"}

    @classmethod
    def text_config(cls, stored: Fields) -> Fields:
        stored.ignore("*_pdrop")
        stored.ignore_at({"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False})
        return stored

    def blocks(self, layer: Layer) -> Iterator[Block]:
        window, width = self.window(layer), self.config.intermediate_size
        yield Attention(
            layer, "input_layernorm", "self_attn", self.heads, qkv=["qkv_proj"], window=window
        )
        yield Mlp(
            layer,
            "post_attention_layernorm",
            "mlp",
            width,
            self.activation,
            gate_up=["gate_up_proj"],
        )
