import torch
from torch import Tensor

from opforge._native import ops
from opforge._ops.tensors import result, results, rows

__all__ = ["apply_penalties", "ngram_drafts", "sample", "token_logprobs"]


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


def token_logprobs(
    logits: Tensor,
    token_ids: Tensor,
    *,
    top: int = 0,
    out: tuple[Tensor, Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The log-softmax of `logits` [num_rows, vocabulary] at `token_ids` [num_rows], or 0 for a
    negative id.

    Returns those, and the int64 ids of the `top` likeliest tokens with their log probabilities,
    each [num_rows, top]: best first, and ties to the lower token. Log probabilities are float32,
    and NaN for a row with NaN or `inf`.
    """
    chosen, top_ids, top_logprobs = results("token_logprobs", out, 3)
    shape = (*logits.shape[:1], min(max(top, 0), logits.shape[-1] if logits.ndim else 0))
    chosen = result(chosen, logits, shape[:-1], torch.float32)
    top_ids = result(top_ids, logits, shape, torch.int64)
    top_logprobs = result(top_logprobs, logits, shape, torch.float32)
    ops.token_logprobs(chosen, top_ids, top_logprobs, rows(logits), token_ids, top)
    return chosen, top_ids, top_logprobs


def apply_penalties(
    logits: Tensor,
    counts: Tensor,
    slots: Tensor,
    new_tokens: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    repetition: float | Tensor = 1.0,
    presence: float | Tensor = 0.0,
    frequency: float | Tensor = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """`logits` [num_rows, vocabulary] after a bias and three penalties, in that order. Each penalty
    is a number, or float32 [num_rows].

    Args:
        counts: float32 [num_slots, vocabulary]: how often each sequence has generated each token,
            or -1 for one that is only in its prompt.
        slots: [num_rows], each row's sequence. A negative one leaves the row as it is.
        new_tokens: [num_rows]. Each that is not negative is first counted, in place.
        bias: Like `counts`. It is added.
        repetition: Divides a seen token's logit, or multiplies a negative one.
        presence: Is taken from the logit of a token that has been generated.
        frequency: Likewise, once for each time.
    """
    out = result(out, logits)
    penalties = (*_either(repetition), *_either(presence), *_either(frequency))
    ops.apply_penalties(out, rows(logits), counts, slots, new_tokens, rows(bias), *penalties)
    return out


def ngram_drafts(
    history: Tensor,
    lengths: Tensor,
    count: int,
    *,
    slots: Tensor | None = None,
    longest: int = 8,
    out: Tensor | None = None,
) -> Tensor:
    """Guess each sequence's next tokens, as int64 [num_rows, count]: what followed the latest of
    the longest earlier matches of its last tokens. Guesses that reach the end of the text go round
    again. Padding, and a sequence whose last token is new, get -1.

    Args:
        history: [num_slots, width] token ids.
        lengths: [num_rows], how many of them each sequence has.
        slots: [num_rows], each sequence's row of `history`. By default its own number.
        longest: The most tokens that are matched, up to 64.
    """
    out = result(out, history, (*lengths.shape[:1], max(count, 0)), torch.int64)
    ops.ngram_drafts(out, history, lengths, count, slots, longest)
    return out
