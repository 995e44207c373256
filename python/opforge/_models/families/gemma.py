"""Gemma 2 and 3: a norm before and after each block, each multiplying by 1 + w, scaled embeddings,
and layers that slide. Gemma 2 caps its attention scores. Gemma 3 norms each query and key head, has
a RoPE for each layer type, and is published beside a vision tower."""

from collections.abc import Iterator
from typing import Any, ClassVar

from opforge._fields import FLAG, POSITIVE, SIZE, Fields, one_of
from opforge._models.architecture import SLIDING_LAYERS, Architecture
from opforge._models.layers import Attention, Block, Layer, Mlp

_FIELDS = {
    "intermediate_size": SIZE,
    "attention_bias": FLAG,
    "query_pre_attn_scalar": POSITIVE,
    "final_logit_softcapping": POSITIVE,
    "use_bidirectional_attention": one_of(False),
    **SLIDING_LAYERS,
}


class Gemma2(Architecture):
    title = "Gemma 2"
    model_types: ClassVar[tuple[str, ...]] = ("gemma2",)
    fields: ClassVar = {**_FIELDS, "attn_logit_softcapping": POSITIVE}
    norm_offset = 1.0
    activation_key = "hidden_activation"
    scales_embeddings = True

    def __init__(self, config: Any, assumed: tuple[str, ...] = ()) -> None:
        super().__init__(config, assumed)
        self.logit_softcap = config.final_logit_softcapping

    @classmethod
    def text_config(cls, stored: Fields) -> Fields:
        stored.ignore("cache_implementation")
        stored.ignore_at({"hidden_act": "gelu_pytorch_tanh"})
        stored.ignore_at({"sliding_window_size": stored.values.get("sliding_window")})
        return stored

    def attention_options(self) -> dict[str, Any]:
        return {"softcap": self.config.attn_logit_softcapping}

    def blocks(self, layer: Layer) -> Iterator[Block]:
        config = self.config
        attention = Attention(
            layer,
            "input_layernorm",
            "self_attn",
            self.heads,
            qkv_bias=config.attention_bias,
            o_bias=config.attention_bias,
            window=self.window(layer),
            scale=config.query_pre_attn_scalar**-0.5,
            **self.attention_options(),
        )
        yield layer.then_norm(attention, "post_attention_layernorm")
        mlp = Mlp(
            layer, "pre_feedforward_layernorm", "mlp", config.intermediate_size, self.activation
        )
        yield layer.then_norm(mlp, "post_feedforward_layernorm")


class Gemma3(Gemma2):
    title = "Gemma 3"
    model_types = ("gemma3", "gemma3_text")
    fields: ClassVar = {**_FIELDS, "sliding_window_pattern": SIZE, "rope_local_base_freq": POSITIVE}
    has_rope_by_layer_type = True

    @classmethod
    def text_config(cls, stored: Fields) -> Fields:
        if cls.config_type(stored).endswith("_text"):
            return super().text_config(stored)
        stored.ignore("*_token_index", "mm_tokens_per_image")
        return super().text_config(stored.inner("text_config"))

    def attention_options(self) -> dict[str, Any]:
        return {"qk_norm": True}
