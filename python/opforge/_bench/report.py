"""Measurements as a table, and as JSON."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from rich.table import Table
from rich.text import Text

from opforge._bench.breakdown import Share
from opforge._bench.measure import Measurement
from opforge._bench.model import Rate
from opforge._bench.timing import Ceilings
from opforge._runtime import build_info, current_settings, describe

FORMAT_VERSION = 1


def _figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _cells(m: Measurement, ceilings: Ceilings) -> list[str | Text]:
    if m.time_us is None:
        return [m.name, Text("WRONG", "bold red") if m.wrong else "skipped"]
    floor = ceilings.floor_us(m.bytes, m.operations)
    if floor > ceilings.floor_us(m.bytes, 0):
        rate = f"{_figure(m.operations / m.time_us / 1e6)} TFLOP/s"
    else:
        rate = f"{_figure(m.bytes / m.time_us / 1e3)} GB/s"
    cells: list[str | Text] = [m.name, _figure(m.time_us), rate, f"{floor / m.time_us:.0%}"]
    if m.peers_us:
        peer, peer_us = min(m.peers_us.items(), key=lambda item: item[1])
        ratio = peer_us / m.time_us
        cells += [
            f"{_figure(peer_us)} {peer}",
            Text(f"{ratio:.2f}x", "green" if ratio >= 1 else "yellow"),
        ]
    return cells


def _table(title: str, first: str, *figures: str) -> Table:
    result = Table(title=Text(title), box=None, pad_edge=False)
    result.add_column(first, overflow="fold")
    for heading in figures:
        result.add_column(heading, justify="right", no_wrap=True)
    return result


def title(device: torch.device, dtype: str) -> str:
    return f"{describe(device).name}, {dtype}, PyTorch {torch.__version__}"


def table(measurements: list[Measurement], ceilings: Ceilings, title: str) -> Table:
    result = _table(title, "row", "µs", "rate", "ceiling", "best peer, µs", "speed-up")
    result.caption = "Ceilings: {} GB/s, {} TFLOP/s".format(*map(_figure, ceilings))
    for measurement in measurements:
        result.add_row(*_cells(measurement, ceilings))
    return result


def model_tables(
    rates: list[Rate], shares: list[Share], ceilings: Ceilings, title: str
) -> list[Table]:
    speeds = _table(title, "row", "tokens/s", "transformers", "speed-up")
    for name, ours, theirs in rates:
        speeds.add_row(
            name, _figure(ours), *([_figure(theirs), f"{ours / theirs:.1f}x"] if theirs else [])
        )
    if not shares:
        return [speeds]
    step = _table(
        f"One step of {rates[0].name}", "operator", "calls", "kernels", "µs", "floor, µs", "ceiling"
    )
    whole = Share._make(("all", *(sum(column) for column in list(zip(*shares, strict=True))[1:])))
    for share in (*shares, whole):
        floor = ceilings.floor_us(share.bytes, 0)
        step.add_row(
            share.name,
            str(share.calls),
            str(share.kernels),
            _figure(share.time_us),
            _figure(floor),
            f"{floor / share.time_us:.0%}",
        )
    return [speeds, step]


def save(
    path: Path, results: dict[str, Any], ceilings: Ceilings, device: torch.device, dtype: str
) -> None:
    """Replace `path` whole, or leave it as it was."""
    document: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "build": build_info()._asdict(),
        "torch": torch.__version__,
        "device": describe(device)._asdict(),
        "settings": current_settings()._asdict(),
        "dtype": dtype,
        "ceilings": ceilings._asdict(),
        **results,
    }
    text = json.dumps(document, indent=1) + "\n"
    if path.exists() and not path.is_file():  # A pipe or a device.
        path.write_text(text)
        return
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.write_text(text)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
