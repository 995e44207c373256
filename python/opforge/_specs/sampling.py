"""`sample`, whose reference sorts whole rows."""

from typing import Any

import torch
from torch import Tensor

from opforge._checks.compare import Expected, Results
from opforge._checks.samples import Arguments, Samples
from opforge._checks.spec import Case, Row, Spec, eager

_WORD = 2**32 - 1


# Float32 may decide either way where a mass or a score is this close to the deciding value.
_TOO_CLOSE = 1e-5


Option = float | Tensor


def _sample_inputs(
    s: Samples,
    num_rows: int,
    vocabulary: int,
    per_row: bool = False,
    fp32: bool = False,
    **options: Any,
) -> Arguments:
    def one_of(*values: float) -> Tensor:
        return torch.tensor(values, device=s.device)[s.integers(len(values), num_rows)]

    if per_row:
        options["temperature"] = one_of(0.0, 0.3, 1.0, 1.0, 4.0)
        options["top_k"] = one_of(0, 0, 0, 2, 20, 300)
        options["top_p"] = one_of(1.0, 0.95, 0.3)
        options["min_p"] = one_of(0.0, 0.0, 0.05)
        options["steps"] = s.integers(1000, num_rows)
    dtype = torch.float32 if fp32 else None
    logits = s.normal(num_rows, vocabulary, dtype=dtype)
    return {"logits": logits, "seeds": s.integers(2**31, num_rows), **options}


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


def _eager_sample(logits: Tensor, seeds: Tensor, top_p: float, top_k: int = 0) -> Tensor:
    best, tokens = logits.topk(top_k) if top_k else logits.sort(descending=True)
    shares = best.softmax(-1, dtype=torch.float32)
    shares = shares.masked_fill(shares.cumsum(-1) - shares >= top_p, 0)
    drawn = (shares / torch.empty_like(shares).exponential_()).argmax(-1, keepdim=True)
    return tokens.gather(-1, drawn)[:, 0]


def sample_row(num_rows: int, name: str = "", **options: object) -> Row:
    case = Case(num_rows, 248320, fp32=True, **(options or {"top_k": 20, "top_p": 0.95}))
    return Row(f"sample/{num_rows}{name}", "sample", case)


SPECS = [
    Spec(
        "sample",
        inputs=_sample_inputs,
        reference=sample,
        cases=[
            Case(6, 300, per_row=True),
            Case(60, 5001, per_row=True),
            Case(9, 1, top_p=0.5),
            Case(3, 150000, top_k=700, top_p=0.9),
            Case(2, 270000, top_k=2000, top_p=0.9, temperature=0.7),
        ],
        peers=eager(_eager_sample),
        cpu_rows=[sample_row(1), sample_row(8, "/nucleus", top_p=0.95)],
        gpu_rows=[
            sample_row(1),
            sample_row(64),
            sample_row(1, "/nucleus", top_p=0.95),
            sample_row(64, "/nucleus", top_p=0.95),
        ],
    ),
]
