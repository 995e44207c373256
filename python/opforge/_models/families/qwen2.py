"""Qwen2 and 2.5: Llama with a bias on q, k and v, which no key mentions. Later layers may slide."""

from collections.abc import Iterator
from typing import ClassVar

from opforge._fields import FLAG, SIZE, Fields, whole
from opforge._models.architecture import SLIDING_LAYERS, Architecture
from opforge._models.layers import Attention, Block, Layer, Mlp


class Qwen2(Architecture):
    title = "Qwen2"
    model_types = ("qwen2",)
    fields: ClassVar = {
        "intermediate_size": SIZE,
        "use_sliding_window": FLAG,
        "max_window_layers": whole(0),
        **SLIDING_LAYERS,
    }

    @classmethod
    def text_config(cls, stored: Fields) -> Fields:
        stored.ignore_at({"use_mrope": False, "attention_bias": True})
        return stored

    def blocks(self, layer: Layer) -> Iterator[Block]:
        window, width = self.window(layer), self.config.intermediate_size
        yield Attention(
            layer, "input_layernorm", "self_attn", self.heads, qkv_bias=True, window=window
        )
        yield Mlp(layer, "post_attention_layernorm", "mlp", width, self.activation)
