"""GLM-4-MoE, which is GLM-4.5 and 4.6: DeepSeek-V3's router and experts, on grouped-query attention
whose RoPE turns a part of each head."""

from typing import ClassVar

from opforge._fields import FLAG
from opforge._models.deepseek_moe import EXPERT_FIELDS, WithDeepSeekMoe
from opforge._models.layers import Attention, Block, Layer


class Glm4Moe(WithDeepSeekMoe):
    title = "GLM-4-MoE"
    model_types = ("glm4_moe",)
    fields: ClassVar = {**EXPERT_FIELDS, "attention_bias": FLAG, "use_qk_norm": FLAG}
    has_partial_rope = True

    def attention(self, layer: Layer) -> Block:
        options = {"qkv_bias": self.config.attention_bias, "qk_norm": self.config.use_qk_norm}
        return Attention(layer, "input_layernorm", "self_attn", self.heads, **options)
