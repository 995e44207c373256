"""The build, the devices, and the settings that steer kernel selection."""

import ctypes
import itertools
import os
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from opforge._native import c_api

Tier = Literal["cpu", "simt", "sm80", "sm90"]
Isa = Literal["baseline", "avx2", "avx512", "avx512_bf16"]

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
GPU_TIERS: tuple[Tier, ...] = ("simt", "sm80", "sm90")
ISAS: tuple[Isa, ...] = ("baseline", "avx2", "avx512", "avx512_bf16")


class BuildInfo(NamedTuple):
    version: str
    compiler: str
    cuda_version: str
    cuda_architectures: str
    tiers: list[Tier]


class DeviceInfo(NamedTuple):
    name: str
    tier: Tier
    isa: Isa
    num_units: int
    shared_bytes: int
    l2_bytes: int


class Settings(NamedTuple):
    tier: Tier
    isa: Isa
    debug: bool
    dependent_launch: bool
    plan: str
    constant_weights: bool
    batch_invariant: bool


def _ask(function: str, answer: ctypes.Structure, *arguments: object) -> list[Any]:
    """The fields of the struct that a function of the C API fills."""
    c_api.check(getattr(c_api.library, function)(*arguments, ctypes.byref(answer)))
    values = (getattr(answer, field[0]) for field in answer._fields_)
    return [value.decode() if isinstance(value, bytes) else value for value in values]


def _ask_text(function: str) -> str:
    text = ctypes.c_char_p()
    c_api.check(getattr(c_api.library, function)(ctypes.byref(text)))
    return (text.value or b"").decode(errors="replace")


def _ask_flag(function: str) -> bool:
    flag = ctypes.c_bool()
    c_api.check(getattr(c_api.library, function)(ctypes.byref(flag)))
    return flag.value


def is_batch_invariant() -> bool:
    return _ask_flag("opforge_get_batch_invariant")


def build_info() -> BuildInfo:
    version, compiler, cuda, architectures, tiers = _ask(
        "opforge_describe_build", c_api.BuildInfo()
    )
    return BuildInfo(version, compiler, cuda, architectures, tiers.split())


def current_settings() -> Settings:
    fields = _ask("opforge_get_settings", c_api.Settings())
    flags = _ask_flag("opforge_get_constant_weights"), is_batch_invariant()
    return Settings._make([*fields, _ask_text("opforge_forced_plan"), *flags])


def _apply(settings: Settings) -> None:
    tier, isa, debug, dependent_launch, plan, constant_weights, batch_invariant = settings
    fields = c_api.Settings(c_api.text(tier), c_api.text(isa), debug, dependent_launch)
    c_api.check(c_api.library.opforge_set_settings(ctypes.byref(fields)))
    c_api.check(c_api.library.opforge_force_plan(c_api.text(plan)))
    c_api.check(c_api.library.opforge_set_constant_weights(ctypes.c_bool(constant_weights)))
    c_api.check(c_api.library.opforge_set_batch_invariant(ctypes.c_bool(batch_invariant)))


def devices() -> list[torch.device]:
    """The CPU, then each GPU that both this build and PyTorch can use."""
    count = c_api.library.opforge_num_gpus() if torch.cuda.is_available() else 0
    return [torch.device("cpu")] + [torch.device("cuda", index) for index in range(count)]


def describe(device: torch.device) -> DeviceInfo:
    where = c_api.Device(c_api.CPU if device.type == "cpu" else c_api.CUDA, device.index or 0)
    info = DeviceInfo(*_ask("opforge_describe", c_api.DeviceInfo(), where))
    return info._replace(name=_processor_name()) if device.type == "cpu" else info


def _processor_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.machine()


def variants(device: torch.device) -> dict[str, Settings]:
    """Settings for each tier of a GPU, or each instruction set of the CPU, up to the cap."""
    info, now = describe(device), current_settings()
    if device.type == "cpu":
        count = min(ISAS.index(info.isa), ISAS.index(now.isa)) + 1
        return {isa: now._replace(isa=isa) for isa in ISAS[:count]}
    if now.tier == "cpu":
        raise ValueError(f"the tier is capped at cpu, but the device is {device}")
    count = min(GPU_TIERS.index(info.tier), GPU_TIERS.index(now.tier)) + 1
    return {tier: now._replace(tier=tier) for tier in GPU_TIERS[:count]}


