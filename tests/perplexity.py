"""A model's perplexity on the start of Newton's Opticks (1730), which is in the public domain."""

import math
from pathlib import Path
from statistics import fmean

TEXT = Path(__file__).with_name("opticks.txt")


def perplexity(llm, window=512):
    """Over windows that do not overlap, as prefill."""
    tokens = llm._checkpoint.tokenizer.encode(TEXT.read_text(encoding="utf-8"), verbose=False)
    windows = [
        tokens[first : first + window + 1] for first in range(0, len(tokens) - window, window)
    ]
    results = llm.generate(windows, max_new_tokens=0, prompt_logprobs=0)
    return math.exp(-fmean(x for result in results for x in result.prompt_logprobs[1:]))
