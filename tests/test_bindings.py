"""The ctypes binding, and through it the C API."""

import inspect
import os
import subprocess
import sys

import pytest
import torch

import opforge
from helpers import ROOT, assert_right, every_op, sample
from opforge import _native
from opforge._checks.spec import Case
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


# What the Python functions take in another form than the declarations do.
SPELLED_OUT = {"out": "", "out_dtype": "", "dim": "", "return_lse": "lse", "shared": "shared_w13"}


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
    quick += " and not (each_isa and not bfloat16 or views_inside and 16 or stale)"
    chosen = ("-m", "not gpu and not slow and not huge", "-k", quick)
    result = python("-m", "pytest", "-q", *files, *chosen, binding="ctypes")
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_an_unknown_binding_is_refused():
    complaint = python("-c", "import opforge", binding="cffi").stderr
    assert "OPFORGE_BINDING must be" in complaint and "got 'cffi'" in complaint


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "case", "dtype"),
    [
        ("linear", Case(70, 130, 516), torch.bfloat16),
        ("norm_linear", Case(9, 40, 100), torch.bfloat16),
        ("paged_attention", Case(1, 8, 2, 128, 700), torch.float32),
        ("paged_attention", Case(1, 8, 2, 128, 5000, q_len=9), torch.bfloat16),
        ("paged_attention", Case(1, 8, 2, 128, 600, q_len=200, e4m3=True), torch.bfloat16),
        ("gated_delta_rule", Case(1, 70, 1, 1, 256, 64), torch.bfloat16),
    ],
    ids=str,
)
def test_a_released_call_without_a_workspace_still_runs(op, case, dtype, monkeypatch):
    """Each has a faster plan that takes one."""
    context, asked = c_api.Context, []

    def without_workspace(device, stream=None, data=None, size=0, **query):
        asked.append(size)
        return context(device, stream, **query)

    monkeypatch.setattr(c_api, "Context", without_workspace)
    monkeypatch.setattr(_native.ops, op, ctypes_binding._kernel(op))
    assert_right(op, sample(op, torch.device("cuda"), case, dtype))
    assert max(asked) > 0
