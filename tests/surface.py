"""What programs can be written against, as plain data.

At a release, `python tests/surface.py > tests/released/VERSION.json` records that of the installed
package and this checkout's headers. Recording needs clang++; checking needs only the C++ compiler.
"""

import argparse
import inspect
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

import opforge
from opforge import _cli
from opforge._integrations import attention, layers
from opforge._native import c_api
from opforge._runner.memory import Memory
from opforge._runner.options import Options

PACKAGE = Path(opforge.__file__).parent
INCLUDE = PACKAGE.parents[1] / "include"
HEADERS = "#include <opforge/c_api.h>\n#include <opforge/opforge.h>\n"


def parameters(function):
    """As in a definition, such as ["x", "dim=-1", "*", "out=None"]."""
    signature = inspect.signature(function)
    listed = []
    for name, p in signature.parameters.items():
        if p.kind == p.KEYWORD_ONLY and not any(word[0] == "*" for word in listed):
            listed.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        listed += [stars + name + f"={p.default!r}" * (p.default is not p.empty)] * (name[0] != "_")
    return listed


def python():
    found = {"LLM.generate options": ["*", *(f"{key}=None" for key in Options.__annotations__)]}
    for name in opforge.__all__:
        value = getattr(opforge, name)
        found[name] = parameters(value)
        for key, member in vars(value).items() if inspect.isclass(value) else ():
            if key[0] != "_":
                is_method = isinstance(member, classmethod) or inspect.isfunction(member)
                found[f"{name}.{key}"] = parameters(getattr(value, key)) if is_method else []
    return found


def tuples():
    """They are unpacked, so they cannot grow."""
    return {"SharedExpert": list(opforge.SharedExpert._fields), "LLM.memory": list(Memory._fields)}


def operators():
    found = {}
    for name in c_api.OPERATORS:
        schema = str(getattr(torch.ops.opforge, name).default._schema)
        arguments, returned = re.fullmatch(r"[\w:]+\((.*)\) -> (.*)", schema).groups()
        found[name] = [f"-> {returned}", *arguments.split(", ")]
    return found


def symbols():
    listing = subprocess.check_output(["nm", "-D", "--defined-only", PACKAGE / "lib/libopforge.so"])
    return sorted(
        re.findall(
            r" (opforge_(?!private_)\w+|_Z(?:NK?|T[ISV]N)7opforge\w+)$", listing.decode(), re.M
        )
    )


def pickled():
    """What a pickle of a patched model names."""
    rules = [rule for rule in layers._RULES.values() if isinstance(rule, layers.Replacement)]
    named = [attention._Registration, *(rule.forward for rule in rules if rule.forward)]
    return {f"{value.__module__}:{value.__qualname__}": parameters(value) for value in named}


def commands():
    """The parser of each."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", lambda parser, _: parser):
        top = _cli._parse(["info"])
    return {"opforge": top, **top._subparsers._group_actions[0].choices}


def flags():
    def described(action):
        choices = action.choices and sorted(map(str, action.choices))
        return {"nargs": action.nargs, "default": repr(action.default), "choices": choices}

    return {
        f"{command} {name}": described(action)
        for command, parser in commands().items()
        for action in parser._actions
        for name in action.option_strings or [action.metavar]
    }


def evaluate(expressions, include=INCLUDE):
    """Their values, in a C++ program that includes the public headers."""
    prints = "".join(f"  std::cout << ({expression}) << '\\n';\n" for expression in expressions)
    names = "#include <iostream>\nusing namespace opforge;\nusing std::declval;\n"
    source = f"{HEADERS}{names}int main() {{\n{prints}}}\n"
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "values"
        compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-w", f"-I{include}"]
        subprocess.run([*compiler, "-xc++", "-", "-o", program], input=source.encode(), check=True)
        lines = subprocess.check_output([program], text=True).splitlines()
    return dict(zip(expressions, lines, strict=True))


def _about_struct(node, name, is_c):
    fields = [field for field in node.get("inner", []) if field["kind"] == "FieldDecl"]
    if fields and name != "opforge::Settings":  # Only the library makes that one.
        yield f"sizeof({name})"
    for field in fields:
        member, kind = f"{name}::{field['name']}", field["type"]["qualType"]
        yield f"offsetof({name}, {field['name']})"
        yield f"sizeof({member})"
        is_scalar = re.fullmatch(r"(opforge::)?(bool|float|u?int\d*(_t)?|Activation|Scoring)", kind)
        if field.get("hasInClassInitializer") and is_scalar and name.endswith("Options"):
            yield f"double({name}{{}}.{field['name']})"
        elif is_c:
            yield f"std::is_same_v<decltype({member}), {kind}>"


def _about_function(node, name, is_c):
    if is_c:
        yield f"std::is_same_v<decltype({name}), {node['type']['qualType']}>"
        return
    listed = [p for p in node.get("inner", []) if p["kind"] == "ParmVarDecl"]
    returned = node["type"]["qualType"].partition("(")[0]
    for given in dict.fromkeys((len(listed), sum("init" not in p for p in listed))):
        arguments = ", ".join(f"declval<{p['type']['qualType']}>()" for p in listed[:given])
        yield f"std::is_same_v<decltype({name}({arguments})), {returned.strip()}>"


def _about(node, scope=""):
    """Expressions whose values a program may have been compiled against."""
    kind, name = node["kind"], scope + node.get("name", "")
    if kind in ("TranslationUnitDecl", "LinkageSpecDecl") or name == "opforge":
        for inner in node.get("inner", []):
            yield from _about(inner, "opforge::" if name == "opforge" else scope)
    elif not name.startswith("opforge"):
        return
    elif kind == "EnumDecl":
        yield from (f"int({name}::{item['name']})" for item in node["inner"] if "name" in item)
    elif kind == "CXXRecordDecl":
        yield from _about_struct(node, name, not scope)
    elif kind == "FunctionDecl" and "operator" not in name:
        yield from _about_function(node, name, not scope)


def headers():
    dump = ["clang++", "-std=c++17", f"-I{INCLUDE}", "-fsyntax-only", "-Xclang", "-ast-dump=json"]
    tree = json.loads(subprocess.check_output([*dump, "-xc++", "-"], input=HEADERS.encode()))
    return evaluate(list(dict.fromkeys(_about(tree))))


if __name__ == "__main__":
    parts = {f.__name__: f() for f in (python, tuples, operators, flags, pickled, headers)}
    parts["symbols"] = dict.fromkeys(symbols(), True)
    lines = {
        name: ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in part.items())
        for name, part in parts.items()
    }
    print("{\n" + ",\n".join(f' "{name}": {{\n{text}\n }}' for name, text in lines.items()) + "\n}")
