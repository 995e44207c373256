"""All that the checks, the tests and the benchmarks know of an operator."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge._checks.compare import Results
from opforge._checks.samples import Arguments, Samples

Call = Callable[[], Any]
Peer = Callable[..., Call]
"""Takes an operator's arguments, and returns the call to time. What it does first is not timed."""
Peers = Callable[[torch.device, bool], dict[str, Peer]]
"""For a device, and whether to add `torch.compile`. They need take only the options of the rows."""
Cost = Callable[[Arguments, list[Tensor]], int]
"""Of a call, from its arguments and results."""


class Case:
    """Sizes and options for an operator's `inputs`."""

    def __init__(self, *sizes: int, **options: Any) -> None:
        self.sizes, self.options = sizes, options

    def __str__(self) -> str:
        return "/".join([*map(str, self.sizes), *(f"{k}={v}" for k, v in self.options.items())])


ROWS = [Case(6, 256), Case(2, 3, 102), Case(3, 4096), Case(300, 8), Case(2, 40000)]
"""Shapes that reach every path of a kernel that works row by row."""


class Row(NamedTuple):
    """Of a benchmark."""

    name: str
    op: str
    case: Case
    # In a sweep.
    series: str | None = None
    tokens: int | None = None


def plain_row(op: str, case: Case) -> Row:
    """Named after its operator, its sizes, and the options that are switched on."""
    flags = [name for name, value in case.options.items() if value is True]
    return Row("/".join([op, *map(str, case.sizes), *flags]), op, case)


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value):
        yield from tensors_in(vars(value))
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def size_of(value: object) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(value))


def eager(function: Callable[..., Any]) -> Peers:
    """The same work in PyTorch."""

    def peers(_: torch.device, with_compile: bool) -> dict[str, Peer]:
        functions = {"eager": function}
        if with_compile:
            torch.compiler.reset()
            functions["compiled"] = torch.compile(function, dynamic=False)
        return {name: partial(partial, f) for name, f in functions.items()}

    return peers


@dataclass(frozen=True)
class Spec:
    op: str
    inputs: Callable[..., Arguments]
    """Takes `Samples`, and then a case's sizes and options."""
    reference: Callable[..., Results]
    """Takes the operator's arguments, and gives an `Expected` in float64 for each tensor that it
    returns or changes. Slack counts float32 roundings against the size of the terms."""
    cases: Sequence[Case]
    """They reach all its kernels and options. The first is small, starts with its number of rows or
    tokens, and has the optional tensors: the tests vary that one in every way."""
    peers: Peers
    cpu_rows: Sequence[Row | Case]
    gpu_rows: Sequence[Row | Case]
    changes: tuple[str, ...] = ()
    """The arguments that it writes to."""
    returns: bool = True
    bytes_moved: Cost = lambda arguments, results: size_of([arguments, results])
    """Each input that is needed read once, and each output written once."""
    operations: Cost = lambda arguments, results: 0
    """Floating-point operations of matrix products. Other arithmetic is not counted."""

    def arguments(self, case: Case, samples: Samples) -> Arguments:
        return self.inputs(samples, *case.sizes, **case.options)

    def rows(self, device: torch.device) -> list[Row]:
        listed = self.cpu_rows if device.type == "cpu" else self.gpu_rows
        return [row if isinstance(row, Row) else plain_row(self.op, row) for row in listed]
