"""The examples run as they are written."""

import re
import runpy

import pytest

import real_layers
from helpers import ROOT


def printed_by(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name))
    return capsys.readouterr().out


def test_expert_layer(capsys):
    assert float(printed_by("expert_layer.py", capsys).split()[-1]) < 0.01


def test_paged_cache(capsys):
    assert printed_by("paged_cache.py", capsys).count("True") == 2


@pytest.mark.slow
def test_patch_model(capsys):
    real_layers.load_checkpoint()
    assert "Paris" in printed_by("patch_model.py", capsys)


@pytest.mark.slow
def test_generate(capsys):
    real_layers.load_checkpoint()
    printed = printed_by("generate.py", capsys)
    assert "Paris" in printed and "Rome" in printed


@pytest.mark.slow
def test_rl_loop(capsys):
    """The second step's gap from transformers shows that the new weights have arrived."""
    real_layers.load_checkpoint()
    gaps = [float(gap) for gap in re.findall(r"\d\.\de[-+]\d+", printed_by("rl_loop.py", capsys))]
    assert len(gaps) == 4 and max(gaps) < 1e-3 and gaps[::2] == [0, 0]


@pytest.mark.slow
def test_speculation(capsys):
    real_layers.load_checkpoint()
    runpy.run_path(str(ROOT / "examples" / "speculation.py"))["compare"](new_tokens=20)
    assert int(re.search(r"spelling: 20 tokens, (\d+) of", capsys.readouterr().out)[1]) > 5
