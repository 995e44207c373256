"""The ctypes binding, and through it the C API."""

import os
import subprocess
import sys

import pytest
import torch

from helpers import ROOT
from opforge._native import BINDING, c_api, ctypes_binding

needs_both = pytest.mark.skipif(BINDING != "stable", reason="ctypes is in use already")


def python(*arguments, binding):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, "OPFORGE_BINDING": binding},
        capture_output=True,
        text=True,
    )


@needs_both
@pytest.mark.parametrize("op", c_api.OPERATORS)
def test_both_bindings_define_one_schema(op):
    assert f"opforge::{ctypes_binding.schema(op)}" == str(
        getattr(torch.ops.opforge, op).default._schema
    )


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
