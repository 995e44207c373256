"""Loads the compiled library, and tells PyTorch's tracers about its operators."""

import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

LIBRARY = Path(__file__).parent / "lib" / "libopforge_torch.so"

if not LIBRARY.exists():
    raise ImportError(f"opforge is not built: {LIBRARY} is missing; run ./build.sh build")
torch.ops.load_library(LIBRARY)

# How the C++ library words every bad argument or setting.
_BAD_ARGUMENT = re.compile(r"\w+(: .+)? must ")


def _raising_value_errors(op: Callable[..., Any]) -> Callable[..., Any]:
    """Newer PyTorch releases turn std::invalid_argument into RuntimeError; this turns it back."""

    def call(*args: Any) -> Any:
        try:
            return op(*args)
        except RuntimeError as error:
            if _BAD_ARGUMENT.match(str(error)):
                raise ValueError(str(error)) from None
            raise

    return call


def _namespace(name: str, members: list[str]) -> Any:
    module = ModuleType(name)
    for member in members:
        op = getattr(getattr(torch.ops, name), member).default
        setattr(module, member, _raising_value_errors(op))
    return module


def _fake(*args: object, **kwargs: object) -> None:
    """Operators write into tensors that they are given, so there is no shape to work out."""


OPERATORS: list[str] = torch.ops._opforge.operators()
ops = _namespace("opforge", OPERATORS)
runtime = _namespace(
    "_opforge", ["build", "device", "get_settings", "gpu_count", "kernels", "set_settings"]
)

for _name in OPERATORS:
    torch.library.register_fake(f"opforge::{_name}", _fake)
