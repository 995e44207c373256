"""Qwen3: Llama with a norm on each query and key head. Later layers may slide."""

from collections.abc import Iterator
from typing import ClassVar

from opforge._fields import FLAG, SIZE, whole
from opforge._models.architecture import SLIDING_LAYERS, Architecture
from opforge._models.layers import Attention, Block, Layer, Mlp


class Qwen3(Architecture):
    title = "Qwen3"
    model_types = ("qwen3",)
    fields: ClassVar = {
        "intermediate_size": SIZE,
        "attention_bias": FLAG,
        "use_sliding_window": FLAG,
        "max_window_layers": whole(0),
        **SLIDING_LAYERS,
    }

    def blocks(self, layer: Layer) -> Iterator[Block]:
        config = self.config
        yield Attention(
            layer,
            "input_layernorm",
            "self_attn",
            self.heads,
            qkv_bias=config.attention_bias,
            o_bias=config.attention_bias,
            qk_norm=True,
            window=self.window(layer),
        )
        yield Mlp(
            layer, "post_attention_layernorm", "mlp", config.intermediate_size, self.activation
        )
