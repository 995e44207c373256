"""gpt-oss: attention with sinks, which slides in every other layer, and experts with biases."""

from collections.abc import Iterator
from typing import ClassVar

from opforge._fields import FLAG, SIZE, Fields, one_of
from opforge._models.architecture import NUM_EXPERTS, SLIDING_LAYERS, Architecture
from opforge._models.layers import Attention, BiasedMoe, Block, Layer


class GptOss(Architecture):
    title = "gpt-oss"
    model_types = ("gpt_oss",)
    fields: ClassVar = {
        "intermediate_size": SIZE,
        "num_experts": NUM_EXPERTS,
        "num_local_experts": NUM_EXPERTS,
        "num_experts_per_tok": NUM_EXPERTS,
        "attention_bias": FLAG,
        "hidden_act": one_of("silu"),
        "swiglu_alpha": one_of(1.702),
        "swiglu_limit": one_of(7),
        **SLIDING_LAYERS,
    }

    @classmethod
    def text_config(cls, stored: Fields) -> Fields:
        """Two keys repeat others, under the names of OpenAI's own code."""
        values = stored.values
        rope = stored.inner("rope_scaling" if values.get("rope_scaling") else "rope_parameters")
        stored.ignore_at(
            {
                "experts_per_token": values.get("num_experts_per_tok"),
                "initial_context_length": rope.values.get("original_max_position_embeddings"),
            }
        )
        return stored

    def blocks(self, layer: Layer) -> Iterator[Block]:
        config = self.config
        biases = {"qkv_bias": config.attention_bias, "o_bias": config.attention_bias}
        yield Attention(
            layer,
            "input_layernorm",
            "self_attn",
            self.heads,
            window=self.window(layer),
            sinks=True,
            **biases,
        )
        sizes = (config.intermediate_size, config.num_experts, config.num_experts_per_tok)
        yield BiasedMoe(layer, "post_attention_layernorm", "mlp", *sizes)
