"""The options of a call, from the caller and from the checkpoint."""

import math
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, cast

import torch

from opforge._ops.sampling import sample
from opforge._runner import prompts
from opforge._runner.checkpoint import Checkpoint
from opforge._runner.sequence import Penalties, Sampling

if TYPE_CHECKING:
    from typing_extensions import Unpack

MOST_LOGPROBS = 2**10
MOST_SAMPLES = 2**16
MOST_RESULTS = 2**24
_LARGEST = 1e37  # Options become float32.

# Arguments of apply_chat_template that would make it return something other than the prompt.
_NOT_FOR_TEMPLATES = (
    "chat_template",
    "conversation",
    "max_length",
    "messages",
    "padding",
    "return_assistant_tokens_mask",
    "return_dict",
    "return_tensors",
    "tokenize",
    "tokenizer_kwargs",
    "truncation",
)


class Options(TypedDict, total=False):
    """See `LLM.generate`. `None` stands for the default."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    samples: int | None
    stop_tokens: Iterable[int] | None
    chat: bool | None
    template_options: Mapping[str, Any] | None
    stop: str | Iterable[str] | None
    logprobs: int | None
    prompt_logprobs: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    min_new_tokens: int | None


def _given(options: Options) -> dict[str, Any]:
    """An iterator is read here, since it could be read only once."""
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"the options are {', '.join(Options.__annotations__)}, got {name!r}")
    return {
        name: list(v) if isinstance(v, Iterator) else v
        for name, v in options.items()
        if v is not None
    }


class Request:
    """A prompt with options of its own, which go over the call's. With its own `seed`, its draws do
    not depend on its place among the prompts."""

    def __init__(self, prompt: prompts.Prompt, **options: "Unpack[Options]") -> None:
        self.prompt, self.options = prompt, _given(options)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"Request({self.prompt!r}{options})"


class Settings(NamedTuple):
    max_new_tokens: int
    sampling: Sampling
    seed: int | None
    samples: int
    stop_tokens: frozenset[int]
    chat: bool
    template_options: Mapping[str, Any]
    stop: tuple[str, ...]
    logprobs: int | None
    prompt_logprobs: int | None
    penalties: Penalties | None
    given: dict[str, Any]  # What all this follows from.


class Job(NamedTuple):
    """A prompt and its options, checked and ready to run."""

    prompt: prompts.Encoded
    settings: Settings
    has_own_seed: bool = False  # Its draws then do not depend on its place among the prompts.


def require_whole(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= (most or int(value)):
        limit = f"to {most:,}" if most else "up"
        raise ValueError(f"{name} must be a whole number from {least} {limit}, got {value!r:.60}")
    return int(value)


def _require_number(name: str, value: Any, kind: type = Real, most: float = 2**1024) -> None:
    if not isinstance(value, kind) or not abs(cast(float, value)) < most:
        raise ValueError(
            f"{name} must be a {'whole ' * (kind is Integral)}number, got {value!r:.60}"
        )


def _token_set(tokens: Any) -> frozenset[int]:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else value

    given = plain(tokens)
    is_several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    ids = [plain(token) for token in given] if is_several else [given]
    if not all(type(token) is int for token in ids):
        raise ValueError(f"stop_tokens must be token ids, got {tokens!r:.60}")
    return frozenset(ids)


def _template_options(options: Any) -> Mapping[str, Any]:
    if not isinstance(options, Mapping) or not all(isinstance(key, str) for key in options):
        raise ValueError(f"template_options must map names to values, got {options!r:.60}")
    for key in options.keys() & set(_NOT_FOR_TEMPLATES):
        raise ValueError(f"template_options must be the template's own, got {key!r}")
    return options


def _sampling(checkpoint: Checkpoint, given: dict[str, Any]) -> Sampling:
    # As in transformers, a checkpoint is greedy unless it says otherwise, and then has a top-k of
    # 50 unless it says otherwise. Asking for a filter is asking to sample.
    if checkpoint.defaults.get("do_sample"):
        defaults = {**Sampling(1.0, 50)._asdict(), **checkpoint.defaults}
    else:
        defaults = Sampling(1.0 if given.keys() & set(Sampling._fields) else 0.0)._asdict()
    sampling = Sampling(*(given.get(name, defaults[name]) for name in Sampling._fields))
    for name, value, kind in zip(
        Sampling._fields, sampling, (Real, Integral, Real, Real), strict=True
    ):
        _require_number(name, value, kind)
    temperature, top_k, top_p, min_p = sampling
    top_k = min(max(int(top_k), 0), checkpoint.arch.config.vocab_size)
    sampling = Sampling(float(temperature), top_k, float(top_p), float(min_p))
    nothing = torch.empty((0, 1), dtype=torch.float32, device="cpu")
    sample(nothing, seeds=nothing[:, 0].long(), **sampling._asdict())  # For its checks.
    return sampling


def _logit_bias(bias: Any, vocab_size: int) -> dict[int, float]:
    """JSON has the ids as text."""
    if not isinstance(bias, Mapping):
        raise ValueError(f"logit_bias must map token ids to numbers, got {bias!r:.60}")
    checked = {}
    for key, value in bias.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        token = require_whole("a token of logit_bias", token, 0, vocab_size - 1)
        if value != -math.inf:
            _require_number(f"logit_bias[{token}]", value, most=_LARGEST)
        checked[token] = float(value)
    return checked


def _penalties(checkpoint: Checkpoint, given: dict[str, Any]) -> Penalties | None:
    values = {**Penalties()._asdict(), **checkpoint.defaults, **given}
    for name in Penalties._fields[:3]:
        _require_number(name, values[name], most=_LARGEST)
    repetition, presence, frequency = (float(values[name]) for name in Penalties._fields[:3])
    if repetition < 1 / _LARGEST:
        raise ValueError(f"repetition_penalty must be above 0, got {repetition}")
    least = require_whole("min_new_tokens", values["min_new_tokens"], 0)
    bias = _logit_bias(values["logit_bias"], checkpoint.arch.config.vocab_size)
    penalties = Penalties(repetition, presence, frequency, least, bias)
    return None if penalties == Penalties() else penalties


def _stop_strings(checkpoint: Checkpoint, given: Any) -> tuple[tuple[str, ...], set[int]]:
    """With the special tokens among them, which no text shows."""
    stops = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise ValueError(f"stop must be a string or several, none of them empty, got {given!r:.60}")
    if not stops:
        return (), set()
    if checkpoint.tokenizer is None:
        raise ValueError("stop needs a tokenizer, which the checkpoint lacks: use stop_tokens")
    added = checkpoint.tokenizer.added_tokens_decoder.items()
    return stops, {id_ for id_, token in added if token.special and token.content in stops}


def _top_count(checkpoint: Checkpoint, name: str, count: Any) -> int | None:
    if isinstance(count, bool):
        raise ValueError(f"{name} must be the number of likeliest tokens, such as 0, got {count}")
    most = min(MOST_LOGPROBS, checkpoint.arch.config.vocab_size)
    return None if count is None else require_whole(name, count, 0, most)


def settle(checkpoint: Checkpoint, options: Options) -> Settings:
    given, defaults = _given(options), checkpoint.defaults
    if not isinstance(given.get("seed", 0), Integral):
        raise ValueError(f"seed must be a whole number, got {given['seed']!r:.60}")
    if given.get("chat", True) not in (True, False):
        raise ValueError(f"chat must be True or False, got {given['chat']!r:.60}")
    length = given.get("max_new_tokens", defaults.get("max_new_tokens", 256))
    stop, special = _stop_strings(checkpoint, given.get("stop", defaults.get("stop_strings", ())))
    return Settings(
        require_whole("max_new_tokens", length, 0),
        _sampling(checkpoint, given),
        given.get("seed"),
        require_whole("samples", given.get("samples", 1), 1, MOST_SAMPLES),
        _token_set(given.get("stop_tokens", checkpoint.stop_tokens)) | special,
        bool(given.get("chat", True)),
        _template_options(given.get("template_options", {})),
        stop,
        _top_count(checkpoint, "logprobs", given.get("logprobs")),
        _top_count(checkpoint, "prompt_logprobs", given.get("prompt_logprobs")),
        _penalties(checkpoint, given),
        given,
    )


def prepare(
    checkpoint: Checkpoint, prompt: prompts.Prompt | Request, usual: Settings, name: str
) -> Job:
    """A request's own options go over the usual ones."""
    prompt, own = (prompt.prompt, prompt.options) if isinstance(prompt, Request) else (prompt, {})
    try:
        settings = settle(checkpoint, cast(Options, usual.given | own)) if own else usual
    except ValueError as error:
        raise ValueError(f"{name} has a bad option: {error}") from None
    template_options = {**usual.template_options, **settings.template_options}
    how = (checkpoint.arch, checkpoint.tokenizer, settings.chat, template_options)
    encoded = prompts.encode(prompt, name, *how, needs_room=settings.max_new_tokens > 0)
    return Job(encoded, settings, "seed" in own)


def count_results(jobs: Iterable[Job]) -> int:
    count = sum(job.settings.samples for job in jobs)
    if count > MOST_RESULTS:
        raise ValueError(f"prompts times samples must be at most {MOST_RESULTS:,}, got {count:,}")
    return count
