"""Accounts for every key of a JSON object: it is read, known not to matter, or named."""

import fnmatch
import json
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

_MOST_NAMED = 12


class Kind(NamedTuple):
    """What a field may hold."""

    description: str
    accepts: Callable[[Any], bool]


def whole(least: int, most: int = 2**63 - 1) -> Kind:
    limit = "up" if most == 2**63 - 1 else f"to {most:,}"
    return Kind(
        f"a whole number from {least} {limit}", lambda x: type(x) is int and least <= x <= most
    )


def number(least: float, most: float = math.inf) -> Kind:
    limit = "up" if most == math.inf else f"to {most}"
    return Kind(
        f"a number from {least} {limit}",
        lambda x: type(x) in (int, float) and least <= x <= most and x != math.inf,
    )


def one_of(*values: object) -> Kind:
    names = [value if isinstance(value, str) else json.dumps(value) for value in values]
    return Kind(
        " or ".join(names) if len(names) < 3 else f"one of {', '.join(names)}",
        lambda x: (x.lower() if isinstance(x, str) else x) in values,
    )


def list_of(kind: Kind) -> Kind:
    return Kind(
        f"a list with each item {kind.description}",
        lambda x: isinstance(x, list) and all(map(kind.accepts, x)),
    )


def either(first: Kind, second: Kind) -> Kind:
    return Kind(
        f"{first.description}, or {second.description}",
        lambda x: first.accepts(x) or second.accepts(x),
    )


FLAG = one_of(True, False)
SIZE = whole(1, 2**48)
TEXT = Kind("text", lambda x: isinstance(x, str))
OBJECT = Kind("an object", lambda x: isinstance(x, dict))
POSITIVE = Kind("a number above 0", lambda x: number(0).accepts(x) and x > 0)


def require_one_of(what: str, value: object, supported: Iterable[str]) -> None:
    if value not in list(supported):
        raise ValueError(f"{what} must be one of {', '.join(supported)}, got {value!r}")


def warn_of(complaint: str, names: Iterable[str]) -> None:
    """One warning for all of `names`, if there are any. They may be anyone's text."""
    shown = [f"{name!r:.100}" for name in names]
    if len(shown) > _MOST_NAMED:
        shown[_MOST_NAMED:] = [f"and {len(shown) - _MOST_NAMED:,} more"]
    if shown:
        warnings.warn(f"opforge: {complaint}: {', '.join(shown)}", stacklevel=3)


class Fields:
    """An object, and what has become of its keys. A null is the same as no key."""

    def __init__(self, values: Mapping[str, Any], where: str, prefix: str = "") -> None:
        self.values, self.where, self._prefix = values, where, prefix
        self._left = {key: value for key, value in values.items() if value is not None}
        self._inner: dict[str, Fields] = {}

    @staticmethod
    def of_file(path: Path) -> "Fields":
        try:
            document = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(document, dict):
            raise ValueError(f"{path} must hold a JSON object, got a {type(document).__name__}")
        return Fields(document, str(path))

    def refusal(self, key: str, requirement: str, got: object = ...) -> ValueError:
        got = self.values.get(key) if got is ... else got
        return ValueError(f"{self.where}: {self._prefix}{key} must {requirement}, got {got!r:.80}")

    def read(self, key: str, kind: Kind, default: Any = None) -> Any:
        value = self.values.get(key)
        if value is not None and not kind.accepts(value):
            raise self.refusal(key, f"be {kind.description}")
        self._left.pop(key, None)
        return default if value is None else value

    def require(self, key: str, kind: Kind) -> Any:
        if (value := self.read(key, kind)) is None:
            raise self.refusal(key, f"be {kind.description}")
        return value

    def inner(self, key: str) -> "Fields":
        """An object inside this one, whose leftovers count as this one's."""
        if key not in self._inner:
            values = self.read(key, OBJECT, {})
            self._inner[key] = Fields(values, self.where, f"{self._prefix}{key}.")
        return self._inner[key]

    def ignore(self, *patterns: str) -> None:
        """Keys that change no result, as shell patterns."""
        for pattern in patterns:
            for key in fnmatch.filter(self._left, pattern) if "*" in pattern else [pattern]:
                self._left.pop(key, None)

    def ignore_at(self, neutral: Mapping[str, Any]) -> None:
        """Keys that change no result while they have these values."""
        for key, value in neutral.items():
            if key in self._left and self._left[key] == value:
                del self._left[key]

    def leftovers(self) -> list[str]:
        own = [self._prefix + key for key, value in self._left.items() if value not in ([], {})]
        return own + [key for inner in self._inner.values() for key in inner.leftovers()]

    def warn_of_leftovers(self) -> None:
        warn_of(f"these settings in {self.where} are not applied", self.leftovers())
