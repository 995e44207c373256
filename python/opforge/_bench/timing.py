"""Microseconds per call, over calls that rotate through several sets of inputs."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch

import opforge

Calls = Sequence[Callable[[], Any]]

_REPEATS = 7


def _elapsed_on_gpu(work: Callable[[], Any]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def _capture(calls: Calls, count: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # Each set keeps its latest output, so that outputs rotate through memory too.
    outputs: list[Any] = [None] * len(calls)
    with torch.cuda.graph(graph):
        for i in range(count):
            outputs[i % len(calls)] = calls[i % len(calls)]()
    graph.replay()
    return graph


def _time_on_gpu(calls: Calls, briefly: bool) -> float:
    """The median over replays of one graph that lasts a millisecond or more."""
    calls[0]()
    graph = _capture(calls, len(calls))
    rounds = min(int(1000 / _elapsed_on_gpu(graph.replay)) + 1, 256)
    if rounds > 1:
        graph = _capture(calls, rounds * len(calls))
    # Every contender starts rested: the card's power limit would punish whoever comes later.
    torch.cuda.synchronize()
    time.sleep(0.02 if briefly else 0.1)
    graph.replay()
    return median(_elapsed_on_gpu(graph.replay) for _ in range(_REPEATS)) / (rounds * len(calls))


def _time_on_cpu(contenders: Sequence[Calls], briefly: bool) -> list[float]:
    """Medians over single calls. Contenders take turns, so that other load hits all alike."""
    times: list[list[float]] = [[] for _ in contenders]
    outputs: list[dict[int, Any]] = [{} for _ in contenders]
    cursor, deadline = 0, time.perf_counter() + (0.1 if briefly else 0.4) * len(contenders)
    while len(times[0]) < 4 or time.perf_counter() < deadline:
        for calls, own_times, own_outputs in zip(contenders, times, outputs, strict=True):
            index, cursor = cursor % len(calls), cursor + 1
            own_outputs.pop(len(own_times) % len(calls), None)
            start = time.perf_counter()
            own_outputs[len(own_times) % len(calls)] = calls[index]()
            own_times.append(time.perf_counter() - start)
    return [median(own_times[1:]) * 1e6 for own_times in times]


def time_calls(
    contenders: Sequence[Calls], device: torch.device, briefly: bool = False
) -> list[float]:
    """One time per contender. Each has one call per set of inputs."""
    if device.type == "cpu":
        return [round(time_us, 3) for time_us in _time_on_cpu(contenders, briefly)]
    return [round(_time_on_gpu(calls, briefly), 3) for calls in contenders]


class Ceilings(NamedTuple):
    """The best rates that PyTorch or opforge reach on large, simple problems."""

    gb_per_s: float
    tflop_per_s: float

    def floor_us(self, num_bytes: float, operations: float) -> float:
        return max(num_bytes / self.gb_per_s / 1e3, operations / self.tflop_per_s / 1e6)


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    def best(*calls: Callable[[], Any]) -> float:
        return min(time_calls([[call] for call in calls], device))

    on_cpu = device.type == "cpu"
    data = torch.rand(2**26 if on_cpu else 2**28, device=device)
    half, other = data.chunk(2)
    memory_us = best(data.sum, partial(opforge.reduce_sum, data), partial(half.copy_, other))
    side = 1024 if on_cpu else 8192
    a, b = torch.randn((2, side, side), device=device, dtype=dtype)
    product_us = best(partial(torch.mm, a, b.T), partial(opforge.linear, a, b))
    return Ceilings(data.nbytes / memory_us / 1e3, 2 * side**3 / product_us / 1e6)
