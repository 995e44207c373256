"""Series of rows that differ only in their number of tokens, and the cliffs in them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from opforge._bench.measure import Measurement
from opforge._checks.spec import Case, Row, plain_row
from opforge._specs.attention import attention_row
from opforge._specs.gdn import gdn_row
from opforge._specs.moe import moe_row
from opforge._specs.sampling import sample_row

# A time this many times another one is a cliff.
_CLIFF = 1.1


def _token_counts(most: int) -> list[int]:
    """Powers of two and their neighbours."""
    near = {2**power + step for power in range(most.bit_length()) for step in (-1, 0, 1)}
    return sorted(count for count in near if 1 <= count <= most)


def _series(row_for: Callable[[int], Row], most: int) -> list[Row]:
    name = row_for(-1).name.replace("/-1", "/N")
    return [row_for(count)._replace(series=name, tokens=count) for count in _token_counts(most)]


def sweeps_for(device: torch.device) -> list[Row]:
    if device.type == "cpu":
        return [
            *_series(partial(moe_row, "small"), 256),
            *_series(lambda m: plain_row("linear", Case(m, 2048, 2048)), 256),
            *_series(lambda rows: plain_row("rms_norm", Case(rows, 4096)), 4096),
        ]
    models = ("qwen35", "qwen35-i256", "qwen35-i128", "qwen397", "qwen3", "mixtral", "wide")
    makers: list[Callable[[int], Row]] = [
        *(partial(moe_row, model) for model in models),
        partial(moe_row, "qwen35", skewed=True),
        partial(moe_row, "qwen35", kind="fp8a"),
        partial(moe_row, "qwen35", kind="int4"),
        lambda m: plain_row("linear", Case(m, 12288, 2048)),
        lambda m: plain_row("linear", Case(m, 2048, 4096)),
        lambda m: plain_row("linear", Case(m, 256, 2048)),
        lambda rows: plain_row("rms_norm", Case(rows, 2048)),
        partial(attention_row, "decode", 256, 1),
        partial(attention_row, "prefill", 256, 1),
        partial(gdn_row, 1),
    ]
    return [
        *(row for row_for in makers for row in _series(row_for, 16384)),
        *_series(lambda num_seqs: attention_row("decode", 128, num_seqs, 4096), 128),
        *_series(sample_row, 256),
    ]


def by_series(measurements: Sequence[Measurement]) -> dict[str, list[Measurement]]:
    """Those that are part of a series and were timed."""
    series: dict[str, list[Measurement]] = {}
    for measurement in measurements:
        if measurement.series and measurement.time_us:
            series.setdefault(measurement.series, []).append(measurement)
    return series


def cliffs(measurements: Sequence[Measurement]) -> Iterator[str]:
    """Points that take over 10% longer than a peer, or than a larger input."""
    for points in by_series(measurements).values():
        for index, point in enumerate(points):
            larger = {later.name: later.time_us or 0 for later in points[index + 1 :]}
            for rivals in filter(None, (point.rivals_us, larger)):
                rival = min(rivals, key=rivals.__getitem__)
                if (ratio := (point.time_us or 0) / rivals[rival]) > _CLIFF:
                    yield f"{point.name} takes {ratio:.2f} times as long as {rival}"
