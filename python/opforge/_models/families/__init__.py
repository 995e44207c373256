"""The registry of model families. A file in this folder adds the architectures that it defines."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from opforge._models.architecture import Architecture

FAMILIES: list[type[Architecture]] = [
    value
    for module in (import_module(f"{__name__}.{found.name}") for found in iter_modules(__path__))
    for value in vars(module).values()
    if isinstance(value, type)
    and issubclass(value, Architecture)
    and value.__module__ == module.__name__
]

BY_MODEL_TYPE = {model_type: family for family in FAMILIES for model_type in family.model_types}


def architecture_of(config: Any) -> Architecture:
    """For a transformers config that no file has described."""
    return BY_MODEL_TYPE[config.model_type](config)
