import pytest
import torch
from hypothesis import HealthCheck, settings

import opforge
from opforge import _runtime

settings.register_profile(
    "opforge",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("opforge")

CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)
TIERS = [pytest.param(tier, marks=pytest.mark.gpu) for tier in _runtime.GPU_TIERS]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and GPU not in _runtime.devices():
        pytest.skip("needs a GPU and a CUDA build")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def on_variant(name):
    device = GPU if name in _runtime.GPU_TIERS else CPU
    if name == "cpu":
        yield device
        return
    variants = _runtime.variants(device)
    if name not in variants:
        pytest.skip(f"this machine or build lacks {name}")
    with opforge.override(**variants[name]._asdict()):
        yield device


@pytest.fixture(params=[*_runtime.ISAS, *TIERS])
def every_kernel(request):
    """The device, under each CPU instruction set and each GPU tier."""
    yield from on_variant(request.param)


@pytest.fixture(params=["cpu", *TIERS])
def device(request):
    """The device, under each tier."""
    yield from on_variant(request.param)


@pytest.fixture(params=TIERS)
def gpu(request):
    yield from on_variant(request.param)


@pytest.fixture(params=[pytest.param("sm90", marks=pytest.mark.gpu)])
def hopper(request):
    yield from on_variant(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def best(request):
    """Each device, with its best kernels."""
    return CPU if request.param == "cpu" else GPU


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    return getattr(torch, request.param)
