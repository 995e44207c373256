"""GLM-4-MoE, which is GLM-4.5 and 4.6: DeepSeek-V3's router and experts after a few dense layers,
on grouped-query attention whose RoPE turns a part of each head."""

from collections.abc import Iterator
from typing import Any, ClassVar

from opforge._fields import FLAG, POSITIVE, SIZE, Fields, whole
from opforge._models.architecture import NUM_EXPERTS, Architecture
from opforge._models.layers import Attention, Block, Layer, Mlp, SigmoidMoe


class Glm4Moe(Architecture):
    title = "GLM-4-MoE"
    model_types = ("glm4_moe",)
    fields: ClassVar = {
        "intermediate_size": SIZE,
        "attention_bias": FLAG,
        "use_qk_norm": FLAG,
        "first_k_dense_replace": whole(0),
        "moe_intermediate_size": SIZE,
        "n_routed_experts": NUM_EXPERTS,
        "n_shared_experts": SIZE,
        "num_experts_per_tok": NUM_EXPERTS,
        "n_group": NUM_EXPERTS,
        "topk_group": NUM_EXPERTS,
        "norm_topk_prob": FLAG,
        "routed_scaling_factor": POSITIVE,
        "num_nextn_predict_layers": whole(0, 1024),
        "num_mtp_layers": whole(0, 1024),
    }
    has_partial_rope = True

    def __init__(self, config: Any, assumed: tuple[str, ...] = ()) -> None:
        super().__init__(config, assumed)
        self.draft_layers = getattr(config, "num_nextn_predict_layers", 1)

    @property
    def num_experts(self) -> int:
        return int(self.config.n_routed_experts)

    def check(self, text: Fields) -> None:
        super().check(text)
        config = self.config
        self.require_divisor(text, "n_group", "n_routed_experts")
        competing = config.topk_group * config.n_routed_experts // config.n_group
        if config.topk_group > config.n_group or competing < config.num_experts_per_tok:
            wanted = "be at most n_group, and leave num_experts_per_tok experts to choose"
            raise text.refusal("topk_group", wanted, config.topk_group)

    def blocks(self, layer: Layer) -> Iterator[Block]:
        config, norm = self.config, "post_attention_layernorm"
        yield Attention(
            layer,
            "input_layernorm",
            "self_attn",
            self.heads,
            qkv_bias=config.attention_bias,
            qk_norm=config.use_qk_norm,
        )
        if layer.index < config.first_k_dense_replace:
            yield Mlp(layer, norm, "mlp", config.intermediate_size, self.activation)
            return
        yield SigmoidMoe(
            layer,
            norm,
            "mlp",
            config.moe_intermediate_size,
            self.activation,
            num_experts=config.n_routed_experts,
            top_k=config.num_experts_per_tok,
            shared_width=config.n_shared_experts * config.moe_intermediate_size,
            renormalize=config.norm_topk_prob,
            num_groups=config.n_group,
            top_groups=config.topk_group,
            scale=config.routed_scaling_factor,
        )
