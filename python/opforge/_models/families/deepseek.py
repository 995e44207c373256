"""DeepSeek-V2 and V3, and Kimi K2, which is V3 under another name: multi-head latent attention,
and many small experts. V3 routes by sigmoids with a bias, and V2 by a softmax."""

import math
from typing import Any, ClassVar

from opforge._fields import FLAG, SIZE, Fields, one_of, whole
from opforge._models.deepseek_moe import EXPERT_FIELDS, WithDeepSeekMoe
from opforge._models.layers import Block, LatentAttention, LatentHeads, Layer

_FIELDS = {
    **EXPERT_FIELDS,
    "q_lora_rank": SIZE,
    "kv_lora_rank": whole(1, 512),
    "qk_nope_head_dim": SIZE,
    "qk_rope_head_dim": whole(2, 64),
    "v_head_dim": SIZE,
    "attention_bias": one_of(False),
    "mlp_bias": one_of(False),
    "moe_layer_freq": one_of(1),
}


class DeepseekV3(WithDeepSeekMoe):
    title = "DeepSeek-V3"
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v3", "kimi_k2")
    fields: ClassVar = {
        **_FIELDS,
        "rope_interleave": FLAG,
        "scoring_func": one_of("sigmoid"),
        "topk_method": one_of("noaux_tc"),
    }

    @classmethod
    def text_config(cls, stored: Fields) -> Fields:
        stored.ignore("auto_map", "aux_loss_alpha", "seq_aux", "ep_size", "qk_head_dim")
        return stored

    @classmethod
    def config_type(cls, stored: Fields) -> str:
        return cls.model_types[0]

    def check(self, text: Fields) -> None:
        config = self.config
        for key, other in (
            ("num_key_value_heads", "num_attention_heads"),
            ("head_dim", "qk_rope_head_dim"),
        ):
            if (value := getattr(config, key)) != getattr(config, other):
                raise text.refusal(key, f"equal {other}", value)
        if config.v_head_dim is None:
            raise text.refusal("v_head_dim", f"be {SIZE.description}")
        super().check(text)

    def attention(self, layer: Layer) -> Block:
        config, rope = self.config, self.config.rope_parameters
        sizes = (config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim)
        heads = LatentHeads(self.heads.queries, config.q_lora_rank, config.kv_lora_rank, *sizes)
        # YaRN's temperature, on the channels that do not turn too.
        stretch = max(rope.get("factor") or 1, 1) if rope["rope_type"] != "default" else 1
        warmth = 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(stretch)
        scale = warmth**2 / math.sqrt(heads.unrotated + heads.rotary)
        return LatentAttention(layer, "input_layernorm", "self_attn", heads, scale, self.is_neox)

    @property
    def is_neox(self) -> bool:
        return not self.config.rope_interleave


class DeepseekV2(DeepseekV3):
    title = "DeepSeek-V2"
    model_types = ("deepseek_v2",)
    fields: ClassVar = {
        **_FIELDS,
        "norm_topk_prob": one_of(False),
        "scoring_func": one_of("softmax"),
        "topk_method": one_of("greedy", "group_limited_greedy"),
    }
    is_neox = False

    def routing(self) -> dict[str, Any]:
        has_groups = str(self.config.topk_method).lower() == "group_limited_greedy"
        one_group = {} if has_groups else {"num_groups": 1, "top_groups": 1}
        return super().routing() | {"scoring": "softmax"} | one_group
