"""What every model family has. Each file in `families/` derives one from it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from opforge._fields import FLAG, SIZE, Fields, Kind, either, list_of, number, one_of, whole
from opforge._models.layers import Block, Caching, Heads, Layer, LayerInputs
from opforge._models.loader import Loader
from opforge._models.ranks import Ranks
from opforge._models.rope import FULL, Rope
from opforge._ops.elementwise import Activation

HEAD_DIM = whole(1, 512)
NUM_EXPERTS = whole(1, 4096)
TOKENS = either(whole(-1), list_of(whole(-1)))
SLIDING_LAYERS = {
    "sliding_window": whole(0),
    "layer_types": list_of(one_of("full_attention", "sliding_attention")),
}

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
ACTIVATION = one_of(*_ACTIVATIONS)

DECODER_FIELDS = {
    "vocab_size": SIZE,
    "hidden_size": SIZE,
    "num_hidden_layers": whole(1, 1024),
    "num_attention_heads": SIZE,
    "num_key_value_heads": SIZE,
    "head_dim": HEAD_DIM,
    "max_position_embeddings": SIZE,
    "rms_norm_eps": number(0),
    "tie_word_embeddings": FLAG,
    "eos_token_id": TOKENS,
}


class Architecture(ABC):
    """A family's model, at the sizes of a transformers config."""

    title: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    # What it reads of config.json beside DECODER_FIELDS. One family's key means nothing to another.
    fields: ClassVar[Mapping[str, Kind]]
    has_partial_rope: ClassVar[bool] = False
    has_rope_by_layer_type: ClassVar[bool] = False
    has_unrotated_layers: ClassVar[bool] = False
    rope_aliases: ClassVar[Mapping[str, str]] = {}  # Its own names for rope types.
    norm_offset: ClassVar[float] = 0.0  # Added to the weight of each RMSNorm.
    activation_key: ClassVar[str] = "hidden_act"
    scales_embeddings: ClassVar[bool] = False  # By the root of the hidden size.
    logit_softcap: float | None = None
    draft_layers: int = 0  # Stored after the last one, and not read.

    def __init__(self, config: Any, assumed: tuple[str, ...] = ()) -> None:
        """`assumed` names the sizes that config.json leaves to the family's defaults."""
        self.config, self.assumed = config, assumed
        count = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // count
        self.heads = Heads(count, config.num_key_value_heads, head_dim)
        self.rope = Rope(config, head_dim, self.has_partial_rope, self.has_unrotated_layers)
        self.activation = _ACTIVATIONS[getattr(config, self.activation_key)]
        self.norm_options: dict[str, Any] = {
            "eps": config.rms_norm_eps,
            "weight_offset": self.norm_offset,
        }

    @abstractmethod
    def blocks(self, layer: Layer) -> Iterator[Block]:
        """Those of one decoder layer, in order."""

    def layer_inputs(self, loader: Loader) -> LayerInputs | None:
        return None

    def mtp_blocks(self, layer: Layer) -> Iterator[Block]:
        """Those of the multi-token-prediction head."""
        raise ValueError(f"speculate='mtp' needs an MTP head, and none is read for {self.title}")

    @classmethod
    def text_config(cls, stored: Fields) -> Fields:
        """The part of config.json that describes the language model, less the family's own keys
        that change no result."""
        return stored

    @classmethod
    def config_type(cls, stored: Fields) -> str:
        """The model type whose class in transformers takes this config.json."""
        return str(stored.values["model_type"]).lower()

    def check(self, text: Fields) -> None:
        """Refuses sizes that disagree with one another, now that the defaults are in."""
        self.require_divisor(text, "num_key_value_heads", "num_attention_heads")
        if not HEAD_DIM.accepts(self.heads.dim):
            raise text.refusal("head_dim", f"be {HEAD_DIM.description}", self.heads.dim)
        if self.rope.dim == 0 or self.rope.dim % 2:
            key = "head_dim" if self.rope.dim == self.heads.dim else "partial_rotary_factor"
            raise text.refusal(key, "leave an even number of channels to rotate", self.rope.dim)
        if "num_experts_per_tok" in self.fields:
            top_k, count = self.config.num_experts_per_tok, self.num_experts
            if 0 < count < top_k:
                raise text.refusal("num_experts_per_tok", f"be at most the {count} experts", top_k)

    @property
    def num_experts(self) -> int:
        return int(self.config.num_experts)

    def require_divisor(self, text: Fields, few: str, many: str) -> None:
        divisor, count = getattr(self.config, few), getattr(self.config, many)
        if count % divisor:
            raise text.refusal(few, f"divide {many}, which is {count}", divisor)

    def layer(self, index: int, loader: Loader, ranks: Ranks, caching: Caching) -> Layer:
        columns = self.rope.columns(self.rope_kind(index))
        hidden_size = self.config.hidden_size
        return Layer(index, hidden_size, self.norm_options, loader, ranks, caching, columns)

    def rope_kind(self, index: int) -> str:
        return self.config.layer_types[index] if self.has_rope_by_layer_type else FULL

    def window(self, layer: Layer) -> int | None:
        """Without `layer_types`, every layer of a family that reads `sliding_window` slides."""
        if "sliding_window" not in self.fields:
            return None
        types = "layer_types" in self.fields and getattr(self.config, "layer_types", None)
        slides = not types or types[layer.index] == "sliding_attention"
        return (self.config.sliding_window or None) if slides else None
