"""transformers hands a model's keyword arguments down to every layer."""

from collections.abc import Mapping
from typing import Any

from opforge._fields import warn_of

# They have done their work before a layer is called, or steer what the model returns.
_HARMLESS = frozenset(
    {
        "cache_position",
        "is_causal",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "mm_token_type_ids",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "shift_labels",
        "use_cache",
    }
)


def warn_of_unused(layer: str, arguments: Mapping[str, Any], *used: str) -> None:
    unused = [
        name
        for name, value in arguments.items()
        if value is not None and value is not False and name not in _HARMLESS and name not in used
    ]
    if unused:
        warn_of(f"these arguments of {layer} are not applied", unused)
