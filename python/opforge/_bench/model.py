"""Times a whole model of a named shape or of a checkpoint, beside transformers."""

import gc
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from opforge._bench.breakdown import Share, step_breakdown
from opforge._fields import Fields
from opforge._models.families import architecture_of
from opforge._models.formats import read_scheme
from opforge._runner.checkpoint import Checkpoint
from opforge._runner.llm import LLM
from opforge._runner.memory import release
from opforge._runner.pace import Pace
from opforge._terminal import progress

# A model type, and where the shape differs from its config's defaults.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3.5-35b-a3b": ("qwen3_5_moe_text", {}),
    "qwen3.5-27b": (
        "qwen3_5_text",
        {
            "hidden_size": 5120,
            "intermediate_size": 17408,
            "num_hidden_layers": 64,
            "num_attention_heads": 24,
            "linear_num_value_heads": 48,
        },
    ),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True},
    ),
    "qwen3-0.6b": (
        "qwen3",
        {
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "tie_word_embeddings": True,
        },
    ),
    "gpt-oss-120b": (
        "gpt_oss",
        {"quantization_config": {"quant_method": "mxfp4"}, "max_position_embeddings": 2**17},
    ),
    "llama-3-8b": (
        "llama",
        {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256},
    ),
    "smollm2-135m": (
        "llama",
        {
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_hidden_layers": 30,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "vocab_size": 49152,
            "tie_word_embeddings": True,
        },
    ),
}

SAMPLING: dict[str, Any] = {"temperature": 1.0, "top_k": 20, "top_p": 0.95}
# Steps of decode: before the clock starts, while it runs on a GPU or a CPU, and after it stops.
WARM, TIMED_ON_GPU, _TIMED_ON_CPU, SPARE = 4, 100, 20, 16
_PROMPT_TOKENS_PER_SPARE = 4096
_OWN_TOKENS, _ANSWER_TOKENS = 64, 16  # After a shared prefix.


