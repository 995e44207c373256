"""Series of rows that differ in one size, such as their tokens, and the cliffs in them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from opforge._bench.measure import Measurement
from opforge._bench.timing import Ceilings
from opforge._checks.spec import Case, Row, plain_row
from opforge._specs.attention import attention_row, extend_row
from opforge._specs.gdn import gdn_row
from opforge._specs.moe import moe_row
from opforge._specs.sampling import sample_row

# A time this many times another one is a cliff.
_CLIFF = 1.1
# What a row with an option in its name may take, in times of the row without it.
_OPTIONS = {"softcap": 1.3, "fp8": 1.15, "int4": 1.15, "window": _CLIFF, "skewed": _CLIFF}
# Any row may take so many floors, and so many microseconds more for its launches.
_FLOORS, _LAUNCHES_US = 3, 15


def _token_counts(least: int, most: int) -> list[int]:
    """Powers of two and their neighbours."""
    near = {2**power + step for power in range(most.bit_length()) for step in (-1, 0, 1)}
    return sorted(count for count in near if least <= count <= most)


def _series(row_for: Callable[[int], Row], most: int, least: int = 1) -> list[Row]:
    name = row_for(-1).name.replace("/-1", "/N")
    return [
        row_for(count)._replace(series=name, tokens=count) for count in _token_counts(least, most)
    ]


def _with_option(
    row_for: Callable[[int], Row], name: str, **options: object
) -> Callable[[int], Row]:
    def row_with_option(count: int) -> Row:
        row = row_for(count)
        case = Case(*row.case.sizes, **row.case.options, **options)
        return row._replace(name=row.name.replace("/", f"-{name}/", 1), case=case)

    return row_with_option


def _attention_series() -> list[Row]:
    decode, prefill = (partial(attention_row, phase, 256, 1) for phase in ("decode", "prefill"))
    return [
        *_series(decode, 16384),
        *_series(lambda num_seqs: attention_row("decode", 128, num_seqs, 4096), 128),
        *_series(prefill, 16384),
        *_series(_with_option(prefill, "softcap", softcap=30.0), 8192),
        *_series(_with_option(prefill, "fp8", e4m3=True), 8192),
        *_series(_with_option(prefill, "window", window=1024), 8192),
        *_series(partial(extend_row, 256, 1, 32768), 512),
        *_series(partial(extend_row, 128, 1, 32768), 512),
        *_series(partial(extend_row, 256, 16, 4096), 32),
        *_series(partial(extend_row, 256, 1, queries=6), 131072, least=6),
    ]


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
        partial(gdn_row, 1),
    ]
    return [
        *(row for row_for in makers for row in _series(row_for, 16384)),
        *_series(partial(moe_row, "qwen35", alike=True), 256),
        *_series(lambda m: plain_row("linear", Case(m, 4096, 4100)), 256),
        *_attention_series(),
        *_series(partial(gdn_row, 1, head_dim=256), 1024),
        *_series(sample_row, 256),
        *_series(lambda k: sample_row(1, f"/top-k/{k}", top_k=k), 4096),
    ]


def by_series(measurements: Sequence[Measurement]) -> dict[str, list[Measurement]]:
    """Those that are part of a series and were timed."""
    series: dict[str, list[Measurement]] = {}
    for measurement in measurements:
        if measurement.series and measurement.time_us:
            series.setdefault(measurement.series, []).append(measurement)
    return series


def cliffs(
    measurements: Sequence[Measurement], ceilings: Ceilings
) -> Iterator[tuple[Measurement, float, str]]:
    """Points that take too long beside a peer, a larger input, the same work without an option,
    or their floor: each with its ratio to that, and its name."""
    times = {point.name: point.time_us for point in measurements}
    for points in by_series(measurements).values():
        for index, point in enumerate(points):
            time_us = point.time_us or 0
            larger = {later.name: later.time_us or 0 for later in points[index + 1 :]}
            for rivals in filter(None, (point.rivals_us, larger)):
                rival = min(rivals, key=rivals.__getitem__)
                if time_us > _CLIFF * rivals[rival]:
                    yield point, time_us / rivals[rival], rival
            for option, allowed in _OPTIONS.items():
                plain = point.name.replace(f"-{option}/", "/")
                if (plain_us := times.get(plain)) and time_us > allowed * plain_us:
                    yield point, time_us / plain_us, plain
            floor_us = ceilings.floor_us(*point.cost)
            if floor_us and time_us > _FLOORS * floor_us + _LAUNCHES_US:
                yield point, time_us / floor_us, "its floor"
