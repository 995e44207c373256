"""OLMo 2 and 3: each block's output is normed, and not its input. Queries and keys are normed over
all their heads. In OLMo 3 most layers slide, and only the others scale their RoPE."""

from collections.abc import Iterator
from typing import ClassVar

from opforge._fields import FLAG, SIZE, Fields
from opforge._models.architecture import SLIDING_LAYERS, Architecture
from opforge._models.layers import Block, Layer, Mlp, WholeNormAttention
from opforge._models.rope import SLIDING


class Olmo2(Architecture):
    title = "OLMo 2"
    model_types = ("olmo2",)
    fields: ClassVar = {"intermediate_size": SIZE, "attention_bias": FLAG}

    def blocks(self, layer: Layer) -> Iterator[Block]:
        config = self.config
        attention = WholeNormAttention(
            layer,
            None,
            "self_attn",
            self.heads,
            qkv_bias=config.attention_bias,
            o_bias=config.attention_bias,
            window=self.window(layer),
        )
        yield layer.then_norm(attention, "post_attention_layernorm")
        mlp = Mlp(layer, None, "mlp", config.intermediate_size, self.activation)
        yield layer.then_norm(mlp, "post_feedforward_layernorm")


class Olmo3(Olmo2):
    title = "OLMo 3"
    model_types = ("olmo3",)
    fields: ClassVar = {**Olmo2.fields, **SLIDING_LAYERS}
    has_rope_by_layer_type = True

    def check(self, text: Fields) -> None:
        super().check(text)
        # transformers' releases differ on whether it also holds for the layers that slide.
        sliding_theta = self.config.rope_parameters[SLIDING]["rope_theta"]
        if text.values.get("rope_theta") not in (None, sliding_theta):
            raise text.refusal("rope_theta", "be given for each layer type, in rope_parameters")
