"""From text, chat messages or token ids to the tokens that the model is given."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from opforge._fields import warn_of
from opforge._models.architecture import Architecture
from opforge._models.folder import first_line

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or chat messages."""

# They are apply_chat_template's own, and mean something whatever the template's text is.
_CONTROLS = ("add_generation_prompt", "continue_final_message")


class Encoded(NamedTuple):
    tokens: list[int]
    is_chat: bool  # A reply is a text of its own. Any other result continues its prompt.


def _with_plain_content(message: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """Not every template knows content that comes in parts, and some print the list."""
    content = message.get("content")
    parts = [content] if isinstance(content, Mapping) and "type" in content else content
    if not isinstance(parts, list | tuple):
        return message
    if any(isinstance(part, Mapping) and part.get("type") != "text" for part in parts):
        raise ValueError(f"{name} must hold only text, but has an image or another medium")
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if all(isinstance(text, str) for text in texts):
        return {**message, "content": "".join(map(str, texts))}
    if message["role"] in ("tool", "ipython"):  # A tool's result may be any JSON.
        return message
    raise ValueError(f"{name} must have text in each part of its content, got {content!r:.60}")


def _encode_text(tokenizer: Any, text: str) -> list[int]:
    tokens, start = list(tokenizer.encode(text, verbose=False)), tokenizer.bos_token_id
    is_doubled = tokens[:2] == [start, start] and tokenizer.encode("")[:1] == [start]
    return tokens[is_doubled:]


def _encode_chat(tokenizer: Any, messages: list[Any], options: Mapping[str, Any]) -> list[int]:
    template = tokenizer.get_chat_template(tools=options.get("tools"))
    warn_of(
        "the chat template does not use these options",
        (
            key
            for key in options
            if key not in _CONTROLS and not re.search(rf"\b{re.escape(key)}\b", template)
        ),
    )
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
    text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _tokenize(
    tokenizer: Any, prompt: Any, chat: bool, options: Mapping[str, Any], name: str
) -> Encoded:
    if tokenizer is None:
        raise ValueError(f"{name} must be token ids, since the checkpoint has no tokenizer")
    if isinstance(prompt, str):
        messages: Any = chat and tokenizer.chat_template and [{"role": "user", "content": prompt}]
    elif tokenizer.chat_template:
        messages = [_with_plain_content(message, name) for message in prompt]
    else:
        raise ValueError(
            f"{name} must be text or token ids, since the checkpoint has no chat template"
        )
    try:
        if messages:
            return Encoded(_encode_chat(tokenizer, messages, options), True)
        return Encoded(_encode_text(tokenizer, prompt), False)
    except Exception as error:  # A template may raise anything.
        raise ValueError(f"{name} could not be tokenised: {first_line(error)}") from error


def encode(
    prompt: Prompt,
    name: str,
    arch: Architecture,
    tokenizer: Any,
    chat: bool,
    template_options: Mapping[str, Any],
    needs_room: bool,
) -> Encoded:
    """Text becomes a user's message if `chat` is set and there is a template."""
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    items: list[Any] = list(prompt) if isinstance(prompt, list | tuple) else [None]
    kinds = set(map(type, items))
    if bool not in kinds and all(issubclass(kind, Integral) for kind in kinds):
        tokens, is_chat = items if kinds == {int} else list(map(int, items)), False
    elif isinstance(prompt, str) or all(isinstance(m, Mapping) and "role" in m for m in items):
        tokens, is_chat = _tokenize(tokenizer, prompt, chat, template_options, name)
    else:
        raise ValueError(f"{name} must be text, token ids or chat messages, got {prompt!r:.60}")
    if not is_chat:
        warn_of("these options do nothing for a prompt without a chat template", template_options)
    if not tokens:
        raise ValueError(f"{name} is empty")
    # The last token of a prompt that is only scored is no input to any score.
    if len(tokens) + (1 if needs_room else -1) > arch.rope.context:
        raise ValueError(
            f"{name} has {len(tokens):,} tokens, which leaves no room in the model's "
            f"context of {arch.rope.context:,}"
        )
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < arch.config.vocab_size:
            raise ValueError(
                f"{name} must have token ids from 0 to {arch.config.vocab_size - 1}, got {token}"
            )
    return Encoded(tokens, is_chat and not template_options.get("continue_final_message"))
