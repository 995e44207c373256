"""The ctypes binding, and through it the C API."""

import inspect
import os
import subprocess
import sys

import pytest

import opforge
from helpers import ROOT, every_op
from opforge._native import BINDING, c_api

needs_both = pytest.mark.skipif(BINDING != "stable", reason="ctypes is in use already")


def python(*arguments, binding):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, "OPFORGE_BINDING": binding},
        capture_output=True,
        text=True,
    )


# What the Python functions take in another form than the declarations do.
SPELLED_OUT = {"out": "", "dim": "", "return_lse": "lse", "shared": "shared_w13"}


@every_op
def test_python_has_the_declared_names(op):
    declared = {name for _, name in c_api.OPERATORS[op].parameters} | {""}
    taken = inspect.signature(getattr(opforge, op)).parameters
    assert {SPELLED_OUT.get(name, name) for name in taken} <= declared


@needs_both
@pytest.mark.slow
def test_the_operator_tests_through_ctypes():
    files = [f"tests/test_{name}.py" for name in ("reference", "contracts", "layouts", "execution")]
    quick = "not (avx or more_rows or opcheck or threads or caches_by)"
    chosen = ("-m", "not gpu and not slow and not huge", "-k", quick)
    result = python("-m", "pytest", "-q", *files, *chosen, binding="ctypes")
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_an_unknown_binding_is_refused():
    complaint = python("-c", "import opforge", binding="cffi").stderr
    assert "OPFORGE_BINDING must be" in complaint and "got 'cffi'" in complaint
