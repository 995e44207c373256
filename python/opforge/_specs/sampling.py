"""What follows the logits. The references sort whole rows."""

import math
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from opforge._checks.compare import F32, Expected, Results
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


def _token_logprobs_inputs(
    s: Samples, num_rows: int, vocabulary: int, top: int = 0, masked: bool = False
) -> Arguments:
    logits = s.normal(num_rows, vocabulary, deviation=3)
    if masked:  # The second row has fewer finite logits than are asked for, and the third none.
        logits[1:2, : -top // 2], logits[2:3] = -math.inf, -math.inf
    return {"logits": logits, "token_ids": s.integers(vocabulary, num_rows), "top": top}


def token_logprobs(logits: Tensor, token_ids: Tensor, top: int = 0) -> Results:
    x = logits.double()
    ids = x.nan_to_num(-math.inf, math.inf, -math.inf).argsort(descending=True, stable=True)[
        :, :top
    ]
    is_token = (token_ids >= 0) & (token_ids < x.shape[1])
    everywhere = x.log_softmax(1).masked_fill(x.isneginf().all(1, keepdim=True), -math.inf)
    chosen = everywhere.gather(1, (token_ids.long() * is_token)[:, None])[:, 0].where(is_token, 0)
    first, best = (
        Expected(y, F32 * (32 + 4 * y.abs().nan_to_num(posinf=0)))
        for y in (chosen, everywhere.gather(1, ids))
    )
    return [first, Expected(ids), best]


def _eager_token_logprobs(logits: Tensor, token_ids: Tensor, top: int) -> list[Tensor]:
    everywhere = logits.log_softmax(1, dtype=torch.float32)
    values, ids = everywhere.topk(top)
    return [everywhere.gather(1, token_ids[:, None])[:, 0], ids, values]


def _apply_penalties_inputs(
    s: Samples, num_rows: int, vocabulary: int, plain: bool = False
) -> Arguments:
    floats = partial(s.normal, dtype=torch.float32)
    arguments = {
        "logits": s.normal(num_rows, vocabulary, deviation=3),
        "counts": floats(num_rows + 2, vocabulary).round().clamp(min=-1) + 0,
        "slots": s.distinct(num_rows + 2, num_rows),
    }
    if plain:
        return {**arguments, "repetition": 1.3, "presence": 0.5, "frequency": -0.2}
    return {
        **arguments,
        "new_tokens": s.integers(vocabulary, num_rows),
        "bias": floats(num_rows + 2, vocabulary),
        "repetition": floats(num_rows).exp(),
        "presence": floats(num_rows),
        "frequency": floats(num_rows),
    }


def apply_penalties(
    logits: Tensor,
    counts: Tensor,
    slots: Tensor,
    new_tokens: Tensor | None = None,
    bias: Tensor | None = None,
    **penalties: Any,
) -> Results:
    repetition, presence, frequency = (
        torch.as_tensor(penalties.get(name, neutral), device=logits.device).double().reshape(-1, 1)
        for name, neutral in (("repetition", 1), ("presence", 0), ("frequency", 0))
    )
    counts, has_slot = counts.clone(), (slots >= 0) & (slots < len(counts))
    if new_tokens is not None:
        is_new = has_slot & (new_tokens >= 0) & (new_tokens < counts.shape[1])
        at = (slots[is_new].long(), new_tokens[is_new].long())
        counts[at] = counts[at].clamp(min=0) + 1
    own, x = slots.long() * has_slot, logits.double()
    x, seen = x if bias is None else x + bias[own], counts[own]
    x = (x / repetition).where(x > 0, x * repetition).where(seen != 0, x)
    terms = torch.stack((x, -presence * (seen > 0), -frequency * seen.clamp(min=0)))
    out = terms.sum(0).where(has_slot[:, None], logits.double())
    return [Expected(out, 4 * F32 * terms.abs().sum(0).nan_to_num(posinf=0)), Expected(counts)]


def _eager_apply_penalties(
    logits: Tensor,
    counts: Tensor,
    slots: Tensor,
    repetition: float,
    presence: float,
    frequency: float,
) -> list[Tensor]:
    seen, x = counts[slots], logits.float()
    x = (x / repetition).where(x > 0, x * repetition).where(seen != 0, x)
    return [(x - presence * (seen > 0) - frequency * seen.clamp(min=0)).to(logits.dtype), counts]


def _ngram_drafts_inputs(
    s: Samples, num_rows: int, width: int, vocabulary: int, plain: bool = False, **options: Any
) -> Arguments:
    arguments = {"history": s.integers(vocabulary, num_rows + 2, width), "count": 3, **options}
    if plain:
        return {**arguments, "lengths": torch.full((num_rows,), width, device=s.device)}
    lengths, slots = s.integers(width + 1, num_rows), s.distinct(num_rows + 2, num_rows)
    return {**arguments, "lengths": lengths, "slots": slots}


def ngram_drafts(
    history: Tensor, lengths: Tensor, count: int, slots: Tensor | None = None, longest: int = 8
) -> Results:
    rows, texts = [], history.tolist()
    chosen = range(len(lengths)) if slots is None else slots.tolist()
    for slot, length in zip(chosen, lengths.tolist(), strict=True):
        is_real = 0 <= slot < len(texts) and 0 <= length <= history.shape[1]
        text = texts[slot][:length] if is_real else []
        ends = (
            end
            for size in range(longest, 0, -1)
            for end in range(len(text) - 1, size - 1, -1)
            if text[end - size : end] == text[-size:]
        )
        rows.append(list(islice(cycle(text[next(ends, len(text)) :] or [-1]), count)))
    return [Expected(history.new_tensor(rows, dtype=torch.int64).view(len(rows), count))]


def _eager_ngram_drafts(history: Tensor, lengths: Tensor, count: int, longest: int = 8) -> Tensor:
    texts, width = history[: len(lengths)], history.shape[1]
    windows = torch.nn.functional.pad(texts, (longest - 1, 0), value=-1).unfold(1, longest, 1)
    sizes = (windows[:, :-1] == windows[:, -1:]).flip(2).cumprod(2).sum(2)
    best = (sizes * width + torch.arange(1, width, device=texts.device)).amax(1, keepdim=True)
    end = best % width
    drafts = texts.gather(1, end + torch.arange(count, device=texts.device) % (width - end))
    return drafts.where(best >= width, -1)


SPECS = [
    Spec(
        "ngram_drafts",
        inputs=_ngram_drafts_inputs,
        reference=ngram_drafts,
        cases=[
            Case(6, 40, 4),
            Case(9, 12, 9, count=20, longest=1),
            Case(3, 5000, 2, plain=True, longest=64),
            Case(4, 9000, 3000),
        ],
        peers=eager(_eager_ngram_drafts),
        cpu_rows=[Case(16, 8192, 1000, plain=True)],
        gpu_rows=[Case(1, 8192, 1000, plain=True), Case(64, 8192, 1000, plain=True)],
    ),
    Spec(
        "token_logprobs",
        inputs=_token_logprobs_inputs,
        reference=token_logprobs,
        cases=[
            Case(6, 70, top=5),
            Case(3, 1025, top=1025),
            Case(4, 3000, top=9, masked=True),
            Case(2, 70000, top=20),
            Case(5, 1, top=0),
        ],
        peers=eager(_eager_token_logprobs),
        cpu_rows=[Case(16, 248320)],
        gpu_rows=[Case(1, 248320), Case(256, 248320)],
    ),
    Spec(
        "apply_penalties",
        inputs=_apply_penalties_inputs,
        reference=apply_penalties,
        cases=[Case(6, 64), Case(3, 102, plain=True), Case(2, 40001)],
        peers=eager(_eager_apply_penalties),
        cpu_rows=[Case(16, 248320, plain=True)],
        gpu_rows=[Case(64, 248320, plain=True)],
        changes=("counts",),
        bytes_moved=lambda a, _: a["logits"].numel() * (4 + 2 * a["logits"].itemsize),
    ),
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
