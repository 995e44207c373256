"""Defines torch.ops.opforge over the C API, for releases of PyTorch without the stable ABI."""

from collections.abc import Callable
from ctypes import Structure, byref, c_bool, c_char_p, c_float, c_int64, c_size_t, pointer, sizeof
from typing import Any

import torch

from opforge._native import c_api

# In the order of opforge_dtype.
_NAMES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "int32", "int64", "uint8", "bool")
_DTYPES = {getattr(torch, name): code for code, name in enumerate(_NAMES)}


def device_of(device: torch.device) -> c_api.Device:
    if device.type not in ("cpu", "cuda"):
        raise ValueError("be on a CPU or a CUDA device, got another kind")
    return c_api.Device(c_api.CPU if device.type == "cpu" else c_api.CUDA, device.index or 0)


def _view(tensor: torch.Tensor) -> c_api.Tensor:
    if tensor.dtype not in _DTYPES:
        raise ValueError(
            "have a float type of 32 bits or fewer, or int32, int64, uint8 or bool, "
            f"got {str(tensor.dtype).removeprefix('torch.')}"
        )
    numbers = c_int64 * tensor.ndim
    return c_api.Tensor(
        tensor.data_ptr(),
        _DTYPES[tensor.dtype],
        tensor.ndim,
        numbers(*tensor.shape),
        numbers(*tensor.stride()),
        device_of(tensor.device),
    )


def _views(tensors: list[torch.Tensor]) -> c_api.Tensors:
    return c_api.Tensors((c_api.Tensor * len(tensors))(*map(_view, tensors)), len(tensors))


# For each kind of parameter in c_api.h: how a value becomes one.
_KINDS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("in", "out", "optional_in", "optional_out"), lambda x: pointer(_view(x))),
    "outs": _views,
    "bool": c_bool,
    "int64_t": c_int64,
    "float": c_float,
    "optional_int": lambda x: pointer(c_int64(x)),
    "optional_float": lambda x: pointer(c_float(x)),
    "name": c_api.text,
    "optional_name": c_api.text,
}


def _options(values: list[Any]) -> object:
    """The struct of an `_ex` form. All its fields are pointers."""
    kinds = [c_char_p if value is None or type(value) is bytes else type(value) for value in values]
    fields = [("size", c_size_t), *((f"_{i}", kind) for i, kind in enumerate(kinds))]
    struct = type("Options", (Structure,), {"_fields_": fields})
    return byref(struct(sizeof(struct), *values))


def _kernel(op: str) -> Callable[..., None]:
    parameters, defaults = c_api.OPERATORS[op].parameters, c_api.OPERATORS[op].defaults

    def kernel(*values: Any) -> None:
        # PyTorch drops the last arguments where they have their defaults.
        values += tuple(defaults[name] for _, name in parameters[len(values) :])
        arguments = []
        for (kind, name), value in zip(parameters, values, strict=True):
            try:
                arguments.append(None if value is None else _KINDS[kind](value))
            except ValueError as complaint:
                raise ValueError(f"{op}: {name} must {complaint}") from None
        items = (item for value in values for item in (value if type(value) is list else [value]))
        device = next(item.device for item in items if isinstance(item, torch.Tensor))
        if count := c_api.OPERATORS[op].num_options:
            arguments[-count:] = [_options(arguments[-count:])]
        function = getattr(c_api.library, f"opforge_{op}{'_ex' * bool(count)}")

        needed = c_size_t()
        context = c_api.Context(device_of(device), workspace_needed=pointer(needed))
        c_api.check(function(byref(context), *arguments))
        workspace = torch.empty(needed.value, dtype=torch.uint8, device=device)
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
        context = c_api.Context(context.device, stream, workspace.data_ptr(), needed.value)
        c_api.check(function(byref(context), *arguments))

    return kernel


def define(library: torch.library.Library) -> None:
    for op, declaration in c_api.OPERATORS.items():
        library.define(declaration.schema)
        for key in ("CPU", "CUDA"):
            library.impl(op, _kernel(op), key)
