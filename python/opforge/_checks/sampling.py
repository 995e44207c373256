"""The float64 reference of `sample`, by a full sort."""

import torch
from torch import Tensor

from opforge._checks.compare import Expected, Results

_WORD = 2**32 - 1

# Float32 may decide either way where a mass or a score is this close to the deciding value.
_TOO_CLOSE = 1e-5

Option = float | Tensor


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16


def _noise(seeds: Tensor, steps: Tensor, tokens: Tensor) -> Tensor:
    first = second = torch.zeros_like(seeds)
    for word in (seeds, seeds >> 32, steps, steps >> 32):
        first = _mix(first + word) ^ second
        second = _mix(second + 0x9E3779B9) + first & _WORD
    uniform = (_mix(_mix(tokens ^ first) + second).double() + 0.5) / 2**32
    return -(-(-uniform).log1p()).log()


def _per_row(option: Option, logits: Tensor) -> Tensor:
    dtype = torch.float32 if isinstance(option, float) else None
    return torch.as_tensor(option, dtype=dtype, device=logits.device).double().reshape(-1, 1)


def log_weights(
    logits: Tensor,
    temperature: Option = 1.0,
    top_k: Option = 0,
    top_p: Option = 1.0,
    min_p: Option = 0.0,
    leeway: float = 0.0,
) -> Tensor:
    """Of each token beside its row's best, and `-inf` for those that the filters drop."""
    temperature, top_k, top_p, min_p = (
        _per_row(option, logits) for option in (temperature, top_k, top_p, min_p)
    )
    tamed = logits.float().nan_to_num(nan=-torch.inf, neginf=-torch.inf).double()
    ordered, tokens = tamed.sort(descending=True, stable=True)
    place = torch.arange(logits.shape[1], device=logits.device)
    logs = (ordered - ordered[:, :1]) / temperature
    kept = (temperature > 0) & (ordered > -torch.inf) & ((place < top_k) | (top_k <= 0))
    weights = logs.exp().where(kept, 0)
    better = weights.cumsum(1) - weights
    kept &= (top_p >= 1) | (better < (top_p + leeway) * weights.sum(1, keepdim=True))
    kept &= logs >= min_p.log() * (1 + leeway)
    logs = logs.where(kept, -torch.inf).where(place > 0, 0)
    return torch.empty_like(logs).scatter_(1, tokens, logs)


def sample(
    logits: Tensor, seeds: Tensor, steps: Tensor | None = None, **options: Option
) -> Results:
    vocabulary = logits.shape[1]
    steps = torch.zeros_like(seeds) if steps is None else steps
    tokens = torch.arange(vocabulary, device=logits.device)
    noise = _noise(seeds.long()[:, None], steps.long()[:, None], tokens)
    narrow, wide = (
        log_weights(logits, **options, leeway=leeway) + noise
        for leeway in (-_TOO_CLOSE, _TOO_CLOSE)
    )
    lead, drawn = narrow.max(1)
    is_open = (wide > lead[:, None] - _TOO_CLOSE).sum(1) > 1
    return [Expected(drawn.double(), is_open * float(vocabulary))]
