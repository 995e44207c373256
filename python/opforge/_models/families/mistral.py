"""Mistral: Llama with sliding-window attention, in every layer or, in Ministral, in some."""

from collections.abc import Iterator
from typing import ClassVar

from opforge._fields import SIZE, Fields
from opforge._models.architecture import SLIDING_LAYERS, Architecture
from opforge._models.layers import Attention, Block, Layer, Mlp


class Mistral(Architecture):
    title = "Mistral"
    model_types = ("mistral", "ministral")
    fields: ClassVar = {"intermediate_size": SIZE, **SLIDING_LAYERS}

    @classmethod
    def config_type(cls, stored: Fields) -> str:
        """Ministral's checkpoints call themselves Mistral."""
        return "ministral" if stored.values.get("layer_types") else super().config_type(stored)

    def blocks(self, layer: Layer) -> Iterator[Block]:
        window, width = self.window(layer), self.config.intermediate_size
        yield Attention(layer, "input_layernorm", "self_attn", self.heads, window=window)
        yield Mlp(layer, "post_attention_layernorm", "mlp", width, self.activation)
