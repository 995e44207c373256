"""Time against tokens, a panel for each series."""

import io
import math
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from opforge._bench.measure import Measurement
from opforge._bench.results import Results
from opforge._bench.sweep import by_series
from opforge._bench.timing import Ceilings
from opforge._terminal import harmless

_COLUMNS = 3
_PEER_COLOURS = ("#e08a00", "#8a56b0", "#2e9e6b")
# Text stays text, dollar signs included, and the same figures give the same file.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "opforge", "text.parse_math": False}


def _panel(axes: Axes, points: list[Measurement], ceilings: Ceilings) -> None:
    tokens = [point.tokens or 0 for point in points]
    ours = [point.time_us or 0 for point in points]
    axes.plot(tokens, ours, color="#1560bd", linewidth=2, label="opforge", zorder=3)
    for index, peer in enumerate(dict.fromkeys(name for p in points for name in p.rivals_us)):
        theirs = [point.rivals_us.get(peer, math.nan) for point in points]
        # A legend leaves out labels that begin with an underscore.
        label = peer.replace("_", "torch._", 1) if peer.startswith("_") else peer
        label = harmless(label)
        axes.plot(tokens, theirs, color=_PEER_COLOURS[index % len(_PEER_COLOURS)], label=label)
    floors = [ceilings.floor_us(*point.cost) for point in points]
    axes.plot(tokens, floors, color="#888888", linestyle="--", label="floor")
    axes.set_xscale("log", base=4)
    axes.set_yscale("log")
    axes.set(xlabel="N", ylabel="µs", title=harmless(points[0].series or ""))
    axes.set_ylim(bottom=min(ours) / 2.5)
    axes.minorticks_off()
    axes.tick_params(labelsize="small")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize="small", loc="upper left")


def draw(results: Results, file_format: str) -> bytes:
    series = by_series(results.rows)
    if not series:
        raise ValueError("there is nothing to plot: no row of a sweep was timed")
    columns = min(len(series), _COLUMNS)
    rows = math.ceil(len(series) / columns)
    with rc_context(_STYLE):
        size = (7, 4.2) if len(series) == 1 else (4.2 * columns, 3 * rows + 0.3)
        figure = Figure(figsize=size, layout="constrained")
        figure.suptitle(harmless(results.title), fontsize="medium")
        for index, points in enumerate(series.values()):
            _panel(figure.add_subplot(rows, columns, index + 1), points, results.best_rates)
        file = io.BytesIO()
        figure.savefig(
            file, format=file_format, metadata={"Date": None} if file_format == "svg" else None
        )
    return file.getvalue()
