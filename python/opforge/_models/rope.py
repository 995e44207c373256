"""Rotary position embeddings: the settings of each scaling, and the table that they give."""

import copy
from typing import Any

import torch
from torch import Tensor

from opforge._fields import FLAG, POSITIVE, SIZE, Fields, Kind, number, one_of

_SCALING = {"factor": POSITIVE, "original_max_position_embeddings": SIZE}
_TYPES: dict[str, dict[str, Kind]] = {
    "default": {},
    "linear": _SCALING,
    "dynamic": _SCALING,  # It differs from "default" only past the context.
    "yarn": {
        **_SCALING,
        **dict.fromkeys(("beta_fast", "beta_slow", "mscale", "mscale_all_dim"), number(0)),
        "attention_factor": POSITIVE,
        "truncate": FLAG,
    },
    "llama3": {**_SCALING, "low_freq_factor": POSITIVE, "high_freq_factor": POSITIVE},
}


def check_rope_fields(text: Fields, may_be_partial: bool) -> None:
    """Earlier releases of transformers wrote `rope_scaling`, with the theta outside it."""
    rope = text.inner("rope_scaling" if text.values.get("rope_scaling") else "rope_parameters")
    kind = rope.read("rope_type", one_of(*_TYPES)) or rope.read("type", one_of(*_TYPES))
    for key, wanted in _TYPES[(kind or "default").lower()].items():
        rope.read(key, wanted)
    for level in (text, rope):
        level.read("rope_theta", POSITIVE)
        if may_be_partial:
            level.read("partial_rotary_factor", number(0, 1))
        level.ignore_at({"partial_rotary_factor": 1})
    rope.ignore_at({"type": kind})
    rope.ignore("mrope_*")  # Text has one position on all three axes.


class Rope:
    """Unless it `may_be_partial`, a family rotates whole heads, whatever its config says."""

    def __init__(self, config: Any, head_dim: int, may_be_partial: bool) -> None:
        self._config = config = copy.deepcopy(config)
        parameters = config.rope_parameters
        share = float(parameters.get("partial_rotary_factor", 1.0)) if may_be_partial else 1.0
        config.partial_rotary_factor = parameters["partial_rotary_factor"] = share
        config.head_dim, self.dim = head_dim, int(head_dim * share)
        self._type = parameters["rope_type"]

        # Configs often leave the length from before a scaling.
        stated = config.max_position_embeddings
        original = parameters.get("original_max_position_embeddings") or stated
        factor = parameters.get("factor") or 1 if self._type in ("linear", "yarn") else 1
        self.context = int(max(stated, original * factor))
        """The most tokens in a sequence."""

    def table(self, length: int) -> Tensor:
        """On the host, and in float32 throughout, as the models were trained."""
        with torch.device("cpu"):
            if self._type in ("default", "dynamic"):
                exponents = torch.arange(0, self.dim, 2).float() / self.dim
                frequencies, scale = (
                    1 / self._config.rope_parameters["rope_theta"] ** exponents,
                    1.0,
                )
            else:
                from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

                frequencies, scale = ROPE_INIT_FUNCTIONS[self._type](self._config)
            angles = torch.arange(length).float()[:, None] * frequencies
        return torch.cat((angles.cos(), angles.sin()), dim=1).mul_(scale)
