import json
import os
import subprocess
import sys

import pytest
import torch

import opforge
from helpers import CASES, cloned, every_op, sample
from opforge import _cli, _runtime
from opforge._bench.timing import Ceilings
from opforge._checks.compare import compare
from opforge._checks.run import expect
from opforge._checks.spec import Case, tensors_in
from opforge._specs import SPECS, rows_for


@pytest.fixture
def quick_ceilings(monkeypatch):
    monkeypatch.setattr("opforge._bench.command.measure_ceilings", lambda *_: Ceilings(50, 1))


def test_info(capsys):
    assert _cli.main(["info"]) == 0
    printed = capsys.readouterr().out
    assert "tier cpu" in printed and "Mixtral, OLMo 2, OLMo 3, Phi-3, Qwen2, Qwen3" in printed


def test_a_gpu_that_is_not_used_is_explained(monkeypatch):
    def too_old(device):
        raise RuntimeError("the driver is too old")

    built = _runtime.build_info()._replace(cuda_version="13.0.88")
    monkeypatch.setattr(_runtime, "build_info", lambda: built)
    monkeypatch.setattr(_runtime, "describe", too_old)
    monkeypatch.setattr(_runtime, "devices", lambda: [torch.device("cpu")])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    reason = "needs a driver for CUDA 13, and the driver is too old"
    with pytest.warns(UserWarning, match=f"on the CPU, not the GPU: .*{reason}"):
        assert _runtime.choose_device("auto").type == "cpu"
    with pytest.raises(ValueError, match=reason):
        _runtime.choose_device("cuda")


def test_check(best, capsys):
    assert _cli.main(["check", "--op", "moe_combine", "--device", best.type]) == 0
    printed = capsys.readouterr()
    assert f"All results on {best} are right" in printed.out
    assert "[1/1] moe_combine" in printed.err


def test_bench_saves_what_it_prints(best, tmp_path, capsys):
    path = tmp_path / "[bold] run.json"
    assert (
        _cli.main(["bench", "--row", "rms_norm/200/*", "--device", best.type, "--json", str(path)])
        == 0
    )
    saved = json.loads(path.read_text())
    [row] = saved["rows"]
    assert saved["version"] == 1
    assert (row["name"], row["bytes"]) == ("rms_norm/200/3584", 401 * 3584 * 2)
    assert f"{row['peers_us']['eager'] / row['time_us']:.2f}x" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("command", ["check", "bench"])
def test_a_wrong_result_fails(command, monkeypatch, capsys, quick_ceilings):
    monkeypatch.setattr(opforge, "relu", lambda x, **_: x.abs())
    assert _cli.main([command, "--op", "relu", "--device", "cpu"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "[red]tpu"], "got '[red]tpu'"),
        (["--op", "relu", "--row", "nothing"], "--row must match one of relu/"),
        (["--json", "/no/such/folder/run.json"], "--json must be a file that can be written"),
        (["--plot", "/no/such/folder/run.svg"], "--plot must be a file that can be written"),
        (["--plot", "run.txt"], "--plot must end in .svg, .png, .pdf"),
        (["--sweep", "--op", "relu"], "none of these rows runs relu"),
        (["--sweep", "--model", "smollm2-135m"], "--model takes none of"),
        (["--model", "llama-3-9b"], "--model must be one of qwen3.5-35b-a3b,"),
        (["--model", "smollm2-135m", "--row", "decode/0/8"], "--row must match one of decode/1/"),
        (["--load", "/no/such/run.json"], "No such file"),
        (["--load", "a.json", "--json", "b.json"], "--load takes none of"),
    ],
)
def test_bad_input_is_one_line(arguments, message, capsys):
    assert _cli.main(["bench", *arguments]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tier", "status", "text"),
    [("sm80", 0, "tier=sm80"), ("fast", 2, "OPFORGE_TIER must be one of")],
)
def test_the_tier_comes_from_the_environment(tier, status, text):
    command = [sys.executable, "-m", "opforge", "info"]
    done = subprocess.run(
        command, env={**os.environ, "OPFORGE_TIER": tier}, capture_output=True, text=True
    )
    assert done.returncode == status
    assert text in done.stdout + done.stderr


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_the_table_has_every_operator(kind):
    rows = rows_for(torch.device(kind))
    assert {row.op for row in rows} == set(CASES)
    assert len({row.name for row in rows}) == len(rows)


@every_op
def test_peers_do_the_same_work(op):
    special = {
        "rotary_embedding": Case(6, 4, 2, 64),
        "fused_moe": Case(6, 4, 2, 64, 32),
        "paged_attention": Case(3, 4, 2, 64, 40),
        "varlen_attention": Case(3, 4, 2, 64, 40, q_len=40),
        "mla_attention": Case(3, 4, 32, 72, value_dim=64),
        "qk_norm_rope_cache": Case(6, 4, 2, 64, rot=16),
        "gated_delta_rule": Case(2, 128, 1, 2, 16, 24),
        "sample": Case(6, 300, top_k=20, top_p=0.01),
        "ngram_drafts": Case(5, 30, 12, plain=True),
        "apply_penalties": Case(3, 102, plain=True),
    }
    first = CASES[op][0]
    case = special.get(op, Case(*first.sizes, **(first.options if op == "act_and_mul" else {})))
    arguments = sample(op, torch.device("cpu"), case, torch.float32)
    for peer in SPECS[op].peers(torch.device("cpu"), False).values():
        outputs = tensors_in(peer(**cloned(arguments))())
        for actual, expected in zip(outputs, expect(op, arguments), strict=True):
            if actual.dtype == torch.float8_e4m3fn:
                compare(actual, expected)
                continue
            torch.testing.assert_close(
                actual.double(), expected.value.double(), rtol=1e-4, atol=1e-4
            )
