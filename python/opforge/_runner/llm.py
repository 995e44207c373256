"""Offline generation from a checkpoint."""

import gc
import hashlib
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch

from opforge import _runtime
from opforge._fields import require_one_of
from opforge._models.layers import MOST_DRAFTS, Caching
from opforge._models.ranks import Ranks
from opforge._models.updates import NamedTensors, Updater
from opforge._runner import memory
from opforge._runner.call import Call
from opforge._runner.checkpoint import Checkpoint
from opforge._runner.engine import Engine
from opforge._runner.generation import Generation, Report
from opforge._runner.loading import Loading
from opforge._runner.memory import Memory
from opforge._runner.options import (
    Job,
    Options,
    Request,
    count_results,
    prepare,
    require_whole,
    settle,
)
from opforge._runner.prompts import Prompt
from opforge._runner.sequence import Sequence
from opforge._runner.text import GrowingText, StopStrings

if TYPE_CHECKING:
    from typing_extensions import Unpack

Prompts = Prompt | Request | Iterable[Prompt | Request]

DRAFT_TOKENS = {"mtp": 3, "ngram": MOST_DRAFTS}


def _as_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [items] if items and isinstance(items[0], Integral | Mapping) else items


def _seed_of(*numbers: int) -> int:
    digest = hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _most_drafts(speculate: str | None, draft_tokens: int | None) -> int | None:
    if speculate is None:
        if draft_tokens is not None:
            raise ValueError("draft_tokens must not be given without speculate")
        return None
    require_one_of("speculate", speculate, list(DRAFT_TOKENS))
    most = DRAFT_TOKENS[speculate] if draft_tokens is None else draft_tokens
    return require_whole("draft_tokens", most, 1, MOST_DRAFTS)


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
        prefix_cache: Keep the prefixes of prompts between calls, which may change rounding. Those
            of one call are always shared.
        batch_invariant: Give a sequence's logits the same bits, whatever the batch, the chunks and
            the cache, and whether a token is decoded or scored. So does the setting of that name.
        speculate: Draft tokens and verify several in a step: "mtp" with the checkpoint's
            multi-token-prediction head, or "ngram" by look-up in the sequence's own text. A draft
            is accepted only if it is what would have been drawn.
        draft_tokens: The most in a step, up to 7: by default 3 for "mtp" and 7 for "ngram". Fewer
            are taken whenever that is faster.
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
        prefix_cache: bool = False,
        batch_invariant: bool = False,
        speculate: str | None = None,
        draft_tokens: int | None = None,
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
        caching = Caching(cache_dtype, _most_drafts(speculate, draft_tokens), speculate)
        max_sequences = require_whole("max_sequences", max_sequences)
        usual = 8192 if self.device.type == "cuda" else 1024
        chunk_tokens = require_whole(
            "chunk_tokens", usual if chunk_tokens is None else chunk_tokens
        )
        limit = None if cache_bytes is None else require_whole("cache_bytes", cache_bytes)
        for name, flag in (("prefix_cache", prefix_cache), ("batch_invariant", batch_invariant)):
            if flag not in (True, False):
                raise ValueError(f"{name} must be True or False, got {flag!r:.60}")
        self._is_batch_invariant = batch_invariant
        self._ranks = Ranks.join(self.device) if distributed else Ranks(self.device)
        limits = (chunk_tokens, max_sequences)
        loading = Loading(self._checkpoint, self._ranks, self.dtype, caching, *limits)
        built, loader, self._memory, spare = loading.run(quantize, progress)
        engine = Engine(
            built, max_sequences, chunk_tokens, min(spare, limit or spare), prefix_cache
        )
        updater = Updater(loader, self._checkpoint.arch.config.tie_word_embeddings)
        self._open: tuple[Engine, Updater] | None = (engine, updater)
        self._lock = threading.RLock()

    @property
    def _parts(self) -> tuple[Engine, Updater]:
        if self._open is None:
            raise RuntimeError("this LLM has been closed")
        return self._open

    @property
    def memory(self) -> Memory:
        """The bytes of this rank's `weights`, its `caches` so far, and a step's `workspace`."""
        return (
            self._memory._replace(caches=self._open[0].cache_bytes)
            if self._open
            else Memory(0, 0, 0)
        )

    def close(self) -> None:
        """Give back the weights and the caches. A running stream makes way, as for any call."""
        with self._lock, memory.CAPTURE_LOCK:
            if self._open:
                self._open[0].make_way()
            self._open = None
            gc.collect()  # The loader and its jobs refer to each other.
            memory.release(self.device)

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(self, prompts: Prompts, **options: "Unpack[Options]") -> list[Generation]:
        """Continue one prompt or several, and return the results in order.

        Args:
            prompts: Each is text, a list of chat messages, or a list of token ids; or a
                `Request`, which has options of its own.
            max_new_tokens: By default the checkpoint's, or 256. The context ends a result too.
                0 only scores the prompt.
            temperature: With `top_k`, `top_p` and `min_p`, as for `sample`. By default the
                checkpoint's, or greedy if it does not sample and none of these is given.
            seed: Makes the draws repeatable. By default it comes from PyTorch's generator.
            samples: Results per prompt, up to 65,536, which share its work and its cache.
            stop_tokens: Token ids, in place of the checkpoint's.
            stop: A string or several. The text ends before the first match.
            logprobs: Report each new token's log probability, and those of so many likeliest
                tokens. They are the model's own, before any penalty, temperature or filter.
            prompt_logprobs: The same for the prompt.
            repetition_penalty: With `presence_penalty` and `frequency_penalty`, as for
                `apply_penalties`. By default the checkpoint's.
            logit_bias: Maps token ids to what is added to their logits.
            min_new_tokens: No stop token is drawn before so many others.
            chat: Whether text is a user's message, if there is a chat template. By default it is.
            template_options: For the chat template, such as `enable_thinking` or `tools`.
        """
        with self._lock:
            done = list(self._stream(self._jobs(prompts, options), is_streamed=False))
        return sorted(done, key=lambda result: (result.prompt_index, result.sample_index))

    def stream(self, prompts: Prompts, **options: "Unpack[Options]") -> Iterator[Generation]:
        """As `generate`, but yield each result so far whenever it has gained a token."""
        return self._stream(self._jobs(prompts, options))

    def update_weights(self, tensors: NamedTensors) -> None:
        """Replace some or all weights in place. A running stream makes way, as for any call.

        Args:
            tensors: A mapping or (name, tensor) pairs, named as in the checkpoint or in
                transformers' model. A wrong one is refused before anything changes.
        """
        with self._lock:
            engine, updater = self._parts
            checked = updater.whole(tensors)
            engine.make_way(forgets_prefixes=True)
            updater.write(checked)

    def _jobs(self, prompts: Prompts, options: Options) -> list[Job]:
        usual = settle(self._checkpoint, options)
        return [
            prepare(self._checkpoint, prompt, usual, f"prompt {index}")
            for index, prompt in enumerate(_as_list(prompts))
        ]

    def _stream(self, jobs: list[Job], is_streamed: bool = True) -> Iterator[Generation]:
        tokenizer = self._checkpoint.tokenizer

        def report_of(s: Sequence) -> Report:
            (_, is_chat), settings, _ = jobs[s.prompt_index]
            return Report(
                s, GrowingText(tokenizer, () if is_chat else s.prompt), StopStrings(settings.stop)
            )

        with self._lock:
            engine, _ = self._parts
            if count_results(jobs) == 0:
                return iter(())
            engine.set_batch_invariant(self._is_batch_invariant or _runtime.is_batch_invariant())
            return self._results(engine.start(self._sequences(jobs), report_of, is_streamed))

    def _sequences(self, jobs: list[Job]) -> list[Sequence]:
        fresh = 0
        if any(job.settings.seed is None for job in jobs):
            fresh = self._ranks.least(int(torch.randint(2**62, (), device="cpu")))
        sequences, rope = [], self._checkpoint.arch.rope
        drafts = self._parts[0].model.caching.drafts or 0
        for index, ((tokens, _), settings, has_own_seed) in enumerate(jobs):
            length = min(settings.max_new_tokens, max(rope.context - len(tokens), 0))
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
                    settings.penalties,
                    settings.logprobs,
                    settings.prompt_logprobs,
                    drafts,
                )
                for number in range(settings.samples)
            ]
        return sequences

    def _results(self, call: Call) -> Iterator[Generation]:
        while True:
            with self._lock:
                result = call.take()
            if result is None:
                return
            yield result
