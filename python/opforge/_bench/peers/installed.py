from collections.abc import Callable
from typing import NamedTuple

from opforge._checks.samples import Arguments
from opforge._checks.spec import Peer


class Installed(NamedTuple):
    name: str
    package: str
    op: str
    prepare: Peer  # Its call returns the operator's first result, alone or before others.
    takes: Callable[[Arguments], bool] = lambda arguments: True
