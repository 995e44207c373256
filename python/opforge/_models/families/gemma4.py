"""Gemma 4: Gemma 3's sandwich norms with plain weights, normed values and unscaled scores. Full
layers have wider heads of their own, whose keys may serve as values. Experts may run beside each
MLP, and a scalar multiplies the stream after each layer. The small models add per-layer embeddings,
and their last layers read the cache of an earlier one."""

from collections.abc import Iterator
from typing import Any, ClassVar

from opforge._fields import FLAG, POSITIVE, SIZE, Fields, Kind, one_of, whole
from opforge._models.architecture import HEAD_DIM, NUM_EXPERTS, SLIDING_LAYERS, Architecture
from opforge._models.layers import (
    Attention,
    Block,
    BorrowingAttention,
    Heads,
    Layer,
    LayerInputMlp,
    LayerInputs,
    Mlp,
    MoeBesideMlp,
)
from opforge._models.loader import Loader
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
        "vocab_size_per_layer_input": whole(0),
        "num_kv_shared_layers": whole(0),
        "use_double_wide_mlp": FLAG,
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
        self._with_caches = max(config.num_hidden_layers - config.num_kv_shared_layers, 0)

    @classmethod
    def text_config(cls, stored: Fields) -> Fields:
        if not cls.config_type(stored).endswith("_text"):
            stored.ignore("*_token_id", "*_token_index", "audio_config")
            stored = stored.inner("text_config")
        return stored

    def check(self, text: Fields) -> None:
        config = self.config
        rows = config.vocab_size_per_layer_input
        if config.hidden_size_per_layer_input and rows != config.vocab_size:
            wanted = "equal vocab_size unless hidden_size_per_layer_input is 0"
            raise text.refusal("vocab_size_per_layer_input", wanted, rows)
        layers, first = list(zip(config.layer_types, self._heads, strict=True)), self._with_caches
        lent = dict(layers[:first])
        for kind, heads in layers[first:]:
            if lent.get(kind) != heads:
                wanted = "leave each of layer_types an earlier layer with the same heads"
                raise text.refusal("num_kv_shared_layers", wanted, config.num_kv_shared_layers)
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

    def layer_inputs(self, loader: Loader) -> LayerInputs | None:
        config, width = self.config, self.config.hidden_size_per_layer_input
        sizes = ((config.vocab_size, config.hidden_size), config.num_hidden_layers, width)
        return LayerInputs(loader, *sizes, config.rms_norm_eps) if width else None

    def attention(self, layer: Layer) -> Block:
        config, kind = self.config, self.config.layer_types[layer.index]
        place = (layer, "input_layernorm", "self_attn", self._heads[layer.index])
        if layer.index >= self._with_caches:
            return BorrowingAttention(*place, layer.lenders[kind], config.attention_bias)
        has_values = not config.attention_k_eq_v or kind == SLIDING
        layer.lenders[kind] = attention = Attention(
            *place,
            qkv=("q_proj", "k_proj", "v_proj")[: 2 + has_values],
            qkv_bias=config.attention_bias,
            o_bias=config.attention_bias,
            qk_norm=True,
            v_norm=True,
            window=self.window(layer),
            scale=1.0,
        )
        return attention

    def blocks(self, layer: Layer) -> Iterator[Block]:
        config = self.config
        yield layer.then_norm(self.attention(layer), "post_attention_layernorm")
        is_wide = config.use_double_wide_mlp and layer.index >= self._with_caches
        width = config.intermediate_size * (1 + is_wide)
        block: Block = Mlp(layer, "pre_feedforward_layernorm", "mlp", width, self.activation)
        if config.enable_moe_block:
            sizes = (config.moe_intermediate_size, config.num_experts, config.top_k_experts)
            block = MoeBesideMlp(layer, block, self.activation, *sizes)
        layer.then_norm(block, "post_feedforward_layernorm")
        if width := config.hidden_size_per_layer_input:
            yield block
            block = LayerInputMlp(layer, width, self.activation)
            layer.then_norm(block, "post_per_layer_input_norm")
        block.stream_factor = layer.loader.take(layer.path("layer_scalar"), (1,))
        yield block
