"""Offline generation from a checkpoint."""

import hashlib
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch

from opforge import _runtime
from opforge._fields import require_one_of
from opforge._models.ranks import Ranks
from opforge._models.updates import NamedTensors, Updater
from opforge._runner import memory
from opforge._runner.call import Call
from opforge._runner.checkpoint import Checkpoint
from opforge._runner.executor import Executor
from opforge._runner.loading import Loading
from opforge._runner.memory import Capacity, Memory
from opforge._runner.options import Job, Options, count_results, prepare, require_positive, settle
from opforge._runner.prompts import Prompt
from opforge._runner.scheduler import Scheduler, Sequence
from opforge._runner.text import GrowingText

if TYPE_CHECKING:
    from typing_extensions import Unpack

Prompts = Prompt | Iterable[Prompt]


@dataclass(frozen=True)
class Generation:
    """One continuation of one prompt.

    Attributes:
        text: A chat's reply, or else what the tokens add to the prompt's text, without special
            tokens or the stop token. Empty if the checkpoint has no tokenizer.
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
    """A model on opforge's operators, for offline generation. Threads that share one take turns.

    Args:
        model: A folder or a hub name, in safetensors, of a family that `opforge info` lists.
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
        cache_dtype = torch.float8_e4m3fn if kv_cache == "fp8" else self.dtype
        self._max_sequences = require_positive("max_sequences", max_sequences)
        usual = 8192 if self.device.type == "cuda" else 1024
        self._chunk_tokens = require_positive(
            "chunk_tokens", usual if chunk_tokens is None else chunk_tokens
        )
        limit = None if cache_bytes is None else require_positive("cache_bytes", cache_bytes)
        self._ranks = Ranks.join(self.device) if distributed else Ranks(self.device)
        limits = (self._chunk_tokens, self._max_sequences)
        loading = Loading(self._checkpoint, self._ranks, self.dtype, cache_dtype, *limits)
        self._model, loader, self._memory, spare = loading.run(quantize, progress)
        self._updater = Updater(loader, self._checkpoint.arch.config.tie_word_embeddings)
        self._cache_budget = min(spare, limit or spare)
        self._executor: Executor | None = None
        self._call: Call | None = None
        self._lock = threading.RLock()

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
            samples: Results per prompt, up to 65,536, which share its work and its cache.
            stop_tokens: Token ids, in place of the checkpoint's.
            chat: Whether text is a user's message, if there is a chat template. By default it is.
            template_options: For the chat template, such as `enable_thinking` or `tools`.
        """
        with self._lock:
            done = [result for result in self.stream(prompts, **options) if result.finish_reason]
        return sorted(done, key=lambda result: (result.prompt_index, result.sample_index))

    def stream(self, prompts: Prompts, **options: "Unpack[Options]") -> Iterator[Generation]:
        """As `generate`, but yield each result so far whenever it has gained a token."""
        settings = settle(self._checkpoint, options)
        return self._stream(
            [
                prepare(self._checkpoint, prompt, settings, f"prompt {index}")
                for index, prompt in enumerate(_as_list(prompts))
            ]
        )

    def update_weights(self, tensors: NamedTensors) -> None:
        """Replace some or all weights in place. A running stream makes way, as for any call.

        Args:
            tensors: A mapping or (name, tensor) pairs, named as in the checkpoint or in
                transformers' model. A wrong one is refused before anything changes.
        """
        checked = self._updater.whole(tensors)
        with self._lock:
            if self._call is not None:
                self._call.make_way()
            self._updater.write(checked)

    def _stream(self, jobs: list[Job]) -> Iterator[Generation]:
        if count_results(jobs) == 0:
            return iter(())
        with self._lock:
            if self._call is not None:
                self._call.make_way()
            sequences = self._sequences(jobs)
            executor, (slots, blocks, _) = self._reserve([s.blocks_needed for s in sequences])
            self._call = Call(Scheduler(sequences, slots, blocks, self._chunk_tokens), executor)
            return self._results(self._call, jobs)

    def _sequences(self, jobs: list[Job]) -> list[Sequence]:
        fresh = 0
        if any(job.settings.seed is None for job in jobs):
            fresh = self._ranks.least(int(torch.randint(2**62, (), device="cpu")))
        sequences, rope = [], self._checkpoint.arch.rope
        for index, ((tokens, _), settings, has_own_seed) in enumerate(jobs):
            length = min(settings.max_new_tokens, rope.context - len(tokens))
            seed = fresh if settings.seed is None else int(settings.seed)
            sequences += [
                Sequence(
                    index,
                    number,
                    tokens,
                    length,
                    _seed_of(seed, 0 if has_own_seed else index, number),
                    settings.sampling,
                    settings.stop_tokens,
                    rope.long_after,
                )
                for number in range(settings.samples)
            ]
        return sequences

    def _reserve(self, needs: list[int]) -> tuple[Executor, Capacity]:
        """Caches for a call, which stay for later calls that fit them."""
        planned = memory.plan_capacity(self._model, needs, self._max_sequences, self._cache_budget)
        wanted = Capacity(*map(self._ranks.least, planned))
        if self._executor is None or any(
            a > b for a, b in zip(wanted, self._executor.capacity, strict=True)
        ):
            with memory.CAPTURE_LOCK:
                self._executor = None
                memory.release(self.device)
            with torch.inference_mode():
                self._executor = Executor(self._model, wanted, self._chunk_tokens)
        return self._executor, wanted

    def _results(self, call: Call, jobs: list[Job]) -> Iterator[Generation]:
        texts: dict[Sequence, GrowingText] = {}
        while True:
            with self._lock:
                growth = call.take()
            if growth is None:
                return
            s, length, finish_reason = growth
            if s not in texts:
                continued = () if jobs[s.prompt_index].prompt.is_chat else s.prompt
                texts[s] = GrowingText(self._checkpoint.tokenizer, continued)
            shown = s.generated[: length - (finish_reason == "stop")]
            text = (texts.pop(s) if finish_reason else texts[s]).update(shown, bool(finish_reason))
            place = (s.prompt_index, s.sample_index)
            yield Generation(text, s.generated[:length], finish_reason, *place, len(s.prompt))
