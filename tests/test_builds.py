"""The installed C++ package, the layout printer, and the builds for other vendors."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import BUILD, ROOT
from opforge import _runtime

pytestmark = pytest.mark.slow

PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
TOOLKITS = {"corex": "COREX_ROOT", "maca": "MACA_PATH"}


def run(*command, fails=False, **variables):
    result = subprocess.run(
        command,
        cwd=ROOT,
        env={**os.environ, "PATH": PATH, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (result.returncode != 0) == fails, result.stdout
    return result.stdout


def built(name):
    if not (BUILD / name).exists():
        pytest.skip(f"needs {name} in the build folder")
    return BUILD / name


def test_an_outside_project_finds_the_package(tmp_path):
    run("cmake", "--install", built("CMakeCache.txt").parent, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    [listing] = re.findall(r"```cmake\n(.*?)```", (ROOT / "docs/native.md").read_text(), re.DOTALL)
    (tmp_path / "CMakeLists.txt").write_text(listing)
    for example in ROOT.glob("examples/*.c*"):
        shutil.copy(example, tmp_path)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    for program in ("in_c", "in_cpp"):
        assert "token 3: experts" in run(tmp_path / "build" / program)
    assert not list(prefix.rglob("*torch*"))


@pytest.mark.parametrize(
    "source", ["gemm_sm90", "combine_gemm_sm90", "prefill_sm90", "latent_sm90"]
)
def test_hoppers_mmas_are_not_serialised(source):
    """ptxas only mentions that it waits for each one, as it does where accumulators are written."""
    tools = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin"
    [compiled] = built("src/CMakeFiles/opforge_sm90.dir").rglob(f"{source}.cu.o")
    kernels = run(tools / "cuobjdump", "-sass", compiled, NVDISASM_PATH=str(tools)).split(
        "Function"
    )
    assert len(kernels) > 1
    for kernel in kernels[1:]:
        assert not all("gsb0" in mma for mma in re.findall("[HQ]GMMA.*", kernel)), kernel.split()[1]


@pytest.fixture(scope="module")
def layouts():
    if "sm90" not in _runtime.build_info().tiers:
        pytest.skip("needs a build with the sm90 tier")
    run("cmake", "--build", built("CMakeCache.txt").parent, "--target", "layouts")
    return BUILD / "layouts"


def test_cute_draws_the_accumulators_where_the_kernels_look_for_them(layouts):
    owners = re.findall(
        r'<rect x="(\d+)" y="(\d+)".*\n.*>T(\d+)<.*\n.*>V(\d+)<', run(layouts, "mma")
    )
    sums = [map(int, owner) for owner in owners[: 64 * 16]]
    assert len(sums) == 64 * 16
    for x, y, thread, value in sums:
        row = 16 * (thread // 32) + 8 * (value // 2 % 2) + thread % 32 // 4
        column = 8 * (value // 4) + 2 * (thread % 4) + value % 2
        assert (y // 20 - 18, x // 20 - 18) == (row, column)


def test_every_layout_is_drawn(layouts):
    listed = re.findall(r"^  (\S+) +(SVG|LaTeX)", run(layouts, fails=True), re.MULTILINE)
    assert len(listed) == 6
    for name, kind in listed:
        end = {"SVG": "</svg>", "LaTeX": r"\end{document}"}[kind]
        assert run(layouts, name).rstrip().endswith(end)


@pytest.mark.parametrize("vendor", TOOLKITS)
def test_a_missing_compiler_is_named(vendor, tmp_path):
    variables = {TOOLKITS[vendor]: str(tmp_path), "OPFORGE_VENDOR": vendor, "OPFORGE_CUDA": "AUTO"}
    for command in (["./build.sh", "build"], ["cmake", "--preset", vendor, "-B", tmp_path / "b"]):
        message = " ".join(run(*command, fails=True, **variables).split())
        assert f"'{tmp_path}' has no" in message and f"set {TOOLKITS[vendor]} to" in message


@pytest.mark.parametrize(
    ("vendor", "compiler", "flags"),
    [
        ("corex", "bin/clang++", "-DOPFORGE_COREX --cuda-gpu-arch=ivcore10 --cuda-path="),
        ("maca", "tools/cu-bridge/bin/cucc", "-DOPFORGE_MACA -std"),
        ("maca", "mxgpu_llvm/bin/mxcc", "-DOPFORGE_MACA -x maca --maca-path="),
    ],
)
def test_a_vendors_compiler_gets_the_simt_tier_alone(vendor, compiler, flags, tmp_path):
    (tmp_path / compiler).parent.mkdir(parents=True)
    (tmp_path / compiler).touch(0o755)
    variables = {TOOLKITS[vendor]: str(tmp_path)}
    run("cmake", "--preset", vendor, "-B", tmp_path / "b", "-G", "Ninja", **variables)
    commands = run("ninja", "-C", tmp_path / "b", "-t", "commands", "opforge").splitlines()
    theirs = [command for command in commands if ".cu " in command]
    assert len(theirs) == 1 + len(list(ROOT.glob("src/ops/**/*_simt.cu")))
    assert all(f"{tmp_path / compiler} {flags}" in command for command in theirs)
    assert all(f"{TOOLKITS[vendor]}={tmp_path} " in command for command in theirs)
    assert not any(re.search("fast.math|HAS_SM.0=1|nvcc", command) for command in commands)
    libraries = ["cudart"] if vendor == "corex" else ["runtime_cu", "symbol_cu", "mcruntime"]
    assert all(any(f"-l{name}" in command for command in commands) for name in libraries)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    ("smi", "wanted"),
    [
        ("echo 9.0; echo 9.0", "90a-real"),
        ("echo 8.9; echo 8.0", "89-real;80-real"),
        ("echo 99.0", "80-virtual"),
        ("echo 'no driver 1.0'; exit 9", "80-real;90a-real;80-virtual"),
    ],
)
def test_a_build_is_for_the_cards_that_are_present(smi, wanted, tmp_path):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "ask.cmake").write_text(
        f"include({ROOT}/cmake/architectures.cmake)\n"
        'opforge_default_architectures(chosen)\nmessage("<${chosen}>")\n'
    )
    command = ["cmake", "-DCMAKE_CUDA_COMPILER=nvcc", "-P", tmp_path / "ask.cmake"]
    assert f"<{wanted}>" in run(*command, PATH=f"{tmp_path}{os.pathsep}{PATH}")
