"""Every build keeps what each release in tests/released offered, and opens what it stored."""

import json
import pkgutil
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import surface
from opforge import _cli
from opforge._bench.results import Results

FOLDER = Path(__file__).with_name("released")


@pytest.fixture(params=sorted(FOLDER.glob("[0-9]*.json")), ids=lambda path: path.stem)
def release(request):
    return json.loads(request.param.read_text())


def takes_the_calls_of(old, new):
    """Whether one list of parameters does so for another."""

    def split(listed):
        star = next((i for i, word in enumerate(listed) if word[0] == "*"), len(listed))
        return listed[:star], {word for word in listed[star:] if word != "*"}

    def keeps(was, now):
        return now == was or now.startswith(f"{was}=")

    (old_places, old_names), (new_places, new_names) = split(old), split(new)
    added = {*new_places[len(old_places) :], *new_names}
    return (
        len(new_places) >= len(old_places)
        and all(map(keeps, old_places, new_places))
        and all(any(keeps(was, now) for now in added) for was in old_names)
        and all("=" in word or word[0] == "*" for word in added - old_names)
    )


def broken(released, current):
    return [
        name
        for name, old in released.items()
        if name not in current or not takes_the_calls_of(old, current[name])
    ]


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("x, dim=-1, *, out=None", True),
        ("x=0, dim=-1, keep=False, *, out=None, scale=1", True),
        ("x, dim=-1, out=None", True),
        ("x, dim=0, *, out=None", False),
        ("y, dim=-1, *, out=None", False),
        ("x, keep=False, dim=-1, *, out=None", False),
        ("x, *, dim=-1, out=None", False),
        ("x, dim=-1", False),
        ("x, dim=-1, *, out=None, scale", False),
    ],
)
def test_what_counts_as_a_break(new, is_kept):
    assert takes_the_calls_of(["x", "dim=-1", "*", "out=None"], new.split(", ")) == is_kept


def test_python(release):
    assert broken(release["python"], surface.python()) == []
    assert release["tuples"].items() <= surface.tuples().items()


def test_torch_ops(release):
    assert broken(release["operators"], surface.operators()) == []


def test_exported_symbols(release):
    assert release["symbols"].keys() - surface.symbols() == set()


def test_the_soname():
    dynamic = subprocess.check_output(["readelf", "-d", surface.PACKAGE / "lib/libopforge.so"])
    assert b"soname: [libopforge.so.1]" in dynamic


def changed_in_headers(release, include):
    """A C++ struct may grow once it is in an inline namespace, which gives it another symbol."""
    structs = re.findall(r"^sizeof\((opforge::\w+)\)$", "\n".join(release["headers"]), re.MULTILINE)
    asked = [*release["headers"], *(f"typeid({name}).name()" for name in structs)]
    values = surface.evaluate(asked, include)
    versioned = [
        f"sizeof({name})"
        for name in structs
        if not re.fullmatch(r"N7opforge\d+[A-Za-z]+E", values[f"typeid({name}).name()"])
    ]
    return [k for k, old in release["headers"].items() if values[k] != old and k not in versioned]


@pytest.mark.slow
def test_layouts_enumerators_and_declarations(release):
    assert changed_in_headers(release, surface.INCLUDE) == []


@pytest.mark.slow
def test_breaks_in_the_headers_are_noticed(release, tmp_path):
    include = shutil.copytree(surface.INCLUDE, tmp_path / "include")
    for name, old, new in [
        ("c_api.h", "  bool dependent_launch;", "  bool dependent_launch;\n  int64_t more;"),
        ("c_api.h", "float negative_slope", "double negative_slope"),
        ("moe.h", "{ softmax, sigmoid }", "{ softmax, other, sigmoid }"),
        ("attention.h", "bool causal = true", "bool causal = false"),
    ]:
        header = include / "opforge" / name
        header.write_text(header.read_text().replace(old, new))
    changed = "\n".join(changed_in_headers(release, include))
    for name in ("sizeof(opforge_settings)", "opforge_relu", "Scoring::sigmoid", "{}.causal"):
        assert name in changed


def test_flags(release):
    current = surface.flags()
    for name, old in release["flags"].items():
        new = current[name]
        assert (new["nargs"], new["default"]) == (old["nargs"], old["default"]), name
        assert new["choices"] is None or set(old["choices"]) <= set(new["choices"]), name


def test_abbreviated_flags(release):
    """argparse takes any start of a flag that no other has, so a new flag can break a script."""
    for command, parser in surface.commands().items():
        old = [name.split()[1] for name in release["flags"] if name.startswith(f"{command} --")]
        new = {name: action.dest for action in parser._actions for name in action.option_strings}
        for flag in old:
            for start in (flag[:length] for length in range(3, len(flag))):
                if sum(other.startswith(start) for other in old) == 1:
                    meant = [start] if start in new else [n for n in new if n.startswith(start)]
                    assert [new[name] for name in meant] == [new[flag]], start


def test_names_in_pickles_of_patched_models(release):
    current = {name: surface.parameters(pkgutil.resolve_name(name)) for name in release["pickled"]}
    assert broken(release["pickled"], current) == []


@pytest.mark.parametrize("path", sorted(FOLDER.glob("bench-*.json")), ids=lambda path: path.stem)
def test_saved_benchmarks_open_whole(path, capsys):
    def is_within(old, new):
        if isinstance(old, dict):
            return all(key in new and is_within(value, new[key]) for key, value in old.items())
        if isinstance(old, list):
            return len(old) == len(new) and all(map(is_within, old, new))
        return old == new

    saved = json.loads(path.read_text())
    assert is_within(saved, json.loads(Results.load(path).to_json()))
    assert _cli.main(["bench", "--load", str(path)]) == 0
    printed = capsys.readouterr().out
    assert all(row["name"] in printed for row in saved["rows"] or saved["rates"])
