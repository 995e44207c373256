"""Times one vLLM engine with dummy weights. The environment decides whether opforge is in it."""

import json
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch

from opforge._bench.model import SAMPLING, Work

MIXED, START = "mixed", "start"
_MIXED_REQUESTS, _MIXED_PROMPTS, _MIXED_ANSWERS = 256, (32, 2048), (16, 512)
_SHORT, _LONG = 40, 168  # New tokens. A rate of decode comes from the difference.


class Randomizer:
    """Mixed into vLLM's worker."""

    model_runner: Any

    def randomize(self) -> None:
        """As opforge draws its own. vLLM's are near zero, so all tokens take the same experts."""
        for name, parameter in self.model_runner.get_model().named_parameters():
            if "scale" in name:
                parameter.data.fill_(2**-12)
            elif parameter.ndim > 1:
                size = (
                    16 if "embed_tokens" in name else 0.02 * 2 ** (12 * (parameter.itemsize == 1))
                )
                for part in parameter.data.split(max(2**26 // parameter[0].numel(), 1)):
                    part.copy_(
                        torch.randn_like(part, dtype=torch.float32).mul_(size).clamp_(-448, 448)
                    )
            elif "norm" in name:
                parameter.data.fill_(1)


def _figures(options: dict[str, Any], names: list[str]) -> Iterator[tuple[str, float]]:
    started = time.perf_counter()
    import vllm

    works = {name: work for name in names if (work := Work.parse(name))}
    longest = max(
        [sum(x[1] for x in (_MIXED_PROMPTS, _MIXED_ANSWERS))]
        + [w.prompt_tokens + _LONG for w in works.values()]
    )
    llm = vllm.LLM(
        **options,
        load_format="dummy",
        skip_tokenizer_init=True,
        language_model_only=True,
        enable_prefix_caching=False,
        max_model_len=longest,
        max_num_seqs=max([64] + [work.sequences for work in works.values()]),
        worker_extension_cls="opforge._bench.vllm_engine.Randomizer",
    )
    draw, vocab_size = random.Random(0), llm.llm_engine.model_config.get_vocab_size()

    def seconds(lengths: list[tuple[int, int]]) -> float:
        prompts = [{"prompt_token_ids": draw.choices(range(vocab_size), k=n)} for n, _ in lengths]
        sampling = [
            vllm.SamplingParams(max_tokens=n, ignore_eos=True, detokenize=False, **SAMPLING)
            for _, n in lengths
        ]
        start = time.perf_counter()
        llm.generate(prompts, sampling, use_tqdm=False)
        return time.perf_counter() - start

    seconds([(16, 1)])
    yield START, time.perf_counter() - started
    llm.collective_rpc("randomize")
    for name, (phase, count, length) in works.items():
        seconds([(length, 2)] * count)
        if phase == "prefill":
            yield name, count * length / median(seconds([(length, 1)] * count) for _ in range(5))
        else:
            extra = (
                seconds([(length, _LONG)] * count) - seconds([(length, _SHORT)] * count)
                for _ in range(3)
            )
            yield name, count * (_LONG - _SHORT) / median(extra)
    if MIXED in names:
        mix = [
            (draw.randint(*_MIXED_PROMPTS), draw.randint(*_MIXED_ANSWERS))
            for _ in range(_MIXED_REQUESTS)
        ]
        yield MIXED, sum(new for _, new in mix) / seconds(mix)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(json.dumps(dict(_figures(*json.loads(path.read_text())))))
