"""Reads prompts from a file of plain lines or of JSON Lines."""

import codecs
import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

_KEYS = ("prompt", "messages", "token_ids", "text")


class Entry(NamedTuple):
    prompt: Any
    labels: dict[str, Any]  # What its results repeat: the line, and an id if it has one.


def _decode(data: bytes, name: str) -> str:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{name}, line {line}, is not valid {error.encoding.upper()}; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{name} is not text; save it as UTF-8")
    return text


def _is_object(line: str) -> bool:
    return re.match(r'\s*\{\s*"', line) is not None


def _from_json(line: str, number: int, name: str) -> Entry:
    where = f"{name}, line {number},"
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not one JSON value: {getattr(error, 'msg', error)}") from None
    if not isinstance(value, dict):
        return Entry(value, {"line": number})
    key = next((key for key in _KEYS if value.get(key) is not None), None)
    if key is None:
        raise ValueError(f"{where} must have one of the keys {', '.join(_KEYS)}")
    return Entry(value[key], {"line": number, **({"id": value["id"]} if "id" in value else {})})


def read_prompts(name: str) -> list[Entry]:
    """JSON Lines are known by the file's suffix, or an object on the first line. "-" is stdin."""
    data = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
    # Files that were joined have a byte order mark in the middle.
    lines = (line.removeprefix("\ufeff") for line in re.split(r"\r\n|\r|\n", _decode(data, name)))
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        raise ValueError(f"{name} holds no prompts")
    if name.lower().endswith((".jsonl", ".ndjson", ".json")) or _is_object(numbered[0][1]):
        return [_from_json(line, number, name) for number, line in numbered]
    return [Entry(line, {"line": number}) for number, line in numbered]
