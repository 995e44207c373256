"""Qwen3.5 and 3.6: Gated DeltaNet in most layers, and gated attention in the rest.

Norms multiply by 1 + w, and RoPE turns only a part of each head. Published checkpoints hold this
text model beside a vision tower and an MTP head.
"""

from collections.abc import Iterator
from typing import ClassVar

from opforge._fields import FLAG, SIZE, Fields, list_of, one_of, whole
from opforge._models.architecture import HEAD_DIM, Architecture
from opforge._models.layers import Attention, Block, GatedDeltaNet, Layer, Mlp

HYBRID_FIELDS = {
    "attention_bias": FLAG,
    "hidden_act": one_of("silu", "swish"),
    "layer_types": list_of(one_of("full_attention", "linear_attention")),
    "full_attention_interval": SIZE,
    "linear_conv_kernel_dim": whole(2, 4),
    "linear_key_head_dim": HEAD_DIM,
    "linear_value_head_dim": SIZE,
    "linear_num_key_heads": SIZE,
    "linear_num_value_heads": SIZE,
}


class Qwen35(Architecture):
    title = "Qwen3.5"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5", "qwen3_5_text")
    fields: ClassVar = {"intermediate_size": SIZE, **HYBRID_FIELDS}
    has_partial_rope = True
    norm_offset = 1.0
    interleaves_projections: ClassVar = False

    @classmethod
    def text_config(cls, stored: Fields) -> Fields:
        text = stored if cls.config_type(stored).endswith("_text") else stored.inner("text_config")
        text.ignore_at({"attn_output_gate": True, "output_gate_type": "swish"})
        text.ignore_at({"output_gate_type": "silu"})
        return text

    def check(self, text: Fields) -> None:
        super().check(text)
        self.require_divisor(text, "linear_num_key_heads", "linear_num_value_heads")

    def blocks(self, layer: Layer) -> Iterator[Block]:
        config = self.config
        if config.layer_types[layer.index] == "full_attention":
            yield from self.attention_layer(layer)
            return
        yield GatedDeltaNet(
            layer,
            "input_layernorm",
            "linear_attn",
            key_heads=config.linear_num_key_heads,
            key_dim=config.linear_key_head_dim,
            value_heads=config.linear_num_value_heads,
            value_dim=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
            is_interleaved=self.interleaves_projections,
        )
        yield self.feed_forward(layer, "post_attention_layernorm", "mlp")

    def attention_layer(self, layer: Layer) -> Iterator[Block]:
        yield Attention(
            layer,
            "input_layernorm",
            "self_attn",
            self.heads,
            qkv_bias=self.config.attention_bias,
            o_bias=self.config.attention_bias,
            qk_norm=True,
            output_gate=True,
        )
        yield self.feed_forward(layer, "post_attention_layernorm", "mlp")

    mtp_blocks = attention_layer

    def feed_forward(self, layer: Layer, norm: str, module: str) -> Block:
        return Mlp(layer, norm, module, self.config.intermediate_size, self.activation)
