"""Qwen3-MoE: Qwen3's attention, and routed experts in all but the layers that stay dense."""

from collections.abc import Iterator
from typing import ClassVar

from opforge._fields import FLAG, SIZE, Fields, list_of, whole
from opforge._models.architecture import NUM_EXPERTS, Architecture
from opforge._models.layers import Attention, Block, Layer, Mlp, Moe

SPARSE_FIELDS = {
    "intermediate_size": SIZE,
    "num_experts": whole(0, 4096),
    "num_experts_per_tok": NUM_EXPERTS,
    "moe_intermediate_size": SIZE,
    "decoder_sparse_step": SIZE,
    "mlp_only_layers": list_of(whole(-1)),
    "norm_topk_prob": FLAG,
}


def sparse_or_dense(
    arch: Architecture, layer: Layer, norm: str, module: str, shared_width: int = 0
) -> Block:
    config = arch.config
    is_sparse = config.num_experts > 0 and (layer.index + 1) % config.decoder_sparse_step == 0
    if not is_sparse or layer.index in config.mlp_only_layers:
        return Mlp(layer, norm, module, config.intermediate_size, arch.activation)
    return Moe(
        layer,
        norm,
        module,
        config.moe_intermediate_size,
        arch.activation,
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        renormalize=config.norm_topk_prob,
        shared_width=shared_width,
    )


class Qwen3Moe(Architecture):
    title = "Qwen3-MoE"
    model_types = ("qwen3_moe",)
    fields: ClassVar = {
        **SPARSE_FIELDS,
        "num_local_experts": whole(0, 4096),
        "attention_bias": FLAG,
        "use_sliding_window": FLAG,
        "sliding_window": whole(0),
    }

    @classmethod
    def text_config(cls, stored: Fields) -> Fields:
        if not stored.values.get("use_sliding_window"):
            stored.ignore("max_window_layers")
        return stored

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
        yield sparse_or_dense(self, layer, "post_attention_layernorm", "mlp")
