"""A model's perplexity on the start of Newton's Opticks (1730), which is in the public domain."""

from pathlib import Path

import torch

from opforge._models.layers import BLOCK_SIZE
from opforge._runner.executor import Executor
from opforge._runner.memory import Capacity
from opforge._runner.scheduler import Chunk, Draw, Plan, Sequence

TEXT = Path(__file__).with_name("opticks.txt")


@torch.inference_mode()
def perplexity(llm, window=512):
    """Over windows that do not overlap, as prefill."""
    tokens = llm._checkpoint.tokenizer.encode(TEXT.read_text(encoding="utf-8"), verbose=False)
    blocks = window // BLOCK_SIZE
    executor, losses = Executor(llm._model, Capacity(window, blocks, blocks), window), []
    for first in range(0, len(tokens) - window, window):
        ids = tokens[first : first + window + 1]
        sequence = Sequence(0, 0, ids, 1, 0, slot=0, blocks=list(range(blocks)))
        chunk = Chunk(sequence, range(window), range(window), ids[:-1], -1)
        executor.launch(Plan([sequence], [chunk], [Draw(sequence, i, 0) for i in range(window)]))()
        wanted = torch.tensor(ids[1:], device=llm.device)
        losses.append(torch.nn.functional.cross_entropy(executor.logits.float(), wanted))
    return float(torch.stack(losses).mean().exp())
