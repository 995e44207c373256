"""Sweeps, their plots, and saved results."""

import json
import re
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import ROOT
from opforge import _cli
from opforge._bench.against_vllm import Comparison
from opforge._bench.breakdown import Share
from opforge._bench.measure import Measurement
from opforge._bench.model import Rate
from opforge._bench.report import cells, remarks
from opforge._bench.results import Results
from opforge._bench.sweep import sweeps_for
from opforge._bench.timing import Ceilings
from opforge._checks.run import verify
from opforge._checks.samples import Samples
from opforge._checks.spec import Case
from opforge._specs import SPECS

# As the first release wrote it: without packages, series and tokens.
FIRST_RELEASE = {
    "version": 1,
    "build": {"version": "0.1.0"},
    "torch": "2.11.0",
    "device": {"name": "Some card"},
    "settings": {},
    "dtype": "bfloat16",
    "ceilings": {"gb_per_s": 3000.0, "tflop_per_s": 800.0},
    "rows": [
        {
            "name": "relu/4/8",
            "op": "relu",
            "kernels": ["map_simt"],
            "bytes": 6e6,
            "operations": 0,
            "time_us": 4.0,
            "peers_us": {"eager": 5.0},
            "peers_failed": {},
            "wrong": None,
            "skipped": None,
        }
    ],
}


def bench(*arguments):
    return _cli.main(["bench", *map(str, arguments)])


def texts_in(svg):
    return {node.text for node in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")}


def point(tokens, time_us, peer_us=1e3, series="s/N"):
    return Measurement(
        f"s/{tokens}",
        "relu",
        time_us=time_us,
        peers_us={"p": peer_us},
        series=series,
        tokens=tokens,
    )


def test_a_plot_is_drawn_again_from_its_saved_run(best, tmp_path, monkeypatch):
    monkeypatch.setattr("opforge._bench.command.measure_ceilings", lambda *_: Ceilings(50, 1))
    first, again, saved = (tmp_path / name for name in ("first.svg", "again.svg", "run.json"))
    rows = ("--row", "rms_norm/6?/*")
    assert bench(*rows, "--device", best.type, "--plot", first, "--json", saved) == 0
    assert [row["tokens"] for row in json.loads(saved.read_text())["rows"]] == [63, 64, 65]
    assert {"opforge", "eager", "floor"} <= texts_in(first)
    assert bench("--load", saved, "--plot", again) == 0
    assert again.read_bytes() == first.read_bytes()


def test_sweeps_have_powers_of_two_and_their_neighbours():
    rows = sweeps_for(torch.device("cuda"))
    counts = [row.tokens for row in rows if row.series == "moe/qwen35-skewed/N"]
    assert counts[:9] == [1, 2, 3, 4, 5, 7, 8, 9, 15]
    assert counts[-3:] == [8193, 16383, 16384]
    assert all(row.name == row.series.replace("N", str(row.tokens)) for row in rows)


def test_skewed_routing_gives_a_tenth_of_the_experts_most_slots():
    ids = Samples(torch.device("cpu"), torch.float32).routing(2000, 256, 8, skewed=True)["topk_ids"]
    assert ids.flatten().bincount().topk(26).values.sum() > 0.75 * ids.numel()


def named(points):
    return list(remarks(Results({}, Ceilings(3000, 800), points)))


def test_cliffs_are_named():
    points = [point(1, 10, 9.5), point(2, 12, 8), point(4, 20), point(8, 16), point(16, 19)]
    assert named([*points, point(32, 1, series="other/N")]) == [
        "s/2 takes 1.50 times as long as p",
        "s/4 takes 1.25 times as long as s/8",
    ]


def test_a_dear_option_and_a_distant_floor_are_cliffs():
    """With the H100's times for softcap, and for 48 tokens that choose the same experts."""
    capped = partial(replace, series="s-softcap/N")
    points = [
        *(point(1, 100), point(2, 200)),
        *(capped(point(1, 125), name="s-softcap/1"), capped(point(2, 720), name="s-softcap/2")),
        replace(point(48, 91, series="alike/N"), bytes=48e6),
        replace(point(96, 105, series="alike/N"), bytes=96e6),
    ]
    assert named(points) == [
        "s-softcap/2 takes 3.60 times as long as s/2",
        "s/48 takes 5.69 times as long as its floor",
    ]


def test_tokens_that_are_alike_choose_the_same_experts():
    ids = Samples(torch.device("cpu"), torch.float32).routing(48, 256, 8, alike=True)["topk_ids"]
    assert (ids.shape, len(ids.unique())) == ((48, 8), 8)


@given(st.integers(1, 30), st.integers(0, 30), st.none() | st.integers(1, 70))
def test_attention_costs_only_the_keys_that_its_window_shows(queries, cached, window):
    spec, samples = SPECS["paged_attention"], Samples(torch.device("cpu"), torch.float32)
    case = Case(1, 2, 1, 8, cached + queries, q_len=queries, window=window)
    arguments = spec.arguments(case, samples)
    distance = cached + torch.arange(queries)[:, None] - torch.arange(cached + queries)
    visible, q = (distance >= 0) & (distance < (window or 100)), arguments["q"]
    assert spec.operations(arguments, [q]) == 4 * visible.sum() * 2 * 8
    assert spec.bytes_moved(arguments, [q]) == 2 * (visible.any(0).sum() * 8 * 4 + q.nbytes)


def test_the_smallest_point_of_each_series_runs():
    """On the CPU, but for experts and long contexts, which take gigabytes."""
    rows = sweeps_for(torch.device("cuda"))
    assert len({row.name for row in rows}) == len(rows)
    for row in {row.series: row for row in reversed(rows)}.values():
        if row.op != "fused_moe" and row.case.sizes[-1] < 32768:
            samples = Samples(torch.device("cpu"), torch.bfloat16)
            assert verify(row.op, SPECS[row.op].arguments(row.case, samples)) <= 1


@given(st.lists(st.floats(1, 900), max_size=20))
def test_rising_times_have_no_cliff(times):
    assert not named([point(*pair) for pair in enumerate(sorted(times), 1)])


def test_results_of_the_first_release_open(tmp_path, capsys):
    (tmp_path / "run.json").write_text(json.dumps(FIRST_RELEASE, indent=1))
    assert bench("--load", tmp_path / "run.json") == 0
    [line] = (line for line in capsys.readouterr().out.splitlines() if "relu" in line)
    assert line.split() == ["relu/4/8", "4.00", "1,500", "GB/s", "50%", "5.00", "eager", "1.25x"]


def test_saved_text_stays_text(tmp_path, capsys):
    name = "[red]$\\nope$ <b>\x1b[2J"
    row = {**FIRST_RELEASE["rows"][0], "name": name, "series": name, "tokens": 4}
    (tmp_path / "run.json").write_text(json.dumps({**FIRST_RELEASE, "rows": [row]}))
    assert bench("--load", tmp_path / "run.json", "--plot", tmp_path / "run.svg") == 0
    shown = name.replace("\x1b", "\\x1b")
    assert shown in capsys.readouterr().out
    assert shown in texts_in(tmp_path / "run.svg")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no results"),
        ("[1]", "holds no results"),
        (json.dumps({**FIRST_RELEASE, "version": 2}), "its version is 2"),
        (json.dumps({"version": 1}), "it lacks 'ceilings'"),
        (json.dumps(FIRST_RELEASE).replace("4.0", '"fast"'), "'fast' is not a measurement"),
        (json.dumps(FIRST_RELEASE).replace("4.0", "0"), "0 is not a measurement"),
        (json.dumps(FIRST_RELEASE), "there is nothing to plot"),
    ],
)
def test_a_bad_file_leaves_the_plot_alone(text, message, tmp_path, capsys):
    (tmp_path / "run.json").write_text(text)
    (tmp_path / "run.svg").write_text("earlier")
    assert bench("--load", tmp_path / "run.json", "--plot", tmp_path / "run.svg") == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert (tmp_path / "run.svg").read_text() == "earlier"


