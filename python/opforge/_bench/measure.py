"""Measures one row."""

import re
import warnings
from dataclasses import dataclass, field
from functools import partial
from statistics import mean

import torch

import opforge
from opforge._bench.peers import ALL, installed_peers
from opforge._bench.timing import time_calls
from opforge._checks.compare import Mismatch
from opforge._checks.run import run, verify
from opforge._checks.samples import Arguments, Samples
from opforge._checks.spec import Call, Row, tensors_in
from opforge._specs import SPECS

# Input sets together exceed this, and so the last cache, unless that takes too many of them.
_ROTATED_BYTES = 128 << 20
_MOST_SETS = 128
_MOST_PEER_ERROR = 0.1


@dataclass
class Measurement:
    name: str
    op: str
    kernels: list[str] = field(default_factory=list)
    bytes: float = 0
    operations: float = 0
    time_us: float | None = None
    peers_us: dict[str, float] = field(default_factory=dict)
    peers_failed: dict[str, str] = field(default_factory=dict)
    wrong: str | None = None
    skipped: str | None = None
    series: str | None = None
    tokens: int | None = None

    @property
    def is_quantised(self) -> bool:
        return bool(re.search("-(fp8|int4|mxfp4|nvfp4)/", self.name))

    @property
    def rivals_us(self) -> dict[str, float]:
        """The peers in the same format. A saved run may also have others, of 16-bit values."""
        if not self.is_quantised:
            return self.peers_us
        return {peer.name: self.peers_us[peer.name] for peer in ALL if peer.name in self.peers_us}

    @property
    def cost(self) -> tuple[float, float]:
        """Bytes, and operations in the run's dtype. Tensor cores do two in e4m3 for each one."""
        return self.bytes, self.operations / (2 if "gemm_fp8_sm90" in self.kernels else 1)


def input_sets(row: Row, first: Arguments, samples: Samples, bytes_per_set: int) -> list[Arguments]:
    count = min(_ROTATED_BYTES // bytes_per_set + 1, _MOST_SETS)
    if row.op not in ("fused_moe", "routed_moe"):
        return [first] + [SPECS[row.op].arguments(row.case, samples) for _ in range(count - 1)]
    # One layer's weights, under several routings. Small calls get more, to touch most experts.
    num_tokens, num_experts, top_k, hidden_size, _ = row.case.sizes
    skewed, alike = (row.case.options.get(name, False) for name in ("skewed", "alike"))

    def routing() -> Arguments:
        if row.op == "routed_moe":
            return {"logits": samples.normal(num_tokens, num_experts)}
        return samples.routing(num_tokens, num_experts, top_k, skewed, alike)

    return [
        {**first, "x": samples.normal(num_tokens, hidden_size), **routing()}
        for _ in range(16 if alike or num_tokens * top_k < num_experts else 2)
    ]


def _require_same_work(op: str, arguments: Arguments, call: Call) -> None:
    """Loosely, since a peer may round differently: this is to notice a changed interface."""
    copies = {name: arguments[name].clone() for name in SPECS[op].changes}
    ours = run(op, arguments | copies)[0].float()
    theirs = next(tensors_in(call())).float().reshape(ours.shape)
    if not (error := float((theirs - ours).norm() / ours.norm())) <= _MOST_PEER_ERROR:
        raise RuntimeError(f"its result differs by {error:.0%}")


def _check_and_time(result: Measurement, row: Row, samples: Samples, with_compile: bool) -> None:
    first = SPECS[row.op].arguments(row.case, samples)
    verify(row.op, first)
    result.kernels = opforge.last_kernels()
    outputs = run(row.op, first)
    sets = input_sets(row, first, samples, SPECS[row.op].bytes_moved(first, outputs))
    result.bytes = mean(SPECS[row.op].bytes_moved(arguments, outputs) for arguments in sets)
    result.operations = SPECS[row.op].operations(first, outputs)

    peers = {}
    offered = {} if result.is_quantised else SPECS[row.op].peers(samples.device, with_compile)
    installed = installed_peers(row.op, first) if samples.device.type == "cuda" else {}
    for name, peer in (offered | installed).items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # SDPA warns of each back end that it passes over.
                calls = [peer(**arguments) for arguments in sets]
                _require_same_work(row.op, sets[0], calls[0]) if name in installed else calls[0]()
            peers[name] = calls
        except Exception as error:  # Not every release of a peer takes every row.
            result.peers_failed[name] = str(error).partition("\n")[0]
    ours = [partial(getattr(opforge, row.op), **arguments) for arguments in sets]
    result.time_us, *theirs = time_calls([ours, *peers.values()], samples.device, bool(row.series))
    result.peers_us = dict(zip(peers, theirs, strict=True))


def measure(row: Row, device: torch.device, dtype: torch.dtype, with_compile: bool) -> Measurement:
    """Check the row's result, and if it is right, time it and its peers."""
    result = Measurement(row.name, row.op, series=row.series, tokens=row.tokens)
    try:
        _check_and_time(result, row, Samples(device, dtype), with_compile)
    except Mismatch as error:
        result.wrong = str(error)
    except torch.cuda.OutOfMemoryError:
        result.skipped = "too large for this device"
    return result
