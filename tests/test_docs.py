"""The manual's snippets run as they are written, and its links and tables are current."""

import json
import re
import runpy
import shlex

import pytest

import opforge
import real_layers
from helpers import CASES, ROOT, torchrun
from opforge import _cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(language):
    pattern = rf"^```{language}\n(.*?)^```"
    return [
        (page.stem, code)
        for page in PAGES
        for code in re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)
    ]


COMMANDS = [shlex.split(line, True) for _, code in snippets("sh") for line in code.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(("page", "code"), snippets("python"), ids=lambda text: text[:12])
def test_python(page, code, capsys):
    names = {"opforge": opforge}
    if page in ("evaluation", "generation", "transformers"):
        names["model"], _ = real_layers.load_checkpoint()
    exec(code, names)
    printed = capsys.readouterr().out
    wanted = {
        "README": "gemm_",
        "evaluation": "}\n-",
        "generation": "blue",
        "porting": "[2, 8, 64]",
        "quantisation": "[3, 512]",
        "transformers": "rms_norm",
    }
    assert wanted[page] in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", [words for words in COMMANDS if words[0] in ("opforge", "torchrun")], ids=" ".join
)
def test_commands(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    [(_, prompts)] = snippets("json")
    (tmp_path / "questions.jsonl").write_text(prompts)
    words = [real_layers.CHECKPOINT if word == "MODEL" else word for word in words]
    if "generate" in words:
        real_layers.load_checkpoint()
        words += ["--max-new-tokens", "8"]
    elif words[1] != "info":
        words += ["--op", "rms_norm"]
    if words[0] == "torchrun":
        assert "sky" in torchrun(int(words[2]), *words[3:])
        return
    assert _cli.main(words[1:]) == 0
    if "--output" in words:
        lines = (tmp_path / words[words.index("--output") + 1]).read_text().splitlines()
        assert sorted(json.loads(line)["line"] for line in lines) == [1, 2, 3]
    else:
        assert capsys.readouterr().out


def test_the_other_commands_build_or_install():
    """CI runs those: build.sh itself, scripts/packages.sh, test_builds.py and test_lm_eval.py."""
    assert {words[0] for words in COMMANDS} == {
        "opforge",
        "torchrun",
        "pip",
        "./build.sh",
        "cmake",
        "python",
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_operator_is_listed():
    assert set(CASES) <= set(re.findall(r"`(\w+)", (ROOT / "docs/operators.md").read_text()))


def test_the_figures_are_those_of_the_saved_runs():
    figures = runpy.run_path(str(ROOT / "scripts" / "figures.py"))
    page = figures["PAGE"].read_text()
    assert figures["refreshed"](page) == page
