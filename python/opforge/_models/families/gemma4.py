"""Gemma 4: Gemma 3's sandwich norms with plain weights, normed values and unscaled scores. Full
layers have wider heads of their own, whose keys may serve as values. Experts may run beside each
MLP, and a scalar multiplies the stream after each layer."""

from collections.abc import Iterator
from typing import Any, ClassVar

from opforge._fields import FLAG, POSITIVE, SIZE, Fields, Kind, one_of, whole
from opforge._models.architecture import HEAD_DIM, NUM_EXPERTS, SLIDING_LAYERS, Architecture
from opforge._models.layers import Block, Heads, Layer, Mlp, MoeBesideMlp, NormedValueAttention
from opforge._models.rope import SLIDING, Rope

_BY_LAYER = {"head_dim": HEAD_DIM, "num_key_value_heads": SIZE}
_EXPERTS = {"num_experts": NUM_EXPERTS, "top_k_experts": NUM_EXPERTS, "moe_intermediate_size": SIZE}


def _gives_heads(layers: Any) -> bool:
    return isinstance(layers, dict) and all(
        isinstance(own, dict) and all(k in _BY_LAYER and _BY_LAYER[k].accepts(own[k]) for k in own)
        for own in layers.values()
    )


class Gemma4(Architecture):
    title = "Gemma 4"
    model_types = ("gemma4", "gemma4_text")
    fields: ClassVar = {
        "intermediate_size": SIZE,
        "attention_bias": FLAG,
        "attention_k_eq_v": FLAG,
        "global_head_dim": HEAD_DIM,
        "num_global_key_value_heads": SIZE,
        "per_layer_config": Kind(f"layers' {' and '.join(_BY_LAYER)} alone", _gives_heads),
        "final_logit_softcapping": POSITIVE,
        "use_bidirectional_attention": one_of("vision"),
        "hidden_size_per_layer_input": whole(0),
        "num_kv_shared_layers": one_of(0),
        "enable_moe_block": FLAG,
        "rope_theta": Kind("inside rope_parameters", lambda _: False),
        **_EXPERTS,
        **SLIDING_LAYERS,
    }
    has_rope_by_layer_type = True
    activation_key = "hidden_activation"
    scales_embeddings = True

    def __init__(self, config: Any, assumed: tuple[str, ...] = ()) -> None:
        for kind in config.layer_types:
            if not {"rope_type", "rope_theta"} <= set(config.rope_parameters.get(kind) or ()):
                raise ValueError(f"rope_parameters must give a rope_type and rope_theta for {kind}")
        layers = [config.per_layer_config[i] for i in range(config.num_hidden_layers)]
        self._heads = [
            Heads(x.num_attention_heads, x.num_key_value_heads, x.head_dim) for x in layers
        ]
        self._dims = {kind: x.dim for kind, x in zip(config.layer_types, self._heads, strict=True)}
        super().__init__(layers[-1], assumed)  # That layer is a full one.
        self.rope = Rope(layers[-1], self.heads.dim, False, sliding_dim=self._dims.get(SLIDING))
        self.config, self.logit_softcap = config, config.final_logit_softcapping

    @classmethod
    def text_config(cls, stored: Fields) -> Fields:
        if not cls.config_type(stored).endswith("_text"):
            stored.ignore("*_token_id", "*_token_index", "audio_config")
            stored = stored.inner("text_config")
        stored.ignore("vocab_size_per_layer_input", "use_double_wide_mlp")  # For refused layers.
        return stored

    def check(self, text: Fields) -> None:
        config = self.config
        if size := config.hidden_size_per_layer_input:
            wanted = "be 0, since per-layer embeddings are not run"
            raise text.refusal("hidden_size_per_layer_input", wanted, size)
        for kind, (queries, keys, dim) in zip(config.layer_types, self._heads, strict=True):
            if queries % keys:
                raise text.refusal("num_key_value_heads", f"divide the {queries} heads", keys)
            if dim % 2 or dim != self._dims[kind]:
                raise text.refusal("head_dim", "be even, and one for each of layer_types", dim)
        if config.enable_moe_block:
            for key, size_kind in _EXPERTS.items():
                text.require(key, size_kind)
            if config.top_k_experts > config.num_experts:
                raise text.refusal("top_k_experts", f"be at most the {config.num_experts} experts")

    def blocks(self, layer: Layer) -> Iterator[Block]:
        config = self.config
        has_values = not config.attention_k_eq_v or config.layer_types[layer.index] == SLIDING
        attention = NormedValueAttention(
            layer,
            "input_layernorm",
            "self_attn",
            self._heads[layer.index],
            qkv=("q_proj", "k_proj", "v_proj")[: 2 + has_values],
            qkv_bias=config.attention_bias,
            o_bias=config.attention_bias,
            qk_norm=True,
            window=self.window(layer),
            scale=1.0,
        )
        yield layer.then_norm(attention, "post_attention_layernorm")
        block: Block = Mlp(
            layer, "pre_feedforward_layernorm", "mlp", config.intermediate_size, self.activation
        )
        if config.enable_moe_block:
            sizes = (config.moe_intermediate_size, config.num_experts, config.top_k_experts)
            block = MoeBesideMlp(layer, block, self.activation, *sizes)
        block.stream_factor = layer.loader.take(layer.path("layer_scalar"), (1,))
        yield layer.then_norm(block, "post_feedforward_layernorm")
