"""What a checkpoint says about generating."""

from typing import Any

from opforge._fields import FLAG, POSITIVE, Fields, Kind, either, list_of, number, whole
from opforge._models.architecture import TOKENS
from opforge._models.folder import Folder

_SAMPLING = {
    "temperature": number(0),
    "top_k": whole(-1),
    "top_p": number(0, 1),
    "min_p": number(0, 1),
}

_STOP = Kind("text that is not empty", lambda x: isinstance(x, str) and x != "")
_ALWAYS = {
    "eos_token_id": TOKENS,
    "max_new_tokens": whole(1),
    "do_sample": FLAG,
    "repetition_penalty": POSITIVE,
    "presence_penalty": number(-1e6, 1e6),
    "frequency_penalty": number(-1e6, 1e6),
    "min_new_tokens": whole(0),
    "stop_strings": either(_STOP, list_of(_STOP)),
}

NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("encoder_repetition_penalty", "typical_p"), 1),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "diversity_penalty", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("remove_invalid_values", "token_healing"), False),
}
"""Options that are not built, at the values that ask for nothing."""

# They steer transformers' speed, its outputs or its beam search, or describe the file.
_HARMLESS = (
    "_*",
    "*_version",
    "*assistant*",
    "*cache*",
    "*compile*",
    "bos_token_id",
    "continuous_batching_config",
    "decoder_start_token_id",
    "early_stopping",
    "length_penalty",
    "low_memory",
    "max_matching_ngram_size",
    "output_*",
    "pad_token_id",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "renormalize_logits",
    "return_dict_in_generate",
    "target_lookbehind",
)


def read_settings(stored: Fields, context: int) -> dict[str, Any]:
    values = {key: stored.read(key, kind) for key, kind in _ALWAYS.items()}
    if values["do_sample"]:
        values |= {key: stored.read(key, kind) for key, kind in _SAMPLING.items()}
    stored.ignore(*_SAMPLING, *_HARMLESS)
    stored.ignore_at({**NEUTRAL, "max_length": 20})  # Old files spell out that default.
    limit = stored.values.get("max_length")
    if values["max_new_tokens"] or (isinstance(limit, int) and limit >= context):
        stored.ignore("max_length")
    return {key: value for key, value in values.items() if value is not None}


def read_defaults(folder: Folder, config: Fields, context: int) -> dict[str, Any]:
    """From generation_config.json, or as transformers has it, from config.json if there is none."""
    in_config = read_settings(config, context)
    if not folder.find("generation_config.json"):
        return in_config
    own = folder.fields("generation_config.json")
    defaults = read_settings(own, context)
    own.warn_of_leftovers()
    return defaults
