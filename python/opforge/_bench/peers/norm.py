"""FlashInfer's norms."""

from functools import partial

from torch import Tensor

from opforge._bench.peers.installed import Installed
from opforge._checks.spec import Call


def _rms_norm(x: Tensor, weight: Tensor) -> Call:
    import flashinfer

    return partial(flashinfer.rmsnorm, x, weight, 1e-6)


def _fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Call:
    import flashinfer

    def call() -> Tensor:
        flashinfer.fused_add_rmsnorm(x, residual, weight, 1e-6)
        return x

    return call


PEERS = [
    Installed("FlashInfer", "flashinfer", "rms_norm", _rms_norm),
    Installed("FlashInfer", "flashinfer", "fused_add_rms_norm", _fused_add_rms_norm),
]