QUANTISED_PEERS = {
    "-fp8": ("CUTLASS", "DeepGEMM", "Triton MoE", "FlashAttention-3"),
    "-int4|fp4/": ("Marlin",),
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/results/*.json")), ids=lambda p: p.stem)
def test_no_row_beats_its_ceiling_or_meets_a_peer_of_another_format(path):
    run = Results.load(path)
    ceilings = run.best_rates
    # A row that overstates its work would raise them past the data sheet's.
    if "H100" in run.title:
        assert ceilings.gb_per_s < 3350 and ceilings.tflop_per_s < 990
    for row in run.rows:
        _, _, _, share, *peer = cells(row, ceilings)
        assert int(share.removesuffix("%")) <= 100
        for pattern, rivals in QUANTISED_PEERS.items():
            assert not (peer and re.search(pattern, row.name)) or peer[0].endswith(rivals)


def test_a_steps_floors_follow_from_the_memorys_ceiling(tmp_path):
    """An operator that loads its weights early seems faster than the memory."""
    (tmp_path / "run.json").write_text(json.dumps({**FIRST_RELEASE, "rows": []}))
    run = Results.load(tmp_path / "run.json")
    run.step.append(Share("linear", 1, 1, 1.0, 1e9))
    assert run.best_rates == run.ceilings


def test_a_comparison_with_vllm_is_saved_and_shown(tmp_path, capsys):
    (tmp_path / "run.json").write_text(json.dumps({**FIRST_RELEASE, "rows": [], "model": "m"}))
    run = Results.load(tmp_path / "run.json")
    run.rates.append(Rate("decode/1/8", 500.0, None))
    run.vllm += [Comparison("decode/1/8", 200.0, 450.0), Comparison("start", 120.0, 30.0)]
    (tmp_path / "run.json").write_bytes(run.to_json())
    assert bench("--load", tmp_path / "run.json") == 0
    *_, decode, start = (line.split() for line in capsys.readouterr().out.splitlines())
    assert decode == ["decode/1/8", "200", "450", "2.25x", "500"]
    assert start == ["start,", "s", "120", "30.0", "4.00x"]
