"""`opforge generate`."""

import argparse
import json
import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TextIO, cast

from opforge._models.ranks import Ranks, end_group
from opforge._runner.checkpoint import Checkpoint
from opforge._runner.generation import Generation
from opforge._runner.llm import DRAFT_TOKENS, LLM
from opforge._runner.options import Job, Options, Request, count_results, prepare, settle
from opforge._runner.prompt_file import Entry, read_bytes, read_prompts
from opforge._runtime import DTYPES, choose_device
from opforge._terminal import bar, harmless


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a hub name")
    add("prompt", metavar="PROMPT", nargs="?", help="its continuation is streamed")
    add("--prompts", metavar="FILE", help="plain lines, JSON Lines or JSON; - for standard input")
    add("--output", metavar="FILE", type=Path, help="a new file for the results, as JSON Lines")
    add("--max-new-tokens", type=int, metavar="N", help="default: the checkpoint's, or 256")
    for name, kind in (("temperature", float), ("top-k", int), ("top-p", float), ("min-p", float)):
        add(f"--{name}", type=kind, metavar="X", help="default: the checkpoint's")
    add("--seed", type=int, metavar="N", help="make the draws repeatable")
    add("--samples", type=int, metavar="N", help="results per prompt, up to 65,536")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--logprobs", type=int, metavar="N", help="report log probabilities, with the N likeliest")
    add("--prompt-logprobs", type=int, metavar="N", help="the same for the prompt")
    for name in ("repetition", "presence", "frequency"):
        add(f"--{name}-penalty", type=float, metavar="X", help="default: the checkpoint's")
    add("--logit-bias", metavar="JSON", help="an object that maps token ids to numbers")
    add("--min-new-tokens", type=int, metavar="N", help="before any stop token")
    add("--raw", dest="chat", action="store_false", help="continue text without the chat template")
    add("--template-options", metavar="JSON", help="an object, for the chat template")
    add("--no-thinking", action="store_true", help="set the template's enable_thinking to false")
    add("--dtype", choices=["auto", *DTYPES], default="auto", help="default: the checkpoint's")
    add("--quantize", choices=["fp8"], help="quantise the weights as they load")
    add("--kv-cache", choices=["auto", "fp8"], default="auto", help="default: as --dtype")
    add("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")
    add("--max-sequences", type=int, default=64, metavar="N", help="at once; default: 64")
    add("--prefix-cache", action="store_true", help="keep prefixes for as long as there is room")
    add("--batch-invariant", action="store_true", help="results that do not depend on the batch")
    add("--speculate", choices=list(DRAFT_TOKENS), help="verify several drafted tokens in a step")
    add("--draft-tokens", type=int, metavar="N", help="the most drafts in a step, up to 7")
    # These were enough before other flags began the same way.
    keep = partial(add, help=argparse.SUPPRESS, default=argparse.SUPPRESS)
    keep("--te", "--tem", "--temp", dest="temperature", type=float)
    keep("--mi", "--min", "--min-", dest="min_p", type=float)
    keep("--p", "--pr", "--pro", "--prom", "--promp", "--prompt", dest="prompts")
    keep("--r", dest="chat", action="store_false")


def _check_output(path: Path) -> None:
    if path.is_file() and path.stat().st_size > 0:
        raise ValueError(f"--output must not replace what is in {str(path)!r}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"--output must be a file that can be written, got {str(path)!r}")


def _print_text(results: Iterator[Generation], has_text: bool) -> None:
    printed = 0
    for result in results:
        text = result.text if has_text else " ".join(map(str, result.token_ids))
        print(harmless(text[printed:]), end="\n" if result.finish_reason else "", flush=True)
        printed = len(text)


def _write_lines(
    results: Iterator[Generation], entries: list[Entry], total: int, file: TextIO
) -> None:
    with bar() as shown:
        task = shown.add_task("Generating", total=total, visible=not file.isatty())
        for result in (result for result in results if result.finish_reason):
            fields = {name: value for name, value in vars(result).items() if value is not None}
            record = {**entries[result.prompt_index].labels, **fields}
            print(json.dumps(record), file=file, flush=True)
            shown.advance(task)


def _timed(results: Iterator[Generation]) -> Iterator[Generation]:
    start = first = time.perf_counter()
    prompt_tokens = new_tokens = 0
    for result in results:
        if new_tokens == 0:
            first = time.perf_counter()
        new_tokens += bool(result.token_ids)
        if result.sample_index == 0 and len(result.token_ids) <= 1:
            prompt_tokens += result.prompt_tokens
        yield result
    end = time.perf_counter()
    rate = f", then {(new_tokens - 1) / (end - first):,.1f} tokens/s" if new_tokens > 1 else ""
    print(
        f"{prompt_tokens:,} prompt tokens and {new_tokens:,} new in {end - start:.2f} s: "
        f"the first after {first - start:.2f} s{rate}",
        file=sys.stderr,
    )


def _json_object(flag: str, text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError(f"{flag} must be a JSON object, got {text!r}")
    return value


def _options_of(args: argparse.Namespace) -> Options:
    options = {name: value for name, value in vars(args).items() if name in Options.__annotations__}
    options["logit_bias"] = _json_object("--logit-bias", args.logit_bias)
    options["template_options"] = _json_object("--template-options", args.template_options)
    if args.no_thinking:
        options["template_options"]["enable_thinking"] = False
    return cast(Options, options)


def _prepare(
    checkpoint: Checkpoint, entries: list[Entry], options: Options, file: str
) -> list[Job]:
    usual, jobs = settle(checkpoint, options), []
    for prompt, labels, own in entries:
        name = "{}, {} {},".format(file, *next(iter(labels.items()))) if labels else "the prompt"
        jobs.append(prepare(checkpoint, Request(prompt, **own), usual, name))
    return jobs


def generate(args: argparse.Namespace) -> int:
    if (args.prompt is None) == (args.prompts is None):
        raise ValueError("give either a PROMPT or --prompts FILE")
    options, device = _options_of(args), choose_device(args.device)
    ranks = Ranks.join(device)
    if ranks.rank > 0:
        warnings.filterwarnings("ignore", "opforge: ")
    elif args.output:
        _check_output(args.output)
    entries = [Entry(args.prompt, {}, {})]
    if args.prompts is not None:  # A pipe can be read only once.
        entries = read_prompts(args.prompts, ranks.from_first(lambda: read_bytes(args.prompts)))
    checkpoint = Checkpoint.open(args.model)
    jobs = _prepare(checkpoint, entries, options, args.prompts)
    total, is_scored = count_results(jobs), (args.logprobs, args.prompt_logprobs) != (None, None)

    with ExitStack() as stack:
        llm = LLM(
            checkpoint,
            device=device,
            dtype=args.dtype,
            quantize=args.quantize,
            kv_cache=args.kv_cache,
            max_sequences=args.max_sequences,
            prefix_cache=args.prefix_cache,
            batch_invariant=args.batch_invariant,
            speculate=args.speculate,
            draft_tokens=args.draft_tokens,
        )
        results = llm._stream(jobs)
        if ranks.rank > 0:
            for _ in results:
                pass
        elif args.prompts is None and args.output is None and total == 1 and not is_scored:
            _print_text(_timed(results), checkpoint.tokenizer is not None)
        else:
            file = stack.enter_context(args.output.open("a")) if args.output else sys.stdout
            _write_lines(_timed(results), entries, total, file)
    del llm, results  # With their graphs.
    end_group()
    return 0
