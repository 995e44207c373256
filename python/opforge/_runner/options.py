"""The options of a call, from the caller and from the checkpoint."""

from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, NamedTuple, TypedDict

import torch

from opforge._ops.sampling import sample
from opforge._runner.checkpoint import Checkpoint
from opforge._runner.executor import Sampling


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


class Settings(NamedTuple):
    max_new_tokens: int
    sampling: Sampling
    seed: int | None
    samples: int
    stop_tokens: set[int]
    chat: bool


def require_positive(name: str, value: object) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number from 1 up, got {value!r}")
    return int(value)


def settle(checkpoint: Checkpoint, options: Options) -> Settings:
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"the options are {', '.join(Options.__annotations__)}, got {name!r}")
    given = {name: value for name, value in options.items() if value is not None}
    stored = {name: value for name, value in checkpoint.defaults.items() if value is not None}
    # As in transformers, a checkpoint is greedy unless it says otherwise, and then has a top-k of
    # 50 unless it says otherwise. Asking for a filter is asking to sample.
    if stored.get("do_sample"):
        defaults = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, **stored}
    else:
        temperature = 1.0 if given.keys() & set(Sampling._fields) else 0.0
        defaults = {"temperature": temperature, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    chosen: dict[str, Any] = {**defaults, **given}
    sampling = Sampling(*(chosen[name] for name in Sampling._fields))
    for name, value, kind in zip(
        Sampling._fields, sampling, (Real, Integral, Real, Real), strict=True
    ):
        if not isinstance(value, kind):
            raise ValueError(
                f"{name} must be a {'whole ' * (kind is Integral)}number, got {value!r}"
            )
    sampling = sampling._replace(
        top_k=min(max(sampling.top_k, 0), checkpoint.arch.config.vocab_size)
    )
    nothing = torch.empty((0, 1), device="cpu")
    sample(nothing, seeds=nothing[:, 0].long(), **sampling._asdict())  # For its checks.
    if not isinstance(chosen.get("seed", 0), Integral):
        raise ValueError(f"seed must be a whole number, got {chosen['seed']!r}")
    return Settings(
        require_positive(
            "max_new_tokens", given.get("max_new_tokens", stored.get("max_new_tokens", 256))
        ),
        sampling,
        options.get("seed"),
        require_positive("samples", given.get("samples", 1)),
        set(chosen.get("stop_tokens", checkpoint.stop_tokens)),
        chosen.get("chat", True),
    )
