"""Results as tables, and remarks on them."""

from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from opforge._bench.breakdown import total_of
from opforge._bench.measure import Measurement
from opforge._bench.results import Results
from opforge._bench.sweep import cliffs
from opforge._bench.timing import Ceilings
from opforge._bench.vllm_engine import START
from opforge._terminal import harmless


def figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def cells(m: Measurement, ceilings: Ceilings) -> list[str | Text]:
    name = harmless(m.name)
    if m.time_us is None:
        return [name, Text("WRONG", "bold red") if m.wrong else "skipped"]
    floor = ceilings.floor_us(*m.cost)
    if floor > ceilings.floor_us(m.bytes, 0):
        rate = f"{figure(m.operations / m.time_us / 1e6)} TFLOP/s"
    else:
        rate = f"{figure(m.bytes / m.time_us / 1e3)} GB/s"
    cells: list[str | Text] = [name, figure(m.time_us), rate, f"{floor / m.time_us:.0%}"]
    if m.rivals_us:
        peer, peer_us = min(m.rivals_us.items(), key=lambda item: item[1])
        ratio = peer_us / m.time_us
        cells += [
            f"{figure(peer_us)} {harmless(peer)}",
            Text(f"{ratio:.2f}x", "green" if ratio >= 1 else "yellow"),
        ]
    return cells


def _table(title: str, first: str, *figures: str) -> Table:
    result = Table(title=Text(harmless(title)), box=None, pad_edge=False)
    result.add_column(first, overflow="fold")
    for heading in figures:
        result.add_column(heading, justify="right", no_wrap=True)
    return result


def _rows_table(results: Results) -> Table:
    table = _table(results.title, "row", "µs", "rate", "ceiling", "best peer, µs", "speed-up")
    ceilings = results.best_rates
    table.caption = "Ceilings: {} GB/s, {} TFLOP/s".format(*map(figure, ceilings))
    for measurement in results.rows:
        table.add_row(*cells(measurement, ceilings))
    return table


def _rates_table(results: Results) -> Table:
    table = _table(results.title, "row", "tokens/s", "transformers", "speed-up")
    for name, ours, theirs in results.rates:
        peer = [figure(theirs), f"{ours / theirs:.1f}x"] if theirs else []
        table.add_row(harmless(name), figure(ours), *peer)
    return table


def vllm_lines(results: Results) -> Iterator[list[str]]:
    """Stock vLLM, the plugin, its speed-up, and opforge's own engine."""
    own = {rate.name: figure(rate.opforge) for rate in results.rates}
    for name, stock, plugin in results.vllm:
        label, ratio = ("start, s", stock / plugin) if name == START else (name, plugin / stock)
        yield [harmless(label), figure(stock), figure(plugin), f"{ratio:.2f}x", own.get(name, "")]


def _vllm_table(results: Results) -> Table:
    table = _table(results.title, "tokens/s", "vLLM", "with the plugin", "speed-up", "opforge.LLM")
    for line in vllm_lines(results):
        table.add_row(*line)
    return table


def step_lines(results: Results) -> Iterator[list[str]]:
    """Each share and then their sum: calls, kernels, time, floor, and the one over the other."""
    floors = [results.best_rates.floor_us(s.bytes, s.operations) for s in results.step]
    shares = (*results.step, total_of("all", results.step))
    for share, floor in zip(shares, (*floors, sum(floors)), strict=True):
        counts = (str(share.calls), str(share.kernels))
        ceiling = f"{floor / share.time_us:.0%}" if share.time_us else ""
        yield [harmless(share.name), *counts, figure(share.time_us), figure(floor), ceiling]


def _step_table(results: Results) -> Table:
    title = f"One step of {results.rates[0].name}"
    table = _table(title, "operator", "calls", "kernels", "µs", "floor, µs", "ceiling")
    for line in step_lines(results):
        table.add_row(*line)
    return table


def tables(results: Results) -> list[Table]:
    if not results.rates:
        return [_rows_table(results)]
    first = _vllm_table(results) if results.vllm else _rates_table(results)
    return [first, *([_step_table(results)] if results.step else [])]


def remarks(results: Results) -> Iterator[str]:
    for row in results.rows:
        if row.wrong or row.skipped:
            yield f"{row.name}: {row.wrong or row.skipped}"
    yield from dict.fromkeys(
        f"{row.series or row.name}: {peer} did not run: {reason}"
        for row in results.rows
        for peer, reason in row.peers_failed.items()
    )
    for point, ratio, rival in cliffs(results.rows, results.best_rates):
        yield f"{point.name} takes {ratio:.2f} times as long as {rival}"
