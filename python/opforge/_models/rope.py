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
    "proportional": {"factor": POSITIVE, "partial_rotary_factor": number(0, 1)},
    "llama3": {**_SCALING, "low_freq_factor": POSITIVE, "high_freq_factor": POSITIVE},
    "longrope": {
        **_SCALING,
        **dict.fromkeys(_LONGROPE_FACTORS, list_of(POSITIVE)),
        "attention_factor": POSITIVE,
    },
}


LAYER_TYPES = FULL, SLIDING = "full_attention", "sliding_attention"
UNROTATED = "unrotated"


def check_rope_fields(
    text: Fields, may_be_partial: bool, aliases: Mapping[str, str], is_by_layer_type: bool
) -> None:
    """Earlier releases of transformers wrote `rope_scaling`, with the theta outside it."""
    has_scaling = bool(text.values.get("rope_scaling"))
    if has_scaling or not is_by_layer_type:
        rope = text.inner("rope_scaling" if has_scaling else "rope_parameters")
        _check_rope(text, rope, may_be_partial, aliases)
    for layer_type in LAYER_TYPES if is_by_layer_type else ():
        _check_rope(text, text.inner("rope_parameters").inner(layer_type), may_be_partial, aliases)


def _check_rope(
    text: Fields, rope: Fields, may_be_partial: bool, aliases: Mapping[str, str]
) -> None:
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
    """Unless it `may_be_partial`, a family rotates whole heads, whatever its config says.

    Layers that slide may have settings of their own, and some may not rotate at all. The table then
    has further columns for them.
    """

    def __init__(
        self,
        config: Any,
        head_dim: int,
        may_be_partial: bool,
        has_unrotated: bool = False,
        layer_type: str = FULL,
        sliding_dim: int | None = None,
    ) -> None:
        self._others: dict[str, Rope | None] = {UNROTATED: None} if has_unrotated else {}
        if layer_type == FULL and SLIDING in config.rope_parameters:
            sliding = Rope(config, sliding_dim or head_dim, may_be_partial, layer_type=SLIDING)
            if sliding.long_after:
                raise ValueError("rope_parameters may have longrope only for full attention")
            self._others[SLIDING] = sliding
        self._config = config = copy.deepcopy(config)
        parameters = config.rope_parameters
        config.rope_parameters = parameters = parameters.get(layer_type, parameters)
        self._type, self._proportion = (
            parameters["rope_type"],
            parameters.get("partial_rotary_factor", 1.0),
        )
        share = float(self._proportion) if may_be_partial and self._type != "proportional" else 1.0
        config.partial_rotary_factor = parameters["partial_rotary_factor"] = share
        config.head_dim, self.dim = head_dim, int(head_dim * share)
        self._widths = [self.dim, *((other or self).dim for other in self._others.values())]

        # Configs often leave the length from before a scaling, but not those that scale by layer.
        stated = config.max_position_embeddings
        original = parameters.get("original_max_position_embeddings") or stated
        is_stretched = self._type in ("linear", "yarn", "longrope") and SLIDING not in self._others
        factor = parameters.get("factor") or 1 if is_stretched else 1
        self.context = int(max(stated, original * factor))
        """The most tokens in a sequence."""

        self.long_after: int | None = original if self._type == "longrope" else None
        """LongRoPE turns all the tokens of any longer sequence by its long factors. Their rows in
        the table begin here."""
        for key in _LONGROPE_FACTORS if self.long_after else ():
            if len(parameters[key]) != self.dim // 2:
                raise ValueError(f"{key} must hold {self.dim // 2} numbers, one per frequency")

    def table_size(self, length: int) -> int:
        return sum(self._sections(length)) * sum(self._widths)

    def columns(self, kind: str) -> slice:
        """Of the table, for a layer type or for `UNROTATED`."""
        place = 1 + list(self._others).index(kind) if kind in self._others else 0
        return slice(sum(self._widths[:place]), sum(self._widths[: place + 1]))

    def table(self, length: int) -> Tensor:
        """For sequences up to `length`. On the host, and in float32 throughout, as in training."""
        with torch.device("cpu"):
            return torch.cat([self._side_by_side(rows) for rows in self._sections(length)])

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

    def _side_by_side(self, length: int) -> Tensor:
        no_turn = torch.tensor([1.0, 0.0]).repeat_interleave(self.dim // 2).expand(length, -1)
        ropes = (self, *self._others.values())
        return torch.cat([rope._cos_sin(length) if rope else no_turn for rope in ropes], dim=1)

    def _cos_sin(self, length: int) -> Tensor:
        if self._type in ("default", "dynamic", "proportional"):
            exponents = torch.arange(0, self.dim, 2).float() / self.dim
            frequencies, scale = 1 / self._config.rope_parameters["rope_theta"] ** exponents, 1.0
            if self._type == "proportional":  # Pairs span the whole head, and the last do not turn.
                frequencies[int(self._proportion * self.dim // 2) :] = 0
                frequencies /= self._config.rope_parameters.get("factor") or 1
        else:
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            frequencies, scale = ROPE_INIT_FUNCTIONS[self._type](self._config, seq_len=length)
        angles = torch.arange(length).float()[:, None] * frequencies
        return torch.cat((angles.cos(), angles.sin()), dim=1).mul_(scale)
