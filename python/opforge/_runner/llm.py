"""Offline generation from a checkpoint."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch

from opforge import _runtime
from opforge._models.architecture import require_one_of
from opforge._models.layers import Parts
from opforge._models.loader import Loader
from opforge._models.model import Model
from opforge._models.quantization import adapt
from opforge._models.ranks import Ranks
from opforge._models.weights import RandomWeights, Source
from opforge._runner import memory
from opforge._runner.checkpoint import Checkpoint, Prompt
from opforge._runner.executor import Executor
from opforge._runner.memory import Capacity, Memory, size_text
from opforge._runner.options import Options, Settings, require_positive, settle
from opforge._runner.scheduler import Plan, Scheduler, Sequence
from opforge._runner.text import GrowingText

if TYPE_CHECKING:
    from typing_extensions import Unpack

Prompts = Prompt | Iterable[Prompt]


@dataclass(frozen=True)
class Generation:
    """One continuation of one prompt.

    Attributes:
        text: Without special tokens or the stop token. Empty if the checkpoint has no tokenizer.
        token_ids: The new tokens, with the stop token.
        finish_reason: "stop" or "length", or `None` while it is being streamed.
        prompt_tokens: The length of the prompt, with its chat template.
    """

    text: str
    token_ids: list[int]
    finish_reason: str | None
    prompt_index: int
    sample_index: int
    prompt_tokens: int


def _as_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [items] if items and isinstance(items[0], Integral | Mapping) else items


def _seed_of(*numbers: int) -> int:
    digest = hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class LLM:
    """A model on opforge's operators, for offline generation. Use it from one thread at a time.

    Args:
        model: A folder or a hub name, in safetensors: Llama, Mixtral, Qwen3, Qwen3-MoE, or the text
            model of Qwen3.5 or 3.6, dense or MoE.
        device: By default a GPU if there is one; under torchrun, that of the local rank.
        dtype: float32, float16 or bfloat16; by default the checkpoint's.
        quantize: "fp8" quantises an unquantised checkpoint's projections as they load.
        kv_cache: "fp8" keeps keys and values in e4m3, which needs a 16-bit `dtype`.
        max_sequences: The most that run at once. Others wait their turn.
        chunk_tokens: The most tokens in a step: by default 8,192 on a GPU and 1,024 on a CPU.
        cache_bytes: A limit on the caches. They take what a call needs, up to the free memory.
        distributed: Under torchrun, share the model among all ranks. Each must then make the same
            calls, and each gets all results.
        progress: Show the loading on standard error.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Checkpoint,
        *,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
        quantize: str | None = None,
        kv_cache: str = "auto",
        max_sequences: int = 64,
        chunk_tokens: int | None = None,
        cache_bytes: int | None = None,
        distributed: bool = True,
        progress: bool = True,
    ) -> None:
        self.device = _runtime.choose_device(str(device))
        self._checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.open(model)
        if dtype == "auto":
            dtype = self._checkpoint.arch.config.dtype or "bfloat16"
        dtype_name = str(dtype).removeprefix("torch.")
        require_one_of("dtype", dtype_name, _runtime.DTYPES)
        self.dtype = _runtime.DTYPES[dtype_name]
        require_one_of(
            "kv_cache", kv_cache, ["auto"] if self.dtype == torch.float32 else ["auto", "fp8"]
        )
        self._cache_dtype = torch.float8_e4m3fn if kv_cache == "fp8" else self.dtype
        self._max_sequences = require_positive("max_sequences", max_sequences)
        usual = 8192 if self.device.type == "cuda" else 1024
        self._chunk_tokens = require_positive(
            "chunk_tokens", usual if chunk_tokens is None else chunk_tokens
        )
        self._ranks = Ranks.join(self.device) if distributed else Ranks(self.device)

        # Only a quantised checkpoint's own tensors tell its size. Others need not be fetched yet.
        quantization = self._checkpoint.quantization
        stored = self._checkpoint.weights() if quantization else None
        source = adapt(stored or RandomWeights(), quantization, quantize)
        outline, weights = self._build(source, torch.device("meta"))
        workspace = memory.workspace_bytes(outline, self._chunk_tokens, max_sequences)
        self._memory = Memory(weights.total_bytes, 0, workspace)
        free = memory.available_bytes(self.device)
        needed = sum(self._memory) + memory.cache_bytes(outline, Capacity(1, 1, 1))
        if needed > free:
            raise ValueError(
                f"too little memory: the model needs {size_text(needed)} on {self.device}, "
                f"{size_text(weights.total_bytes)} of it for weights, "
                f"and {size_text(free)} is free"
            )
        self._cache_budget = free - sum(self._memory)
        if cache_bytes is not None:
            self._cache_budget = min(
                self._cache_budget, require_positive("cache_bytes", cache_bytes)
            )

        source = adapt(stored or self._checkpoint.weights(), quantization, quantize)
        self._model, loader = self._build(source, self.device)
        pieces = loader.load()
        if progress and self._ranks.rank == 0:
            from opforge._terminal import bytes_progress

            pieces = bytes_progress(pieces, loader.total_bytes, "Loading")
        for _ in pieces:
            pass
        self._executor: Executor | None = None
        self._scheduler: Scheduler | None = None

    def _build(self, source: Source, device: torch.device) -> tuple[Model, Loader]:
        loader = Loader(source, self.dtype, device)
        return Model(Parts(self._checkpoint.arch, loader, self._ranks, self._cache_dtype)), loader

    @property
    def memory(self) -> Memory:
        """The bytes of this rank's `weights`, its `caches` so far, and a step's `workspace`."""
        capacity = self._executor.capacity if self._executor else Capacity(0, 0, 0)
        return self._memory._replace(caches=memory.cache_bytes(self._model, capacity))

    def generate(self, prompts: Prompts, **options: "Unpack[Options]") -> list[Generation]:
        """Continue one prompt or several, and return the results in order.

        Args:
            prompts: Each is text, a list of chat messages, or a list of token ids.
            max_new_tokens: By default the checkpoint's, or 256. The context ends a result too.
            temperature: With `top_k`, `top_p` and `min_p`, as for `sample`. By default the
                checkpoint's, or greedy if it does not sample and none of these is given.
            seed: Makes the draws repeatable. By default it comes from PyTorch's generator.
            samples: Results per prompt, which share the work and the cache of the prompt.
            stop_tokens: In place of the checkpoint's.
            chat: Whether text is a user's message, if there is a chat template. By default it is.
        """
        done = (result for result in self.stream(prompts, **options) if result.finish_reason)
        return sorted(done, key=lambda result: (result.prompt_index, result.sample_index))

    def stream(self, prompts: Prompts, **options: "Unpack[Options]") -> Iterator[Generation]:
        """As `generate`, but yield each result so far whenever it has gained a token."""
        settings = settle(self._checkpoint, options)
        encoded = [
            self._checkpoint.encode(prompt, settings.chat, f"prompt {index}")
            for index, prompt in enumerate(_as_list(prompts))
        ]
        if not encoded:
            return iter(())
        seed = (
            self._ranks.least(int(torch.randint(2**62, (), device="cpu")))
            if settings.seed is None
            else int(settings.seed)
        )
        context = self._checkpoint.arch.context
        sequences = [
            Sequence(
                index,
                number,
                tokens,
                min(settings.max_new_tokens, context - len(tokens)),
                _seed_of(seed, index, number),
            )
            for index, tokens in enumerate(encoded)
            for number in range(settings.samples)
        ]
        slots, blocks, _ = self._reserve([s.blocks_needed for s in sequences])
        self._scheduler = Scheduler(
            sequences, slots, blocks, self._chunk_tokens, settings.stop_tokens
        )
        return self._run(self._scheduler, settings)

    def _reserve(self, needs: list[int]) -> Capacity:
        """Caches for a call, which stay for later calls that fit them."""
        planned = memory.plan_capacity(self._model, needs, self._max_sequences, self._cache_budget)
        wanted = Capacity(*map(self._ranks.least, planned))
        if self._executor is None or any(
            a > b for a, b in zip(wanted, self._executor.capacity, strict=True)
        ):
            self._executor = None
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
                torch.cuda.empty_cache()
            with torch.inference_mode():
                self._executor = Executor(self._model, wanted, self._chunk_tokens)
        return wanted

    def _run(self, scheduler: Scheduler, settings: Settings) -> Iterator[Generation]:
        texts: dict[Sequence, GrowingText] = {}
        in_flight: tuple[Plan, Callable[[], list[int]]] | None = None
        while True:
            if scheduler is not self._scheduler or self._executor is None:
                raise RuntimeError("this stream was ended by a later call on the same model")
            with (
                torch.inference_mode(),
                torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext(),
            ):
                if in_flight is None:
                    self._executor.set_sampling(settings.sampling)
                plan = scheduler.plan()
                previous, in_flight = (
                    in_flight,
                    (plan, self._executor.launch(plan)) if plan else None,
                )
            if previous is None and in_flight is None:
                return
            if previous is None:
                continue
            planned, wait = previous
            for s in scheduler.commit(planned, wait()):
                if s not in texts:
                    texts[s] = GrowingText(self._checkpoint.tokenizer)
                shown = s.generated[:-1] if s.finish_reason == "stop" else s.generated
                text = (texts.pop(s) if s.finish_reason else texts[s]).update(
                    shown, bool(s.finish_reason)
                )
                yield Generation(
                    text,
                    s.generated.copy(),
                    s.finish_reason,
                    s.prompt_index,
                    s.sample_index,
                    len(s.prompt),
                )
