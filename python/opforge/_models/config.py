"""Checks config.json field by field, and has transformers fill in the family's defaults."""

import copy
import math
from typing import Any

import torch

from opforge._fields import (
    FLAG,
    POSITIVE,
    TEXT,
    Fields,
    Kind,
    either,
    list_of,
    number,
    one_of,
    whole,
)
from opforge._models.architecture import ACTIVATIONS, MODEL_TYPES, ROPE_TYPES, Architecture

TOKENS = either(whole(-1), list_of(whole(-1)))

_SIZE = whole(1, 2**48)
_HEAD_DIM = whole(1, 256)
_NUM_EXPERTS = whole(1, 4096)
_DTYPE = Kind("a dtype's name", lambda x: isinstance(getattr(torch, str(x), None), torch.dtype))

# The fields that each family reads. A key of one family means nothing to another.
_DECODER = {
    "vocab_size": _SIZE,
    "hidden_size": _SIZE,
    "num_hidden_layers": whole(1, 1024),
    "num_attention_heads": _SIZE,
    "num_key_value_heads": _SIZE,
    "head_dim": _HEAD_DIM,
    "max_position_embeddings": _SIZE,
    "rms_norm_eps": number(0),
    "hidden_act": one_of(*ACTIVATIONS),
    "tie_word_embeddings": FLAG,
    "eos_token_id": TOKENS,
}
_DENSE = {"intermediate_size": _SIZE}
_EXPERTS = {
    "num_experts": _NUM_EXPERTS,
    "num_local_experts": _NUM_EXPERTS,
    "num_experts_per_tok": _NUM_EXPERTS,
}
_QWEN3 = {"attention_bias": FLAG, "use_sliding_window": FLAG, "sliding_window": whole(0)}
_QWEN35 = {
    "attention_bias": FLAG,
    "hidden_act": one_of("silu", "swish"),
    "layer_types": list_of(one_of("full_attention", "linear_attention")),
    "full_attention_interval": _SIZE,
    "linear_conv_kernel_dim": whole(2, 4),
    "linear_key_head_dim": _HEAD_DIM,
    "linear_value_head_dim": _SIZE,
    "linear_num_key_heads": _SIZE,
    "linear_num_value_heads": _SIZE,
}
_FAMILIES: dict[str, dict[str, Kind]] = {
    "llama": {**_DENSE, "attention_bias": FLAG, "mlp_bias": FLAG},
    "mixtral": {**_DENSE, **_EXPERTS, "sliding_window": whole(0)},
    "qwen3": {
        **_DENSE,
        **_QWEN3,
        "max_window_layers": whole(0),
        "layer_types": list_of(one_of("full_attention", "sliding_attention")),
    },
    "qwen3_moe": {
        **_DENSE,
        **_EXPERTS,
        **_QWEN3,
        "num_experts": whole(0, 4096),
        "num_local_experts": whole(0, 4096),
        "moe_intermediate_size": _SIZE,
        "decoder_sparse_step": _SIZE,
        "mlp_only_layers": list_of(whole(-1)),
        "norm_topk_prob": FLAG,
    },
    "qwen3_5": {**_DENSE, **_QWEN35},
    "qwen3_5_moe": {
        **_EXPERTS,
        **_QWEN35,
        "moe_intermediate_size": _SIZE,
        "shared_expert_intermediate_size": _SIZE,
    },
}

_SCALING = {"factor": POSITIVE, "original_max_position_embeddings": _SIZE}
_ROPES: dict[str, dict[str, Kind]] = {
    "default": {},
    "linear": _SCALING,
    "dynamic": _SCALING,
    "llama3": {**_SCALING, "low_freq_factor": POSITIVE, "high_freq_factor": POSITIVE},
    "yarn": {
        **_SCALING,
        **dict.fromkeys(("beta_fast", "beta_slow", "mscale", "mscale_all_dim"), number(0)),
        "attention_factor": POSITIVE,
        "truncate": FLAG,
    },
}

