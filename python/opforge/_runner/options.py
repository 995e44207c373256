"""The options of a call, from the caller and from the checkpoint."""

from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple, TypedDict

import torch

from opforge._ops.sampling import sample
from opforge._runner import prompts
from opforge._runner.checkpoint import Checkpoint
from opforge._runner.scheduler import Sampling

MOST_SAMPLES = 2**16
MOST_RESULTS = 2**24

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


class Settings(NamedTuple):
    max_new_tokens: int
    sampling: Sampling
    seed: int | None
    samples: int
    stop_tokens: frozenset[int]
    chat: bool
    template_options: Mapping[str, Any]


class Job(NamedTuple):
    """A prompt and its options, checked and ready to run."""

    prompt: prompts.Encoded
    settings: Settings
    has_own_seed: bool = False  # Its draws then do not depend on its place among the prompts.


def require_positive(name: str, value: object, most: int | None = None) -> int:
    if not isinstance(value, Integral) or not 1 <= int(value) <= (most or int(value)):
        limit = f"to {most:,}" if most else "up"
        raise ValueError(f"{name} must be a whole number from 1 {limit}, got {value!r:.60}")
    return int(value)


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
        if not isinstance(value, kind) or not abs(value) < 2**1024:
            raise ValueError(
                f"{name} must be a {'whole ' * (kind is Integral)}number, got {value!r:.60}"
            )
    temperature, top_k, top_p, min_p = sampling
    top_k = min(max(int(top_k), 0), checkpoint.arch.config.vocab_size)
    sampling = Sampling(float(temperature), top_k, float(top_p), float(min_p))
    nothing = torch.empty((0, 1), dtype=torch.float32, device="cpu")
    sample(nothing, seeds=nothing[:, 0].long(), **sampling._asdict())  # For its checks.
    return sampling


def settle(checkpoint: Checkpoint, options: Options) -> Settings:
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"the options are {', '.join(Options.__annotations__)}, got {name!r}")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if not isinstance(given.get("seed", 0), Integral):
        raise ValueError(f"seed must be a whole number, got {given['seed']!r:.60}")
    if given.get("chat", True) not in (True, False):
        raise ValueError(f"chat must be True or False, got {given['chat']!r:.60}")
    usual_length = checkpoint.defaults.get("max_new_tokens", 256)
    return Settings(
        require_positive("max_new_tokens", given.get("max_new_tokens", usual_length)),
        _sampling(checkpoint, given),
        options.get("seed"),
        require_positive("samples", given.get("samples", 1), MOST_SAMPLES),
        _token_set(given.get("stop_tokens", checkpoint.stop_tokens)),
        bool(given.get("chat", True)),
        _template_options(given.get("template_options", {})),
    )


def prepare(checkpoint: Checkpoint, prompt: prompts.Prompt, settings: Settings, name: str) -> Job:
    how = (checkpoint.arch, checkpoint.tokenizer, settings.chat, settings.template_options)
    return Job(prompts.encode(prompt, name, *how), settings)


def count_results(jobs: Iterable[Job]) -> int:
    count = sum(job.settings.samples for job in jobs)
    if count > MOST_RESULTS:
        raise ValueError(f"prompts times samples must be at most {MOST_RESULTS:,}, got {count:,}")
    return count
