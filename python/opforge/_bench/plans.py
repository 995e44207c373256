"""Times a row under every plan that its operator offers, which shows what the tuning rules miss."""

from copy import deepcopy
from functools import partial
from typing import NamedTuple

import torch
from rich.table import Table

import opforge
from opforge._bench.measure import input_sets
from opforge._bench.timing import time_calls
from opforge._checks.compare import Mismatch, compare
from opforge._checks.run import expect, run
from opforge._checks.samples import Samples
from opforge._checks.spec import Row
from opforge._specs import SPECS


class Contest(NamedTuple):
    name: str
    chosen: str
    times_us: dict[str, float]  # By plan, of those whose results are right.
    wrong: dict[str, str]


def time_plans(row: Row, device: torch.device, dtype: torch.dtype) -> Contest:
    spec, samples = SPECS[row.op], Samples(device, dtype)
    first = spec.arguments(row.case, samples)
    expected = expect(row.op, first)

    def results() -> list[torch.Tensor]:
        return run(row.op, first | {name: deepcopy(first[name]) for name in spec.changes})

    outputs = results()
    contest = Contest(row.name, opforge.last_plan(), {}, {})
    right = []
    for plan in (contest.chosen, *opforge.other_plans()):
        try:
            with opforge.override(plan=plan):
                for pair in zip(results(), expected, strict=True):
                    compare(*pair)
            right.append(plan)
        except Mismatch as error:
            contest.wrong[plan] = str(error)

    sets = input_sets(row, first, samples, spec.bytes_moved(first, outputs))
    calls = [partial(getattr(opforge, row.op), **arguments) for arguments in sets]
    for plan in right:
        with opforge.override(plan=plan):
            [contest.times_us[plan]] = time_calls([calls], device, briefly=True)
    return contest


def table(contests: list[Contest]) -> Table:
    columns = ("row", "plans", "µs", "over best", "chosen", "best, if another")
    shown = Table(*columns, title="The chosen plan against every other", box=None)
    for column in shown.columns:
        column.overflow = "fold"
    for name, chosen, times_us, _ in contests:
        if chosen in times_us:
            best = min(times_us, key=times_us.__getitem__)
            figures = f"{times_us[chosen]:.1f}", f"{times_us[chosen] / times_us[best]:.2f}x"
            shown.add_row(
                name, str(len(times_us)), *figures, chosen, "" if best == chosen else best
            )
    return shown
