"""One rank of test_runner.py's runs under torchrun. It saves what each checkpoint gives it."""

import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import opforge
from opforge._runner.pace import Pace
from tiny_models import generate_with_logits, load, prompts_of


def work(llm):
    options = {"max_new_tokens": 4, "samples": 2, "temperature": 0.5, "seed": 0}
    return generate_with_logits(llm, prompts_of(70, 1, 9), **options)


if __name__ == "__main__":
    root, device = Path(sys.argv[1]), sys.argv[2]
    if device != "cpu":
        dist.init_process_group("gloo")
    for folder in sorted(path for path in root.iterdir() if path.is_dir()):
        llm = opforge.LLM(folder, device=device, chunk_tokens=50, progress=False)
        results, logits = work(llm)
        torch.manual_seed(dist.get_rank())
        unseeded = llm.generate([1], temperature=1.0, max_new_tokens=3)[0].token_ids
        record = ([result.token_ids for result in results], logits, llm.memory.weights, unseeded)
        torch.save(record, root / f"{folder.name}.{dist.get_rank()}.pt")
    with opforge.override(batch_invariant=True):
        prompts = prompts_of(9, 40, 1)
        (_, [alone]), (_, batched) = (
            generate_with_logits(llm, some, max_new_tokens=2) for some in (prompts[:1], prompts)
        )
    assert torch.equal(alone, batched[0])
    options = {"max_new_tokens": 20, "temperature": 4.0, "seed": 0, "stop_tokens": ()}
    with mock.patch.object(Pace, "choose", return_value=3):
        plain, fast = (
            load(root / "qwen3_5_text", device, speculate=kind).generate(prompts[0], **options)[0]
            for kind in (None, "mtp")
        )
    assert fast.token_ids == plain.token_ids
    assert fast.accepted_tokens > 0
    dist.destroy_process_group()
