"""What the families with DeepSeek's experts share: a few dense layers, and then routed experts in
groups beside shared ones."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from opforge._fields import FLAG, POSITIVE, SIZE, Fields, whole
from opforge._models.architecture import NUM_EXPERTS, Architecture
from opforge._models.layers import Block, DeepSeekMoe, Layer, Mlp

EXPERT_FIELDS = {
    "intermediate_size": SIZE,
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


class WithDeepSeekMoe(Architecture):
    def __init__(self, config: Any, assumed: tuple[str, ...] = ()) -> None:
        super().__init__(config, assumed)
        self.draft_layers = getattr(config, "num_nextn_predict_layers", 1)

    @abstractmethod
    def attention(self, layer: Layer) -> Block: ...

    def routing(self) -> dict[str, Any]:
        """The options of `moe_topk`."""
        config = self.config
        return {
            "scoring": "sigmoid",
            "renormalize": bool(config.norm_topk_prob),
            "num_groups": config.n_group,
            "top_groups": config.topk_group,
            "scale": config.routed_scaling_factor,
        }

    @property
    def num_experts(self) -> int:
        return int(self.config.n_routed_experts)

    def check(self, text: Fields) -> None:
        config, routing = self.config, self.routing()
        count, kept = routing["num_groups"], routing["top_groups"]
        needed = {"num_experts_per_tok": config.num_experts_per_tok, "n_group": count}
        needed |= {"topk_group": kept, "first_k_dense_replace": config.first_k_dense_replace}
        for key, value in needed.items():
            if value is None:
                raise text.refusal(key, f"be {EXPERT_FIELDS[key].description}")
        super().check(text)
        if count > 1:
            self.require_divisor(text, "n_group", "n_routed_experts")
        if kept > count or kept * self.num_experts // count < config.num_experts_per_tok:
            wanted = "be at most n_group, and leave num_experts_per_tok experts to choose"
            raise text.refusal("topk_group", wanted, kept)

    def blocks(self, layer: Layer) -> Iterator[Block]:
        config, norm = self.config, "post_attention_layernorm"
        yield self.attention(layer)
        if layer.index < config.first_k_dense_replace:
            yield Mlp(layer, norm, "mlp", config.intermediate_size, self.activation)
            return
        yield DeepSeekMoe(
            layer,
            norm,
            "mlp",
            config.moe_intermediate_size,
            self.activation,
            num_experts=config.n_routed_experts,
            top_k=config.num_experts_per_tok,
            shared_width=config.n_shared_experts * config.moe_intermediate_size,
            **self.routing(),
        )
