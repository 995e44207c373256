"""The simt tier without a GPU: its kernels on the host at both warp widths, and its limits."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import BUILD, ROOT

CARDS = {"nvidia": "L4", "corex": "BI-V100", "maca": "C500"}


def library(name):
    path = BUILD / "host_simt" / f"{name}.so"
    if not path.exists():
        pytest.skip("needs the host_simt target, which ./build.sh test builds with GCC on x86-64")
    return path


def run_kernels(name, *arguments):
    """The sanitizer's runtime must be loaded ahead of Python, so this takes another process."""
    needed = subprocess.check_output(["ldd", library(name)], text=True)
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("OPFORGE_")},
        "LD_PRELOAD": " ".join(re.findall(r"=> (\S+/lib(?:asan|stdc\+\+)\.\S+)", needed)),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        "OMP_NUM_THREADS": "1",
        "OPFORGE_BINDING": "ctypes",
        "HOST_SIMT_LIBRARY": str(library(name)),
        "HOST_SIMT_CARD": CARDS[name.removesuffix("_planted")],
    }
    pytest_command = [sys.executable, "-m", "pytest", "-q", "--capture=sys"]
    return subprocess.run(
        [*pytest_command, "tests/host_simt/kernels.py", *arguments],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.fixture(scope="module")
def runs():
    """Side by side. Poisoned memory and alignment do not depend on the warp's width, and CoreX
    shares all kernels with MACA but those that vote."""
    chosen = {
        "nvidia": "not (poisoned or off_by_one)",
        "maca": "",
        "corex": "card or sort or index or sample or ties",
    }
    with ThreadPoolExecutor(2) as pool:
        yield {name: pool.submit(run_kernels, name, "-k", k) for name, k in chosen.items()}


@pytest.mark.slow
@pytest.mark.parametrize("vendor", CARDS)
def test_kernels(vendor, runs):
    result = runs[vendor].result()
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_a_planted_assumption_of_32_lanes_fails_at_64_only():
    chosen = ("-k", "float64 and moe_topk")
    assert "1 passed" in run_kernels("nvidia_planted", *chosen).stdout
    assert re.search(r"FAILED .*moe_topk", (wide := run_kernels("maca_planted", *chosen).stdout))
    assert "Mismatch" in wide


@pytest.mark.slow
def test_no_kernel_computes_in_double():
    library("maca")
    objects = list(BUILD.rglob("maca_kernels.dir/**/*_simt.cu.o"))
    assert objects
    for path in objects:
        code = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", path], text=True)
        assert not re.findall(r"\t((?:add|sub|mul|div|sqrt|u?comi|cvt\w+2)sd|cvt+sd2)", code), path


def test_vendors_and_ptx_are_named_in_one_header():
    """What else the tier may not use, the host's cuda_runtime.h lacks."""
    sources = [*ROOT.glob("src/ops/**/*_simt.cu"), *ROOT.glob("src/arch/simt/*")]
    for path in sources:  # The list grows by what they include.
        included = re.findall(r'#include "((?:arch|core|ops)/.*)"', path.read_text())
        sources += {ROOT / "src" / name for name in included} - set(sources)
    forbidden = (
        r"\b(asm|__ILUVATAR__|__MACA\w*|OPFORGE_(SM|NVIDIA|COREX|MACA)|cuda::std"
        r"|__syncwarp|__(shfl|ballot)\w*)\b"
        r"|(?<!defined\()__CUDA_ARCH__"  # That it is defined only says that this is device code.
    )
    found = [path.name for path in sources if re.search(forbidden, path.read_text())]
    assert found == ["vendor.cuh"]
