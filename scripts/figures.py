"""Rewrites the tables and plots of the manual from the saved runs in docs/results.

In a page, `<!-- KIND ARGUMENT... -->` names one of the functions below, and the paragraph after it
is that function's text.
"""

import csv
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from opforge._bench.plot import draw
from opforge._bench.report import cells, figure, step_lines, vllm_lines
from opforge._bench.results import Results
from opforge._bench.sweep import by_series, cliffs

DOCS = Path(__file__).resolve().parent.parent / "docs"
PAGE = DOCS / "performance.md"

_PLOTS: dict[Path, Results] = {}


def _load(name: str) -> Results:
    return Results.load(DOCS / "results" / f"{name}.json")


def _table(headings: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    rule = "|---|" + "--:|" * (len(headings) - 1)
    padded = ([*map(str, line), *[""] * (len(headings) - len(line))] for line in (headings, *lines))
    first, *rest = (f"| {' | '.join(line)} |" for line in padded)
    return "\n".join([first, rule, *rest])


def setting(name: str) -> str:
    run = _load(name)
    packages = "".join(f", {name} {version}" for name, version in run.setting["packages"].items())
    memory, products = map(figure, run.best_rates)
    return f"{run.title}{packages}. The ceilings were {memory} GB/s and {products} TFLOP/s."


def rows(name: str, others: str) -> str:
    """Each beside its fastest peer, from its own run or from the table `others`."""
    run = _load(name)
    by_name = {row.name: row for row in run.rows}
    with (DOCS / "results" / f"{others}.csv").open(newline="") as file:
        for line in csv.DictReader(file):
            by_name[line["row"]].peers_us[line["peer"]] = float(line["us"])
    lines = ([str(cell) for cell in cells(row, run.best_rates)] for row in run.rows)
    return _table(
        ("Row", "µs", "Rate", "Ceiling", "Fastest peer, µs", "Speed-up"),
        ([re.sub(r" (_\w+)$", r" `\1`", cell) for cell in line] for line in lines),
    )


def side_by_side(*names: str) -> str:
    runs = [_load(name) for name in names]
    headings, lines = ["Row"], [[row.name] for row in runs[0].rows]
    for run in runs:
        headings += [f"{run.setting['dtype']}, µs", "Speed-up"]
        for line, row in zip(lines, run.rows, strict=True):
            shown = cells(row, run.best_rates)
            line += [str(shown[1]), str(shown[-1]) if row.rivals_us else ""]
    return _table(headings, lines)


def rates(name: str, quantised: str = "") -> str:
    run = _load(name)
    if quantised:
        plain = {row: figure(ours) for row, ours, _ in run.rates}
        lines = ((row, plain.get(row, ""), figure(ours)) for row, ours, _ in _load(quantised).rates)
        return _table(("Row", "opforge", "opforge in FP8"), lines)
    if not any(theirs for _, _, theirs in run.rates):
        return _table(("Row", "opforge"), ((row, figure(ours)) for row, ours, _ in run.rates))
    return _table(
        ("Row", "opforge", "transformers"),
        ([row, figure(ours), figure(theirs) if theirs else ""] for row, ours, theirs in run.rates),
    )


def vllm(name: str) -> str:
    lines = (line[:4] for line in vllm_lines(_load(name)))
    return _table(("Row", "Stock vLLM", "With the plugin", "Speed-up"), lines)


def cycles(*names: str) -> str:
    lines, shares = [], (0.5, 0.7, 0.9)
    for run in map(_load, names):
        step_us, cycle_us = (1e6 / rate.opforge for rate in run.rates)
        cost = cycle_us / step_us
        gains = (f"{sum(share**i for i in range(4)) / cost:.2f}x" for share in shares)
        lines.append(
            (run.setting["model"], figure(step_us), figure(cycle_us), f"{cost:.2f}", *gains)
        )
    derived = (f"Derived at {share:.0%}" for share in shares)
    return _table(("Shape", "Step, µs", "Cycle, µs", "Ratio", *derived), lines)


def step(name: str) -> str:
    lines = (line[:5] for line in step_lines(_load(name)))
    return _table(("Operator", "Calls", "Kernels", "µs", "Floor, µs"), lines)


def plot(name: str, file: str, description: str, *patterns: str) -> str:
    run = _load(name)
    run.rows = [row for row in run.rows if any(fnmatchcase(row.name, p) for p in patterns)]
    _PLOTS[DOCS / "plots" / file] = run
    return f"![{description}](plots/{file})"


def cliff_table(name: str) -> str:
    run, lines = _load(name), []
    every = list(cliffs(run.rows, run.best_rates))
    for series in by_series(run.rows):
        if found := [cliff for cliff in every if cliff[0].series == series]:
            places = ", ".join(dict.fromkeys(str(point.tokens) for point, _, _ in found))
            point, ratio, rival = max(found, key=lambda cliff: cliff[1])
            lines.append(
                (series, places, f"{ratio:.2f} times as long as {rival}, at {point.tokens}")
            )
    return _table(("Series", "N", "Worst"), lines) if lines else "There are none."


_KINDS: list[Callable[..., str]] = [
    setting,
    rows,
    side_by_side,
    rates,
    vllm,
    cycles,
    step,
    plot,
    cliff_table,
]


def refreshed(page: str) -> str:
    def fill(match: re.Match[str]) -> str:
        kind, *arguments = shlex.split(match[1])
        return f"<!-- {match[1]} -->\n{({f.__name__: f for f in _KINDS})[kind](*arguments)}\n"

    return re.sub(r"^<!-- (.+) -->\n(?:.+\n)*", fill, page, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))
    for path, results in _PLOTS.items():
        path.write_bytes(draw(results, "svg"))
