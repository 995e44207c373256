"""lm-evaluation-harness on opforge's engine. Importing this registers the model "opforge", and
`python -m opforge.lm_eval` is the harness's own command with that done."""

from collections.abc import Iterator
from itertools import islice
from operator import contains
from typing import Any

import lm_eval.models  # noqa: F401  The harness lists its own only while it knows no other.
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from opforge import LLM, Generation, Request
from opforge._runner.options import require_whole
from opforge._terminal import bar

__all__ = ["OpforgeLM"]

_CALL_TOKENS = 2**22  # A call's scores are held until it ends.

Pair = tuple[list[int], list[int]]
"""A context and its continuation."""


def _in_calls(pairs: list[Pair]) -> Iterator[list[Pair]]:
    call: list[Pair] = []
    tokens = 0
    for pair in pairs:
        call.append(pair)
        if (tokens := tokens + sum(map(len, pair))) >= _CALL_TOKENS:
            yield call
            call, tokens = [], 0
    yield call


@register_model("opforge")
class OpforgeLM(TemplateLM):
    """It tokenises and truncates as the harness's "hf" does.

    Args:
        pretrained: A folder, a hub name, or an `LLM`.
        max_length: By default the model's context.
        batch_size: With `max_batch_size`, without effect: the engine batches up to `max_sequences`.
        options: Those of `LLM`.
    """

    def __init__(
        self,
        pretrained: str | LLM,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if isinstance(pretrained, LLM) and options:
            raise ValueError(f"an LLM that is loaded already takes no {', '.join(options)}")
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        self.tokenizer, context = (
            self.llm._checkpoint.tokenizer,
            self.llm._checkpoint.arch.rope.context,
        )
        if self.tokenizer is None:
            raise ValueError("the harness needs a tokenizer, which the checkpoint lacks")
        self.max_length = require_whole("max_length", max_length or context, 1, context)
        self.max_gen_toks, self._adds_bos = max_gen_toks, add_bos_token
        self._template_options = chat_template_args or {}

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        start = self.tokenizer.bos_token_id
        return self.eot_token_id if start is None else int(start)

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        controls = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        return str(
            self.tokenizer.apply_chat_template(
                chat_history, tokenize=False, **controls, **self._template_options
            )
        )

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            has_start = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = not has_start and self._adds_bos is not False
        return list(
            self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)
        )

    def _run(self, requests: list[Request], is_quiet: bool) -> list[Generation]:
        done = {}
        with bar() as shown:
            task = shown.add_task("Running", total=len(requests), visible=not is_quiet)
            for result in self.llm._stream(self.llm._jobs(requests, {}), is_streamed=False):
                done[result.prompt_index] = result
                shown.advance(task)
        return [done[index] for index in range(len(requests))]

    def _score(self, pairs: list[Pair], is_quiet: bool) -> Iterator[tuple[float, bool]]:
        """Each continuation's log probability, and whether it is the greedy one."""
        if (longest := max((len(answer) for _, answer in pairs), default=0)) > self.max_length:
            raise ValueError(
                f"a continuation has {longest} tokens, over max_length={self.max_length}"
            )
        for call in _in_calls(pairs):
            prompts = ((context + answer)[-self.max_length - 1 :] for context, answer in call)
            results = self._run(
                [Request(p, max_new_tokens=0, prompt_logprobs=1) for p in prompts], is_quiet
            )
            for (_, answer), result in zip(call, results, strict=True):
                first = result.prompt_tokens - len(answer)
                logprobs: Any = result.prompt_logprobs
                tops: Any = result.prompt_top_logprobs
                yield sum(logprobs[first:]), all(map(contains, tops[first:], answer))

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        scores = list(
            self._score([(context, answer) for _, context, answer in requests], disable_tqdm)
        )
        for (texts, *_), score in zip(requests, scores, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, score)
        return scores

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def windows_of(text: str) -> list[Pair]:
            rolling = get_rolling_token_windows(
                self.tok_encode(text), self.prefix_token_id, self.max_length, 1
            )
            return list(map(make_disjoint_window, rolling))

        windows = [windows_of(request.args[0]) for request in requests]
        scores = self._score([window for own in windows for window in own], disable_tqdm)
        totals = [sum(logprob for logprob, _ in islice(scores, len(own))) for own in windows]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def _request(self, context: str, given: dict[str, Any]) -> Request:
        options = dict(normalize_gen_kwargs(given, self.max_gen_toks))
        length = require_whole("max_gen_toks", options.pop("max_gen_toks"), 1, self.max_length - 1)
        options.setdefault("temperature", 1.0)
        options["temperature"] *= bool(options.pop("do_sample"))
        stops = [stop for stop in options.pop("until") if stop]
        prompt = self.tok_encode(context)[length - self.max_length :] or [self.prefix_token_id]
        return Request(prompt, max_new_tokens=length, stop=stops, **options)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        results = self._run([self._request(*request.args) for request in requests], disable_tqdm)
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, result.text)
        return [result.text for result in results]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
