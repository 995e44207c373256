"""Measurements as a table, and as JSON."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from rich.table import Table
from rich.text import Text

from opforge._bench.measure import Measurement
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


def table(
    measurements: list[Measurement], ceilings: Ceilings, device: torch.device, dtype: str
) -> Table:
    result = Table(
        title=Text(f"{describe(device).name}, {dtype}, PyTorch {torch.__version__}"),
        caption="Ceilings: {} GB/s, {} TFLOP/s".format(*map(_figure, ceilings)),
        box=None,
        pad_edge=False,
    )
    result.add_column("row", overflow="fold")
    for title in ("µs", "rate", "ceiling", "best peer, µs", "speed-up"):
        result.add_column(title, justify="right", no_wrap=True)
    for measurement in measurements:
        result.add_row(*_cells(measurement, ceilings))
    return result


def save(
    path: Path,
    measurements: list[Measurement],
    ceilings: Ceilings,
    device: torch.device,
    dtype: str,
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
        "rows": [asdict(measurement) for measurement in measurements],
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
