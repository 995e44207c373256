"""Ways to vary an operator's arguments that must not change its result."""

import math
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import opforge
from opforge._checks.compare import bits, compare
from opforge._checks.run import expect, run
from opforge._checks.samples import Samples
from opforge._checks.spec import Case, tensors_in
from opforge._ops.weights import Quantised, map_tensors
from opforge._specs import SPECS

ROOT = Path(__file__).parents[1]
BUILD = ROOT / os.environ.get("BUILD_DIR", "build")

CASES = {op: spec.cases for op, spec in SPECS.items()}

every_op = pytest.mark.parametrize("op", CASES)


def sample(op, device, case=None, dtype=torch.bfloat16, seed=0):
    return SPECS[op].arguments((case or CASES[op][0]), Samples(device, dtype, seed))


def with_rows(op, count):
    """The first case, with another number of rows or tokens."""
    first = CASES[op][0]
    return Case(count, *first.sizes[1:], **first.options)


def mapped(value, f):
    """`value` with f applied to each tensor in it."""
    if isinstance(value, torch.Tensor):
        return f(value)
    if isinstance(value, Quantised):
        return map_tensors(value, f)
    if isinstance(value, dict):
        return {name: mapped(item, f) for name, item in value.items()}
    if isinstance(value, opforge.SharedExpert):
        return opforge.SharedExpert(*(mapped(item, f) for item in value))
    if isinstance(value, list | tuple):
        return type(value)(mapped(item, f) for item in value)
    return value


def cloned(arguments):
    return mapped(arguments, torch.clone)


def with_out(op, arguments):
    """The arguments with an `out` of stale values, if the operator takes one."""
    if not SPECS[op].returns:
        return arguments
    outputs = [poisoned(torch.empty_like(t)) for t in run(op, cloned(arguments))]
    outputs = outputs[: len(outputs) - len(SPECS[op].changes)]
    return {**arguments, "out": outputs[0] if len(outputs) == 1 else tuple(outputs)}


def written(op):
    return (*SPECS[op].changes, "out")


def one_at_a_time(arguments, f):
    """Yields (name, fresh arguments) with f applied to one tensor, for each where f gives one."""
    for name, value in arguments.items():
        for target in tensors_in(value):
            if (changed := f(target)) is not None:
                yield (
                    name,
                    mapped(arguments, lambda t, a=target, b=changed: b if t is a else t.clone()),
                )


def poisoned(x):
    """Every bit set: NaN in each float type, and -1 as an index."""
    bits(x).fill_(255 if x.itemsize == 1 else -1)
    return x


def restrided(x, strides, offset=0):
    reach = sum((size - 1) * stride for size, stride in zip(x.shape, strides, strict=True))
    storage = torch.empty(offset + max(reach, 0) + 1, dtype=x.dtype, device=x.device)
    return storage.as_strided(x.shape, strides, offset).copy_(x)


class GuardBands:
    """Puts tensors in the middle of larger, poisoned ones."""

    def __init__(self, margin):
        self.margin = margin
        self.placed = []

    def __call__(self, x):
        margins = [1] * (x.ndim - 1) + [self.margin] * min(x.ndim, 1)
        shape = [size + 2 * margin for size, margin in zip(x.shape, margins, strict=True)]
        whole = poisoned(x.new_empty(math.prod(shape))).view(shape)
        view = whole[tuple(slice(m, m + size) for size, m in zip(x.shape, margins, strict=True))]
        self.placed.append((whole, view))
        return view.copy_(x)

    def assert_intact(self):
        for whole, view in self.placed:
            poisoned(view)
            assert_same_bits(whole, poisoned(torch.empty_like(whole)))


def assert_right(op, arguments, expected=None):
    inputs = {name: value for name, value in arguments.items() if name != "out"}
    expected = expected or expect(op, inputs)
    outputs = run(op, arguments)
    for actual, wanted in zip(outputs, expected, strict=True):
        compare(actual, wanted)
    if "out" in arguments:
        assert all(a is b for a, b in zip(tensors_in(arguments["out"]), outputs, strict=False))


def assert_same_bits(first, second):
    for a, b in zip(tensors_in(first), tensors_in(second), strict=True):
        assert a.dtype == b.dtype
        assert torch.equal(bits(a), bits(b))


def assert_refused(op, arguments, match):
    """The call raises ValueError, and has changed nothing."""
    before = cloned(arguments)
    with pytest.raises(ValueError, match=match):
        run(op, arguments)
    assert_same_bits(arguments, before)


@contextmanager
def stale_memory():
    """PyTorch fills new tensors, workspaces among them, with NaN or the largest integer."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def offered_plans():
    """Those that the last call took, and then the others that it could have."""
    return [*opforge.last_plan().split(), *opforge.other_plans()]


def torchrun(count, *arguments, input=None):
    """What `count` ranks on the loopback interface print."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.check_output(
        [*launcher, *address, *arguments], env=environment, input=input, text=True, timeout=300
    )