# For training, for the vision tower or the draft head, or about the file itself.
_HARMLESS = (
    "*_dropout",
    "*_version",
    "_*",
    "architectures",
    "bos_token_id",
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
    "transformers.js_config",
    "unk_token_id",
    "unsloth_*",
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
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "norm_topk_prob": True,
}


def _check_rope(text: Fields, is_qwen35: bool) -> None:
    """Earlier releases of transformers wrote `rope_scaling`, with the theta outside it."""
    rope = text.inner("rope_scaling" if text.values.get("rope_scaling") else "rope_parameters")
    kind = rope.read("rope_type", one_of(*ROPE_TYPES)) or rope.read("type", one_of(*ROPE_TYPES))
    for key, wanted in _ROPES[(kind or "default").lower()].items():
        rope.read(key, wanted)
    for level in (text, rope):
        level.read("rope_theta", POSITIVE)
        if is_qwen35:
            level.read("partial_rotary_factor", number(0, 1))
    rope.ignore_at({"type": kind, "partial_rotary_factor": 1})
    rope.ignore("mrope_*")  # Text has one position on all three axes.


def _check_sizes(text: Fields, arch: Architecture) -> None:
    """Those that must agree with one another, now that the defaults are in."""
    config = arch.config
    groups = [("num_key_value_heads", "num_attention_heads")]
    if arch.is_qwen35:
        groups.append(("linear_num_key_heads", "linear_num_value_heads"))
    for few, many in groups:
        if getattr(config, many) % getattr(config, few):
            requirement = f"divide {many}, which is {getattr(config, many)}"
            raise text.refusal(few, requirement, getattr(config, few))
    if not _HEAD_DIM.accepts(arch.head_dim):
        raise text.refusal("head_dim", f"be {_HEAD_DIM.description}", arch.head_dim)
    if arch.rotary_dim == 0 or arch.rotary_dim % 2:
        key = "partial_rotary_factor" if arch.is_qwen35 else "head_dim"
        raise text.refusal(key, "leave an even number of channels to rotate", arch.rotary_dim)
    if arch.is_moe and 0 < arch.num_experts < config.num_experts_per_tok:
        requirement = f"be at most the {arch.num_experts} experts"
        raise text.refusal("num_experts_per_tok", requirement, config.num_experts_per_tok)


def _assumed_sizes(text: Fields, kinds: dict[str, Kind], config: Any) -> tuple[str, ...]:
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

    model_type = stored.require("model_type", one_of(*MODEL_TYPES)).lower()
    family = model_type.removesuffix("_text")
    is_qwen35 = family.startswith("qwen3_5")
    text = stored.inner("text_config") if model_type == family and is_qwen35 else stored
    text.read("model_type", TEXT)
    kinds = {**_DECODER, **_FAMILIES[family]}
    for key, kind in kinds.items():
        text.read(key, kind)
    _check_rope(text, is_qwen35)
    is_tied = False
    for level in (text, stored):
        is_tied |= level.read("tie_word_embeddings", FLAG, False)
        level.read("dtype", _DTYPE), level.read("torch_dtype", _DTYPE)
        level.ignore(*_HARMLESS)
    text.ignore_at(_NEUTRAL)
    if is_qwen35:
        text.ignore_at({"attn_output_gate": True, "output_gate_type": "swish"})
        text.ignore_at({"output_gate_type": "silu"})
    if family == "qwen3_moe" and not text.values.get("use_sliding_window"):
        text.ignore("max_window_layers")

    try:
        # By class, so that nothing in the file can name code to run.
        outer: Any = transformers.CONFIG_MAPPING[model_type].from_dict(
            copy.deepcopy(dict(stored.values))
        )
        config = outer.get_text_config()
        config.dtype, config.tie_word_embeddings = config.dtype or outer.dtype, is_tied
        arch = Architecture(config, _assumed_sizes(text, kinds, config))
        if not all(map(math.isfinite, arch.rotary_table(1)[0].tolist())):
            raise ValueError("its rope_parameters give frequencies that are not finite")
    except Exception as error:  # Its checks raise anything.
        reason = " ".join(str(error).split())
        raise ValueError(f"{stored.where} is invalid: {reason}") from error
    _check_sizes(text, arch)
    return arch
