"""Checks config.json field by field, and has transformers fill in the family's defaults."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch

from opforge._fields import FLAG, TEXT, Fields, Kind, one_of
from opforge._models.architecture import ACTIVATION, DECODER_FIELDS, Architecture
from opforge._models.families import BY_MODEL_TYPE
from opforge._models.rope import check_rope_fields

_DTYPE = Kind("a dtype's name", lambda x: isinstance(getattr(torch, str(x), None), torch.dtype))

# For training, for the vision tower or the draft head, or about the file itself.
_HARMLESS = (
    "*_dropout",
    "*_version",
    "_*",
    "architectures",
    "bos_token_id",
    "chunk_size_feed_forward",
    "eos_token_id",
    "gradient_checkpointing",
    "id2label",
    "image_token_id",
    "initializer_range",
    "is_llama_config",
    "label2id",
    "language_model_only",
    "mamba_ssm_dtype",  # The state is float32, the widest that it names.
    "mtp_*",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "pad_token_id",
    "pretraining_tp",
    "return_dict",
    "router_aux_loss_coef",
    "router_jitter_noise",
    "sep_token_id",
    "tf_legacy_loss",
    "torchscript",
    "transformers.js_config",
    "unk_token_id",
    "unsloth_*",
    "use_bfloat16",
    "use_cache",
    "video_token_id",
    "vision_*",
)

# Options of other families and libraries, at the values that describe what is computed anyway.
_NEUTRAL = {
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "is_causal": True,
    "is_encoder_decoder": False,
    "is_decoder": False,
    "add_cross_attention": False,
    "tie_encoder_decoder": False,
    "rope_interleaved": False,
    "norm_topk_prob": True,
}


def _assumed_sizes(text: Fields, kinds: Mapping[str, Kind], config: Any) -> tuple[str, ...]:
    aliases = config.attribute_map
    given = {aliases.get(key, key) for key, value in text.values.items() if value is not None}
    return tuple(
        key
        for key, kind in kinds.items()
        if "whole" in kind.description
        and aliases.get(key, key) not in given
        and getattr(config, key, None) is not None
    )


def read_architecture(stored: Fields) -> Architecture:
    """What it does not read stays among the leftovers of `stored`."""
    import transformers

    family = BY_MODEL_TYPE[stored.require("model_type", one_of(*BY_MODEL_TYPE)).lower()]
    text = family.text_config(stored)
    text.read("model_type", TEXT)
    kinds = {**DECODER_FIELDS, family.activation_key: ACTIVATION, **family.fields}
    for key, kind in kinds.items():
        text.read(key, kind)
    check_rope_fields(
        text, family.has_partial_rope, family.rope_aliases, family.has_rope_by_layer_type
    )
    ties = {level.read("tie_word_embeddings", FLAG) for level in (text, stored)} - {None}
    for level in (text, stored):
        level.read("dtype", _DTYPE), level.read("torch_dtype", _DTYPE)
        level.ignore(*_HARMLESS)
    text.ignore_at(_NEUTRAL)

    try:
        # By class, so that nothing in the file can name code to run.
        config_class = transformers.CONFIG_MAPPING[family.config_type(stored)]
        # Under a field's other name, a null would get past its checks.
        aliases = {*config_class.attribute_map, *config_class.attribute_map.values()}
        values = {k: v for k, v in stored.values.items() if v is not None or k not in aliases}
        outer: Any = config_class.from_dict(copy.deepcopy(values))
        config = outer.get_text_config()
        is_tied = any(ties or [outer.tie_word_embeddings])
        config.dtype, config.tie_word_embeddings = config.dtype or outer.dtype, is_tied
        arch = family(config, _assumed_sizes(text, kinds, config))
        if not all(map(math.isfinite, arch.rope.table(1)[0].tolist())):
            raise ValueError("its rope_parameters give frequencies that are not finite")
    except Exception as error:  # Its checks raise anything.
        reason = " ".join(str(error).split())
        raise ValueError(f"{stored.where} is invalid: {reason}") from error
    arch.check(text)
    return arch
