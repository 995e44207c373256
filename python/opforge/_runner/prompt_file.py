"""Reads prompts from a file of plain lines, of JSON Lines or of one JSON array."""

import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple, cast

from opforge._fields import OBJECT, Fields, warn_of
from opforge._runner.generation_config import NEUTRAL
from opforge._runner.options import Options

_PROMPT_KEYS = ("prompt", "messages", "token_ids", "text")

# OpenAI's and vLLM's spellings of the options.
_SPELLINGS = {
    **{name: name for name in Options.__annotations__},
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "n": "samples",
    "stop_token_ids": "stop_tokens",
    "min_tokens": "min_new_tokens",
    "chat_template_kwargs": "template_options",
}
_FOR_THE_TEMPLATE = ("tools", "documents", "enable_thinking")

_NEUTRAL = {**NEUTRAL, "echo": False, "best_of": 1, "stream": False}
_NOT_BUILT = {*(_NEUTRAL.keys() - {"stream"}), "response_format"}


class Entry(NamedTuple):
    prompt: Any
    labels: dict[str, Any]  # What its results repeat: its place, and an id if it has one.
    options: Options


def _whole(value: Any) -> Any:
    """pandas writes a column of whole numbers as floats once a row lacks one."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _options_of(fields: Fields) -> Options:
    options: dict[str, Any] = {}
    for key, name in _SPELLINGS.items():
        if (value := fields.values.get(key)) is not None:
            if name in options and options[name] != value:
                raise fields.refusal(key, f"agree with the {name} beside it")
            options[name] = _whole(value)
            fields.ignore(key)
    for key in _FOR_THE_TEMPLATE:
        if fields.values.get(key) not in (None, []):
            others = Fields(options, fields.where).read("template_options", OBJECT, {})
            options["template_options"] = {**others, key: fields.values[key]}
            fields.ignore(key)
    if isinstance(options.get("logprobs"), bool):  # As in OpenAI's chat API.
        options["logprobs"] = (
            _whole(fields.values.get("top_logprobs") or 0) if options["logprobs"] else None
        )
    if fields.values.get("top_logprobs") and fields.values.get("logprobs") is not True:
        raise fields.refusal("top_logprobs", 'come with "logprobs": true')
    fields.ignore("top_logprobs")
    fields.ignore_at(_NEUTRAL)
    for key in fields.leftovers():
        if key in _NOT_BUILT:
            raise fields.refusal(key, "be left out, since that option is not supported")
    return cast(Options, options)


def _from_json(values: list[tuple[int, Any]], unit: str, name: str) -> list[Entry]:
    entries, unused = [], dict[str, None]()
    for number, value in values:
        if not isinstance(value, dict):
            entries.append(Entry(value, {unit: number}, {}))
            continue
        fields = Fields(value, f"{name}, {unit} {number}")
        key = next((key for key in _PROMPT_KEYS if value.get(key) is not None), None)
        if key is None:
            raise ValueError(f"{fields.where}, must have one of the keys {', '.join(_PROMPT_KEYS)}")
        fields.ignore(key, "id")
        labels = {unit: number, **({"id": value["id"]} if "id" in value else {})}
        entries.append(Entry(value[key], labels, _options_of(fields)))
        unused |= dict.fromkeys(fields.leftovers())
    warn_of(f"these keys in {name} are not used", unused)
    return entries


def _parse(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        reason = getattr(error, "msg", error)
        raise ValueError(f"{name}, line {line}, is not one JSON value: {reason}") from None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _is_one_prompt(value: Any) -> bool:
    """As against an array of prompts. Ids and chat messages are arrays too."""
    return not isinstance(value, list) or (
        bool(value)
        and (isinstance(value[0], int) or (isinstance(value[0], dict) and "role" in value[0]))
    )


def read_bytes(name: str) -> bytes:
    return sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()


def read_prompts(name: str, data: bytes | None = None) -> list[Entry]:
    """JSON is known by the file's suffix, or an object on the first line. "-" is stdin."""
    data = read_bytes(name) if data is None else data
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{name}, line {line}, is not valid {error.encoding.upper()}; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{name} is not text; save it as UTF-8")
    # Files that were joined have a byte order mark in the middle.
    lines = [line.removeprefix("\ufeff") for line in re.split(r"\r\n|\r|\n", text)]
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    number, first = numbered[0] if numbered else (1, "")

    if first and name.lower().endswith(".json") and (len(numbered) == 1 or not _is_json(first)):
        whole = _parse("\n".join(lines), name, 1)
        if _is_one_prompt(whole):
            return _from_json([(number, whole)], "line", name)
        entries = _from_json(list(enumerate(whole, 1)), "item", name)
    elif name.lower().endswith((".jsonl", ".ndjson", ".json")) or re.match(r'\s*\{\s*"', first):
        entries = _from_json([(n, _parse(line, name, n)) for n, line in numbered], "line", name)
    else:
        entries = [Entry(line, {"line": number}, {}) for number, line in numbered]
    if not entries:
        raise ValueError(f"{name} holds no prompts")
    return entries
