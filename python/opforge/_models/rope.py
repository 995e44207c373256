"""Rotary position embeddings: the settings of each scaling, and the table that they give."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opforge._fields import FLAG, POSITIVE, SIZE, Fields, Kind, list_of, number, one_of

_SCALING = {"factor": POSITIVE, "original_max_position_embeddings": SIZE}
_LONGROPE_FACTORS = ("short_factor", "long_factor")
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
    "longrope": {
        **_SCALING,
        **dict.fromkeys(_LONGROPE_FACTORS, list_of(POSITIVE)),
        "attention_factor": POSITIVE,
    },
}


def check_rope_fields(text: Fields, may_be_partial: bool, aliases: Mapping[str, str]) -> None:
    """Earlier releases of transformers wrote `rope_scaling`, with the theta outside it."""
    rope = text.inner("rope_scaling" if text.values.get("rope_scaling") else "rope_parameters")
    names = one_of(*{**_TYPES, **aliases})
    name = rope.read("rope_type", names) or rope.read("type", names, "default")
    kind = aliases.get(name.lower(), name.lower())
    for key, wanted in _TYPES[kind].items():
        (rope.require if key in _LONGROPE_FACTORS else rope.read)(key, wanted)
    for level in (text, rope):
        level.read("rope_theta", POSITIVE)
        if may_be_partial:
            level.read("partial_rotary_factor", number(0, 1))
        level.ignore_at({"partial_rotary_factor": 1})
    for same in (name, *(alias for alias, meant in aliases.items() if meant == kind)):
        rope.ignore_at({"type": same})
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
        is_stretched = self._type in ("linear", "yarn", "longrope")
        factor = parameters.get("factor") or 1 if is_stretched else 1
        self.context = int(max(stated, original * factor))
        """The most tokens in a sequence."""

        self.long_after: int | None = original if self._type == "longrope" else None
        """LongRoPE turns all the tokens of any longer sequence by its long factors. Their rows in
        the table begin here."""
        for key in _LONGROPE_FACTORS if self.long_after else ():
            if len(parameters[key]) != self.dim // 2:
                raise ValueError(f"{key} must hold {self.dim // 2} numbers, one per frequency")

    def table_rows(self, length: int) -> int:
        return sum(self._sections(length))

    def table(self, length: int) -> Tensor:
        """For sequences up to `length`. On the host, and in float32 throughout, as in training."""
        with torch.device("cpu"):
            return torch.cat([self._cos_sin(rows) for rows in self._sections(length)])

    def axes(self) -> Tensor | None:
        """For tokens with a time, a height and a width: which of them turns each frequency. They
        take turns for as long as `mrope_section` lasts, and time has the rest."""
        section = self._config.rope_parameters.get("mrope_section")
        if section is None:
            return None
        axes = [i % 3 if i < 3 * section[i % 3] else 0 for i in range(self.dim // 2)]
        return torch.tensor(axes, dtype=torch.int32, device="cpu")

    def _sections(self, length: int) -> list[int]:
        short = self.long_after or length
        return [short, length] if length > short else [length]

    def _cos_sin(self, length: int) -> Tensor:
        if self._type in ("default", "dynamic"):
            exponents = torch.arange(0, self.dim, 2).float() / self.dim
            frequencies, scale = 1 / self._config.rope_parameters["rope_theta"] ** exponents, 1.0
        else:
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            frequencies, scale = ROPE_INIT_FUNCTIONS[self._type](self._config, seq_len=length)
        angles = torch.arange(length).float()[:, None] * frequencies
        return torch.cat((angles.cos(), angles.sin()), dim=1).mul_(scale)