class Work(NamedTuple):
    """A "cycle" is a step of decode with three drafts from an MTP head. "shared" is a few-shot
    evaluation: short questions after one prefix of `prompt_tokens`, and short answers."""

    phase: str
    sequences: int
    prompt_tokens: int

    @classmethod
    def parse(cls, name: str) -> "Work | None":
        match = re.fullmatch(
            r"(decode|cycle|prefill|shared)/([1-9][0-9]{0,3})/([1-9][0-9]{0,5})", name
        )
        return cls(match[1], int(match[2]), int(match[3])) if match else None

    @property
    def name(self) -> str:
        return "/".join(map(str, self))

    @property
    def is_stepped(self) -> bool:
        """Whether one step is timed, and not a whole call."""
        return self.phase in ("decode", "cycle")

    @property
    def shared_tokens(self) -> int:
        return self.prompt_tokens * (self.phase == "shared")

    @property
    def length(self) -> int:
        return self.prompt_tokens + _OWN_TOKENS * (self.phase == "shared")

    @property
    def new_tokens(self) -> int:
        """Of a whole call."""
        return _ANSWER_TOKENS if self.phase == "shared" else 1

    @property
    def spare_steps(self) -> int:
        """The first sequences decode while the others' prompts are read, and must outlast them."""
        return max(SPARE, (self.sequences - 1) * self.length // _PROMPT_TOKENS_PER_SPARE)

    @property
    def tokens(self) -> int:
        """In what is timed: one step of decode, or the whole prompts."""
        return self.sequences * (1 if self.is_stepped else self.length)


class Rate(NamedTuple):
    """In tokens per second, sampling included."""

    name: str
    opforge: float
    transformers: float | None


def checkpoint_of(name: str) -> Checkpoint:
    """With random weights, so that none are fetched, unless the checkpoint is a quantised one."""
    if name not in SHAPES:
        if "/" not in name and not Path(name).is_dir():
            raise ValueError(
                f"--model must be one of {', '.join(SHAPES)}, a folder, or a hub name "
                f"as OWNER/MODEL, got {name!r}"
            )
        checkpoint = Checkpoint.open(name)
        if checkpoint.quantization:
            return replace(checkpoint, tokenizer=None, defaults={})
        return Checkpoint(checkpoint.arch)

    import transformers

    model_type, shape = SHAPES[name]
    config = transformers.AutoConfig.for_model(
        model_type, **{"max_position_embeddings": 2**18} | shape
    )
    settings = shape.get("quantization_config")
    return Checkpoint(
        architecture_of(config), quantization=settings and read_scheme(Fields(settings, name))
    )


def works_for(device: torch.device, checkpoint: Checkpoint) -> list[Work]:
    """With prompts that leave the model's context room for what is generated."""
    counts, short, long = (
        ((1, 16), 128, 1024) if device.type == "cpu" else ((1, 4, 16, 64), 1024, 8192)
    )
    context = checkpoint.arch.rope.context
    longest = context - (WARM + TIMED_ON_GPU + SPARE)
    short, long = (length if length <= longest else context // 2 for length in (short, long))
    works = [*(Work("decode", count, short) for count in counts), Work("prefill", 1, long)]
    # vLLM's prefix cache would change its other rows, for a model with recurrent states.
    has_states = "linear_attention" in (getattr(checkpoint.arch.config, "layer_types", None) or ())
    return works + [Work("shared", 64, long // 4)] * (device.type == "cuda" and not has_states)


def _prompts(config: Any, work: Work) -> torch.Tensor:
    shape, generator = (work.sequences, work.length), torch.Generator().manual_seed(0)
    prompts = torch.randint(config.vocab_size, shape, generator=generator)
    prompts[1:, : work.shared_tokens] = prompts[0, : work.shared_tokens]
    return prompts


def _median_time(call: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return median(times[1:])


def _time_ours(llm: LLM, prompts: torch.Tensor, work: Work) -> float:
    gc.collect()  # What loading and earlier rows have left, or it would fall due in this one.
    if not work.is_stepped:
        options = {"max_new_tokens": work.new_tokens, "stop_tokens": (), **SAMPLING}
        return _median_time(lambda: llm.generate(prompts, **options))
    # From a little after the last sequence has started, for as long as all are running.
    last = WARM + (TIMED_ON_GPU if llm.device.type == "cuda" else _TIMED_ON_CPU)
    marks: list[tuple[float, int]] = []
    is_queued = False
    options = {"max_new_tokens": last + work.spare_steps, "stop_tokens": (), **SAMPLING}
    for result in llm.stream(prompts, **options):
        is_queued |= result.finish_reason is not None and len(marks) < 2
        if result.prompt_index == len(prompts) - 1 and len(result.token_ids) in (WARM, last):
            marks.append((time.perf_counter(), len(result.token_ids) - result.accepted_tokens))
    if len(marks) < 2:
        raise ValueError(f"--row must leave {last} tokens of the model's context to decode")
    if is_queued:
        raise ValueError(f"--row must have sequences that fit in memory together, got {work.name}")
    (start, first_step), (end, last_step) = marks
    return (end - start) / (last_step - first_step)


class _ThreeDrafts(Pace):
    def choose(self, sequences: int) -> int:
        return 3


class _Clock:
    """A streamer for transformers, which is given the prompt and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _time_theirs(model: Any, prompts: torch.Tensor, work: Work) -> float:
    ids = prompts.to(model.device)
    options = {
        "attention_mask": torch.ones_like(ids),
        "do_sample": True,
        "pad_token_id": 0,
        "eos_token_id": None,
        **SAMPLING,
    }
    if not work.is_stepped:
        options["max_new_tokens"] = work.new_tokens
        return _median_time(lambda: model.generate(ids, **options).cpu())
    clock = _Clock()
    model.generate(ids, max_new_tokens=16, streamer=clock, **options)
    return median(later - earlier for earlier, later in pairwise(clock.times[3:]))


def measure_model(
    checkpoint: Checkpoint,
    works: list[Work],
    device: torch.device,
    dtype: torch.dtype,
    with_peer: bool,
    quantize: str | None,
) -> tuple[list[Rate], list[Share]]:
    """With a GPU's breakdown of one step of the first work, if that is decode or prefill."""
    import transformers

    config = checkpoint.arch.config
    load = partial(
        LLM,
        checkpoint,
        device=device,
        dtype=dtype,
        quantize=quantize,
        max_sequences=max(64, *(work.sequences for work in works)),
        distributed=False,
    )
    cycles, ours = [work for work in works if work.phase == "cycle"], {}
    plain = [work for work in works if work not in cycles]
    for work in cycles:
        with load(speculate="mtp") as llm:
            llm._parts[0].make_pace = _ThreeDrafts
            ours[work] = _time_ours(llm, _prompts(config, work), work)
    with load() as llm:
        for work in progress(plain, lambda w: w.name):
            ours[work] = _time_ours(llm, _prompts(config, work), work)
        first, shares = plain[0], []
        if device.type == "cuda" and first.phase != "shared":
            shares = step_breakdown(llm, _prompts(config, first), SAMPLING, first.is_stepped)

    theirs: dict[Work, float] = {}
    if with_peer and not checkpoint.quantization:
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        for work in progress(plain, lambda w: f"{w.name} in transformers"):
            with suppress(torch.cuda.OutOfMemoryError):
                theirs[work] = work.tokens / _time_theirs(model, _prompts(config, work), work)
            gc.collect()
            release(device)
    return [Rate(w.name, w.tokens / ours[w], theirs.get(w)) for w in works], shares
