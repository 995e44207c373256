"""Times one vLLM engine with dummy weights. The environment decides whether opforge is in it."""

import json
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from opforge._bench.model import SAMPLING, TIMED_ON_GPU, WARM, Work

MIXED, START = "mixed", "start"
_MIXED_REQUESTS, _MIXED_PROMPTS, _MIXED_ANSWERS = 256, (32, 2048), (16, 256)

Lengths = list[tuple[int, int]]
"""Of each request's prompt and answer."""


def _decoded_tokens(work: Work) -> int:
    return WARM + TIMED_ON_GPU + work.spare_steps


class _Engine:
    def __init__(self, options: dict[str, Any], works: list[Work]) -> None:
        import vllm

        mixed = _MIXED_PROMPTS[1] + _MIXED_ANSWERS[1]
        settings = {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "language_model_only": True,
            "enable_prefix_caching": any(work.shared_tokens for work in works),
            "gpu_memory_utilization": 0.96,
            "max_model_len": max([mixed] + [work.length + _decoded_tokens(work) for work in works]),
            "max_num_seqs": max([64] + [work.sequences for work in works]),
            "worker_extension_cls": "opforge._bench.vllm_worker.Extension",
        }
        self.llm, self.draw = vllm.LLM(**settings | options), random.Random(0)

    def _requests(self, lengths: Lengths, shared: int = 0) -> tuple[list[Any], list[Any]]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        tokens = range(self.llm.llm_engine.model_config.get_vocab_size())
        options = {"ignore_eos": True, "detokenize": False, "output_kind": RequestOutputKind.DELTA}
        prefix = self.draw.choices(tokens, k=shared)
        return (
            [
                {"prompt_token_ids": prefix + self.draw.choices(tokens, k=n - shared)}
                for n, _ in lengths
            ],
            [SamplingParams(max_tokens=n, **options, **SAMPLING) for _, n in lengths],
        )

    def seconds(self, lengths: Lengths, shared: int = 0) -> float:
        requests, start = self._requests(lengths, shared), time.perf_counter()
        self.llm.generate(*requests, use_tqdm=False)
        return time.perf_counter() - start

    def decode_rate(self, work: Work) -> float:
        """From a little after the last sequence has started, as for opforge's own engine."""
        engine, made, marks = self.llm.llm_engine, Counter[str](), []
        requests = self._requests([(work.length, _decoded_tokens(work))] * work.sequences)
        for i, request in enumerate(zip(*requests, strict=True)):
            engine.add_request(str(i), *request)
        while engine.has_unfinished_requests():
            for result in engine.step():
                made[result.request_id] += len(result.outputs[0].token_ids)
            if WARM <= made[str(work.sequences - 1)] <= WARM + TIMED_ON_GPU:
                marks.append((made.total(), time.perf_counter()))
        (before, start), (after, end) = marks[0], marks[-1]
        return (after - before) / (end - start)


def _figures(options: dict[str, Any], names: list[str]) -> Iterator[tuple[str, float]]:
    started, works = time.perf_counter(), [work for name in names if (work := Work.parse(name))]
    engine = _Engine(options, works)
    engine.seconds([(16, 1)])
    start = time.perf_counter() - started
    engine.llm.collective_rpc("randomize")
    for work in works:
        count, length, shared = work.sequences, work.length, work.shared_tokens
        engine.seconds([(length, 3)] * count, shared)
        if work.is_stepped:
            yield work.name, engine.decode_rate(work)
        else:
            lengths = [(length, work.new_tokens)] * count
            yield work.name, work.tokens / median(engine.seconds(lengths, shared) for _ in range(5))
    if MIXED in names:
        draw = engine.draw.randint
        mix = [(draw(*_MIXED_PROMPTS), draw(*_MIXED_ANSWERS)) for _ in range(_MIXED_REQUESTS)]
        # Stock vLLM compiles some kernels when it first meets their sizes.
        engine.seconds([(prompt, new // 16) for prompt, new in mix[:96]])
        yield MIXED, sum(new for _, new in mix) / engine.seconds(mix)
    yield START, start


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(json.dumps(dict(_figures(*json.loads(path.read_text())))))
