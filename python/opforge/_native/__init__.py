"""Defines torch.ops.opforge over the compiled library, through one of two bindings."""

import os
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from opforge._native import c_api

_STABLE = c_api.FOLDER / "libopforge_torch.so"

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


def _fake(*args: object, **kwargs: object) -> None:
    """Operators write into tensors that they are given, so there is no shape to work out."""


def _choose_binding() -> str:
    release = tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])
    usable = ["stable", "ctypes"] if release >= (2, 10) and _STABLE.exists() else ["ctypes"]
    wanted = os.environ.get("OPFORGE_BINDING") or usable[0]
    if wanted not in usable:
        raise ImportError(
            f"OPFORGE_BINDING must be {' or '.join(usable)} with this build and "
            f"PyTorch {torch.__version__}, got {wanted!r}"
        )
    return wanted


BINDING = _choose_binding()
_library = torch.library.Library("opforge", "FRAGMENT")  # What it registers lives as long as it.
if BINDING == "stable":
    torch.ops.load_library(_STABLE)
else:
    from opforge._native import ctypes_binding

    ctypes_binding.define(_library)

ops: Any = ModuleType("opforge")
for _op in c_api.OPERATORS:
    setattr(ops, _op, _raising_value_errors(getattr(torch.ops.opforge, _op).default))
    if hasattr(torch.library, "register_fake"):
        torch.library.register_fake(f"opforge::{_op}", _fake)
    else:
        _library.impl(_op, _fake, "Meta")
