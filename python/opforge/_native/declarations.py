"""The operators that c_api.h declares, and their schemas in PyTorch.

The build runs this file, without the package, to write the registrations of the stable binding.
"""

import re
import sys
from pathlib import Path
from string import ascii_lowercase
from typing import NamedTuple

# For each kind of parameter: its type in a schema, with room for the name of an alias.
_SCHEMA_TYPES = {
    "in": "Tensor",
    "out": "Tensor({}!)",
    "optional_in": "Tensor?",
    "optional_out": "Tensor({}!)?",
    "outs": "Tensor({}!)[]",
    "bool": "bool",
    "int64_t": "int",
    "float": "float",
    "optional_int": "int?",
    "optional_float": "float?",
    "name": "str",
    "optional_name": "str?",
}


class Parameter(NamedTuple):
    kind: str  # Its C type, less any "opforge_".
    name: str


class Declaration(NamedTuple):
    op: str
    parameters: list[Parameter]  # After the context.
    num_options: int  # So many of the last are the fields of a struct, in C's `_ex` form.

    @property
    def defaults(self) -> dict[str, object]:
        """A weight's scales, and whether activations are quantised, come last and are optional.
        So is all that an operator has gained since its release."""
        count = len(self.parameters) - self.num_options
        *others, last = self.parameters[:count]
        options = {name: None for _, name in self.parameters[count:]}
        if last.name != "quantize_activations":
            return {**options}
        scales = dict.fromkeys(name for _, name in others if name.endswith("scale"))
        return {**scales, last.name: False if last.kind == "bool" else 0, **options}

    @property
    def schema(self) -> str:
        aliases, defaults = iter(ascii_lowercase), self.defaults
        texts = []
        for kind, name in self.parameters:
            text = _SCHEMA_TYPES[kind].format(next(aliases) if "out" in kind else "")
            texts.append(f"{text} {name}" + (f"={defaults[name]}" if name in defaults else ""))
        return f"{self.op}({', '.join(texts)}) -> ()"


def _parameters(texts: list[str]) -> list[Parameter]:
    return [Parameter(*text.strip().removeprefix("opforge_").split()) for text in texts]


def read(header: Path) -> dict[str, Declaration]:
    text, declarations = header.read_text(), {}
    structs = dict(re.findall(r"struct opforge_(\w+)_options {\s*size_t size;([^}]*)}", text))
    for op, own in re.findall(r"^OPFORGE_OPERATOR opforge_(\w+)\([^,]+,([^)]*)\)", text, re.M):
        options = _parameters(structs.get(op, "").split(";")[:-1])
        declarations[op] = Declaration(op, _parameters(own.split(",")) + options, len(options))
    return declarations


if __name__ == "__main__":
    header, listing = map(Path, sys.argv[1:])
    listing.write_text(
        "".join(f'bind<flat::{op}>("{d.schema}");\n' for op, d in read(header).items())
    )
