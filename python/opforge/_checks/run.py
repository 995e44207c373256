"""Runs an operator, and holds its results to its reference."""

from torch import Tensor

import opforge
from opforge._checks.compare import Results, compare
from opforge._checks.samples import Arguments
from opforge._checks.spec import tensors_in
from opforge._specs import SPECS


def run(op: str, arguments: Arguments) -> list[Tensor]:
    """Call an operator, and return the tensors that it returned or changed."""
    returned = getattr(opforge, op)(**arguments)
    return list(tensors_in([returned, [arguments[name] for name in SPECS[op].changes]]))


def expect(op: str, arguments: Arguments) -> Results:
    results: Results = SPECS[op].reference(**arguments)
    return results


def verify(op: str, arguments: Arguments) -> float:
    """Return the worst error of one call as a share of its bound, or raise `Mismatch`."""
    expected = expect(op, arguments)
    return max(compare(*pair) for pair in zip(run(op, arguments), expected, strict=True))
