"""Runs in an environment with vLLM: starts one engine, and plays the steps that a test saved."""

import pickle
import sys
from pathlib import Path

DRAFT_LOGITS = []


def load_weights(worker, path):
    import torch

    worker.model_runner.get_model().load_weights(torch.load(path).items())


def record_drafts(worker):
    """The engine is in this process."""
    head = worker.model_runner.drafter.model
    compute_logits = head.compute_logits

    def recording(hidden):
        logits = compute_logits(hidden)
        DRAFT_LOGITS.extend(logits.tolist())
        return logits

    head.compute_logits = recording


def play(options, steps):
    import vllm

    llm = vllm.LLM(**options)
    for step in steps:
        if "weights" in step:
            llm.collective_rpc(load_weights, args=(step["weights"],))
            llm.reset_prefix_cache()
        if step.get("reloads"):
            llm.collective_rpc("reload_weights")
            llm.reset_prefix_cache()
        if step.get("records_drafts"):
            llm.collective_rpc(record_drafts)
        sampling = vllm.SamplingParams(temperature=0, logprobs=0, **step["sampling"])
        results = llm.generate(step["prompts"], sampling, use_tqdm=False)
        for metric in llm.get_metrics() if "disable_log_stats" in options else ():
            if metric.name == "vllm:spec_decode_num_accepted_tokens":
                print("accepted", metric.value, "drafts")
        yield [
            {
                "prompt": list(result.prompt_token_ids),
                "cached": result.num_cached_tokens,
                "drafts": DRAFT_LOGITS,
                "tokens": list(output.token_ids),
                "logprobs": [
                    best[token].logprob
                    for token, best in zip(output.token_ids, output.logprobs, strict=True)
                ],
            }
            for result in results
            for output in result.outputs
        ]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_bytes(pickle.dumps(list(play(*pickle.loads(path.read_bytes())))))
