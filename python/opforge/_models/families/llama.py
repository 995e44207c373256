"""Llama: pre-norm layers of grouped-query attention with RoPE, and a gated MLP."""

from collections.abc import Iterator
from typing import ClassVar

from opforge._fields import FLAG, SIZE
from opforge._models.architecture import Architecture
from opforge._models.layers import Attention, Block, Layer, Mlp


class Llama(Architecture):
    title = "Llama"
    model_types = ("llama",)
    fields: ClassVar = {"intermediate_size": SIZE, "attention_bias": FLAG, "mlp_bias": FLAG}

    def blocks(self, layer: Layer) -> Iterator[Block]:
        config = self.config
        yield Attention(
            layer,
            "input_layernorm",
            "self_attn",
            self.heads,
            qkv_bias=config.attention_bias,
            o_bias=config.attention_bias,
            window=self.window(layer),
        )
        yield Mlp(
            layer,
            "post_attention_layernorm",
            "mlp",
            config.intermediate_size,
            self.activation,
            bias=config.mlp_bias,
        )
