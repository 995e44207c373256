"""What sets one model apart from another, read from its transformers config."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opforge._ops.elementwise import Activation

MODEL_TYPES = (
    "llama",
    "mixtral",
    "qwen3",
    "qwen3_moe",
    "qwen3_5",
    "qwen3_5_text",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
)

# "dynamic" differs from "default" only past the context.
ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def require_one_of(what: str, value: object, supported: Any) -> None:
    if value not in list(supported):
        raise ValueError(f"{what} must be one of {', '.join(supported)}, got {value!r}")


@dataclass(frozen=True)
class Architecture:
    """Sizes that all families name alike are read from `config` where they are needed."""

    config: Any
    assumed: tuple[str, ...] = ()  # The sizes that config.json leaves to the family's defaults.

    def __post_init__(self) -> None:
        require_one_of("rope_type", self._rope_type, ROPE_TYPES)
        require_one_of("hidden_act", self.config.hidden_act, ACTIVATIONS)

    def has(self, option: str) -> bool:
        """A config keeps keys that its family does not declare, and its model ignores them."""
        return hasattr(type(self.config), option) and bool(getattr(self.config, option))

    @property
    def is_qwen35(self) -> bool:
        return bool(self.config.model_type.startswith("qwen3_5"))

    @property
    def is_moe(self) -> bool:
        return "moe" in self.config.model_type or self.config.model_type == "mixtral"

    @property
    def has_qk_norm(self) -> bool:
        return bool(self.config.model_type.startswith("qwen3"))

    @property
    def norm(self) -> dict[str, Any]:
        """The options of `rms_norm`."""
        return {"eps": self.config.rms_norm_eps, "weight_offset": float(self.is_qwen35)}

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.config.hidden_act]

    @property
    def head_dim(self) -> int:
        default = self.config.hidden_size // self.config.num_attention_heads
        return int(getattr(self.config, "head_dim", None) or default)

    @property
    def num_experts(self) -> int:
        names = ("num_experts", "num_local_experts")
        return int(max(getattr(self.config, name, 0) for name in names))

    @property
    def _layer_types(self) -> list[str]:
        if self.has("layer_types"):
            return list(self.config.layer_types)
        kind = "sliding_attention" if self.has("sliding_window") else "full_attention"
        return [kind] * int(self.config.num_hidden_layers)

    def is_recurrent(self, layer: int) -> bool:
        return self._layer_types[layer] == "linear_attention"

    def window(self, layer: int) -> int | None:
        slides = self._layer_types[layer] == "sliding_attention"
        return self.config.sliding_window if slides else None

    def is_sparse(self, layer: int) -> bool:
        if self.config.model_type != "qwen3_moe":
            return self.is_moe
        is_due = (layer + 1) % self.config.decoder_sparse_step == 0
        return self.num_experts > 0 and is_due and layer not in self.config.mlp_only_layers

    @property
    def _rope_type(self) -> str:
        return str(self.config.rope_parameters["rope_type"])

    @property
    def context(self) -> int:
        """The most tokens in a sequence. Configs often leave the length from before a scaling."""
        stated, rope = self.config.max_position_embeddings, self.config.rope_parameters
        original = rope.get("original_max_position_embeddings") or stated
        factor = rope.get("factor") or 1 if self._rope_type in ("linear", "yarn") else 1
        return int(max(stated, original * factor))

    @property
    def _rotated_share(self) -> float:
        """The other families rotate whole heads, whatever their config says."""
        rope = self.config.rope_parameters
        return float(rope.get("partial_rotary_factor", 1.0)) if self.is_qwen35 else 1.0

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self._rotated_share)

    def rotary_table(self, length: int) -> Tensor:
        """On the host, and in float32 throughout, as the models were trained."""
        with torch.device("cpu"):
            if self._rope_type in ("default", "dynamic"):
                exponents = torch.arange(0, self.rotary_dim, 2).float() / self.rotary_dim
                frequencies, scale = 1 / self.config.rope_parameters["rope_theta"] ** exponents, 1.0
            else:
                from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

                config = copy.deepcopy(self.config)
                config.rope_parameters["partial_rotary_factor"] = self._rotated_share
                config.partial_rotary_factor = self._rotated_share
                frequencies, scale = ROPE_INIT_FUNCTIONS[self._rope_type](config)
            angles = torch.arange(length).float()[:, None] * frequencies
        return torch.cat((angles.cos(), angles.sin()), dim=1).mul_(scale)
