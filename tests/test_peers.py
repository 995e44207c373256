"""Which other libraries' kernels join a row of the benchmark."""

from functools import partial

import pytest
import torch

from opforge._bench import peers
from opforge._bench.measure import measure
from opforge._bench.peers.installed import Installed
from opforge._checks.samples import Samples
from opforge._checks.spec import Case, Row
from opforge._specs import SPECS
from opforge._specs.attention import attention_row


@pytest.mark.parametrize(
    ("op", "case", "names"),
    [
        ("linear", Case(2, 128, 128), set()),
        ("linear", Case(2, 128, 128, kind="fp8a"), {"CUTLASS", "DeepGEMM"}),
        ("linear", Case(2, 128, 128, kind="nvfp4"), {"Marlin"}),
        ("fused_moe", Case(2, 4, 2, 128, 128), {"Triton MoE"}),
        ("fused_moe", Case(2, 4, 2, 128, 128, kind="fp8a"), {"DeepGEMM", "Triton MoE"}),
        ("fused_moe", Case(2, 4, 2, 128, 128, kind="int4"), {"Marlin"}),
        ("paged_attention", Case(2, 4, 2, 64, 40), {"FlashAttention-3", "FlashInfer"}),
        ("paged_attention", Case(2, 4, 2, 64, 40, e4m3=True), {"FlashAttention-3"}),
        ("paged_attention", Case(2, 4, 2, 512, 40), set()),
    ],
)
def test_a_peer_joins_its_own_format_if_it_is_installed(op, case, names, monkeypatch):
    arguments = SPECS[op].arguments(case, Samples(torch.device("cpu"), torch.bfloat16))
    monkeypatch.setattr(peers, "find_spec", lambda package: True)
    assert set(peers.installed_peers(op, arguments)) == names
    monkeypatch.setattr(peers, "find_spec", lambda package: None)
    assert not peers.installed_peers(op, arguments)


@pytest.mark.gpu
def test_a_peer_with_another_result_is_named_and_not_timed(monkeypatch):
    planted = [
        Installed(f.__name__, "torch", "relu", lambda x, f=f: partial(f, x))
        for f in (torch.relu, torch.abs)
    ]
    monkeypatch.setattr(peers, "ALL", planted)
    row = Row("relu", "relu", Case(64, 256))
    result = measure(row, torch.device("cuda", 0), torch.bfloat16, False)
    assert "relu" in result.peers_us and "abs" not in result.peers_us
    assert "its result differs" in result.peers_failed["abs"]


@pytest.mark.gpu
def test_a_back_end_that_cannot_run_is_named_without_warnings(recwarn):
    row = attention_row("decode", 128, 1, 16)
    result = measure(row, torch.device("cuda", 0), torch.float32, False)
    assert "cuDNN" in result.peers_failed
    assert not [warning for warning in recwarn if "kernel not used" in str(warning.message)]
