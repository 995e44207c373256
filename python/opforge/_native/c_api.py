"""c_api.h through ctypes: its structs, its errors, and the operators that it declares."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

from opforge._native import declarations

FOLDER = Path(__file__).parents[1] / "lib"
CPU, CUDA = 0, 1


class Device(ctypes.Structure):
    _fields_ = (("type", c_int32), ("index", c_int32))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("sizes", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("device", Device),
    )


class Tensors(ctypes.Structure):
    _fields_ = (("tensors", POINTER(Tensor)), ("count", c_size_t))


class Context(ctypes.Structure):
    _fields_ = (
        ("device", Device),
        ("stream", c_void_p),
        ("workspace", c_void_p),
        ("workspace_bytes", c_size_t),
        ("workspace_needed", POINTER(c_size_t)),
    )


class Settings(ctypes.Structure):
    _fields_ = (
        ("max_tier", c_char_p),
        ("max_isa", c_char_p),
        ("debug", c_bool),
        ("dependent_launch", c_bool),
    )


class DeviceInfo(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("name", "tier", "isa")),
        *((name, c_int64) for name in ("num_units", "shared_bytes", "l2_bytes")),
    )


class BuildInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, c_char_p)
        for name in ("version", "compiler", "cuda_version", "cuda_architectures", "tiers")
    )


def load(path: Path) -> ctypes.CDLL:
    if not path.exists():
        raise ImportError(f"opforge is not built: {path} is missing; run ./build.sh build")
    loaded = ctypes.CDLL(str(path))
    loaded.opforge_last_error.restype = loaded.opforge_last_kernel.restype = c_char_p
    return loaded


def check(status: int) -> None:
    if status:
        kind = {1: ValueError, 3: MemoryError}.get(status, RuntimeError)
        raise kind(library.opforge_last_error().decode(errors="replace"))


def text(value: str) -> bytes:
    """A C string. A NUL inside is spelled out, so that what follows it is not lost."""
    return value.replace("\0", "\\0").encode(errors="backslashreplace")


library = load(FOLDER / "libopforge.so")
OPERATORS = declarations.read(FOLDER / "c_api.h")