@contextmanager
def override(
    *,
    tier: Tier | None = None,
    isa: Isa | None = None,
    debug: bool | None = None,
    dependent_launch: bool | None = None,
    plan: str | None = None,
    constant_weights: bool | None = None,
    batch_invariant: bool | None = None,
) -> Iterator[None]:
    """Change the calling thread's settings within a `with` block.

    Args:
        tier: The best tier of kernels to use. Default: `OPFORGE_TIER`.
        isa: The best CPU instruction set to use. Default: `OPFORGE_ISA`.
        debug: Check a GPU's indices on the host, which synchronises. Default: `OPFORGE_DEBUG`.
        dependent_launch: Let consecutive kernels overlap. Default: `OPFORGE_DEPENDENT_LAUNCH`.
        plan: Choices to force, as `last_plan` words them. Default: `OPFORGE_PLAN`.
        constant_weights: Promise that no kernel still running on the stream writes a call's
            weights, so that they may be loaded early. Default: `OPFORGE_CONSTANT_WEIGHTS`.
        batch_invariant: Give a token's results the same bits, whatever else is in the call and
            however its sequence is cut into calls. Default: `OPFORGE_BATCH_INVARIANT`.
    """
    before = current_settings()
    wanted: dict[str, Any] = {
        "tier": tier,
        "isa": isa,
        "debug": debug,
        "dependent_launch": dependent_launch,
        "plan": plan,
        "constant_weights": constant_weights,
        "batch_invariant": batch_invariant,
    }
    try:
        _apply(before._replace(**{name: new for name, new in wanted.items() if new is not None}))
        yield
    finally:
        _apply(before)


def last_kernels() -> list[str]:
    """The kernels of the calling thread's latest operator. Each name ends in its tier."""
    names = (c_api.library.opforge_last_kernel(ctypes.c_size_t(i)) for i in itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def last_plan() -> str:
    """The kernels and tiles that the calling thread's latest operator chose, as CHOICE=OPTION.

    Options belong to one build, and may change with the next.
    """
    return _ask_text("opforge_last_plan")


def other_plans() -> list[str]:
    """Each other option that the choices of `last_plan` had, as a plan for `override`."""
    return _ask_text("opforge_other_plans").split()


def why_no_gpu() -> str:
    """For when `devices` has none."""
    built_with = build_info().cuda_version
    if not built_with:
        return "this build has no CUDA"
    try:
        describe(torch.device("cuda", 0))
    except RuntimeError as error:
        return f"this build needs a driver for CUDA {built_with.partition('.')[0]}, and {error}"
    return f"PyTorch {torch.__version__} cannot use it"


def _has_idle_gpu() -> bool:
    """Whether the machine has a card that the user has not hidden. A driver that is too old for
    CUDA still has its device file."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return torch.cuda.is_available() or (not is_hidden and Path("/dev/nvidiactl").exists())


def choose_device(name: str) -> torch.device:
    """From "auto", "cpu", "cuda" or "cuda:N". Under torchrun, a rank's own GPU is its local one."""
    present = {str(device): device for device in devices()}
    gpu, has_gpus = f"cuda:{os.environ.get('LOCAL_RANK', '0')}", len(present) > 1
    wanted = {"auto": gpu if has_gpus else "cpu", "cuda": gpu}.get(name, name)
    if wanted not in present:
        why = "" if has_gpus else f" ({why_no_gpu()})"
        raise ValueError(f"device must be one of auto, {', '.join(present)}{why}, got {wanted!r}")
    if name == "auto" and not has_gpus and _has_idle_gpu():
        warnings.warn(f"opforge: this runs on the CPU, not the GPU: {why_no_gpu()}", stacklevel=3)
    return present[wanted]


def use_device(name: str) -> torch.device:
    """`choose_device`, which also becomes the current one."""
    device = choose_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device
