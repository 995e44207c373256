import torch
from torch import Tensor

from opforge._native import ops
from opforge._ops.tensors import result, rows

__all__ = ["sample"]


def _either(option: float | Tensor) -> tuple[float, Tensor | None]:
    return (0, option) if isinstance(option, Tensor) else (option, None)


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    seeds: Tensor | None = None,
    steps: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Draw one int64 token from each row of `logits` [num_rows, vocabulary].

    Each option is a number, or a [num_rows] tensor of float32 or, for `top_k`, of integers. The
    filters apply in order, each to what the one before has left. Ties rank the lower token first,
    NaN counts as `-inf`, and a row with nothing else gives token 0.

    Args:
        temperature: Divides the logits. 0 takes the best token.
        top_k: Keep exactly so many tokens. 0 or less keeps all.
        top_p: Keep the fewest of the best tokens whose probability reaches this.
        min_p: Keep tokens that are at least this share as likely as the best.
        seeds: int64 [num_rows]. A draw depends only on its row's logits, options, seed and step.
            By default PyTorch's generator makes new ones, also on each replay of a CUDA graph.
        steps: int64 [num_rows], by default zeros. Count them up to draw afresh with the same seeds.
    """
    out = result(out, logits, logits.shape[:1], torch.int64)
    if seeds is None:
        seeds = torch.randint(2**63 - 1, logits.shape[:1], device=logits.device)
    options = (*_either(temperature), *_either(top_k), *_either(top_p), *_either(min_p))
    ops.sample(out, rows(logits), seeds, steps, *options)
    return out
