"""Log probabilities, penalties, stop strings and requests, with transformers as the oracle."""

import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opforge import Request
from opforge._runner.text import StopStrings
from tiny_models import edit, load, prompts_of, saved
from tiny_tokenizers import byte_tokenizer

HYBRID = "qwen3_5_moe_text"


@torch.no_grad()
def assert_scored(model, tokens, logprobs, tops, count):
    """They are of the last tokens."""
    wanted = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    wanted = wanted[len(wanted) - len(logprobs) :]
    rows = zip(wanted, tokens[len(tokens) - len(logprobs) :], logprobs, tops, strict=True)
    for row, token, logprob, top in rows:
        assert logprob == pytest.approx(float(row[token]), abs=1e-3)
        assert list(top.values()) == pytest.approx(row.topk(count).values.tolist(), abs=1e-3)
        assert list(top.values()) == pytest.approx(row[list(top)].tolist(), abs=1e-3)


@pytest.mark.parametrize("family", ["mistral", HYBRID])
def test_log_probabilities_are_the_models_own(family, best, tmp_path):
    model, prompts = saved(tmp_path, family), prompts_of(150, 1, 9, 70)
    prompts += [prompts[0][:140], prompts[0][:128] + prompts[2]]
    counts = [3, 0, 5, None, 3, 3]
    requests = [
        Request(p, logprobs=n, prompt_logprobs=n) for p, n in zip(prompts, counts, strict=True)
    ]
    options = {"temperature": 0.6, "top_k": 9, "repetition_penalty": 1.3, "samples": 2, "seed": 0}
    results = load(tmp_path, best, chunk_tokens=50).generate(
        requests, max_new_tokens=5, stop_tokens=(), **options
    )
    for r in results:
        prompt, count = prompts[r.prompt_index], counts[r.prompt_index]
        if count is None:
            assert (
                r.logprobs is r.top_logprobs is r.prompt_logprobs is r.prompt_top_logprobs is None
            )
            continue
        assert (len(r.logprobs), len(r.prompt_logprobs)) == (5, len(prompt))
        assert r.prompt_logprobs[0] is r.prompt_top_logprobs[0] is None
        assert_scored(model, prompt + r.token_ids, r.logprobs, r.top_logprobs, count)
        assert_scored(model, prompt, r.prompt_logprobs[1:], r.prompt_top_logprobs[1:], count)
    assert [r.cached_tokens for r in results[-4::2]] == [128, 64]


def test_scoring_alone_may_fill_the_context(best, tmp_path):
    model, prompts = saved(tmp_path, "llama", max_position_embeddings=64), prompts_of(65, 1)
    whole, one = load(tmp_path, best).generate(
        prompts, max_new_tokens=0, prompt_logprobs=1, logprobs=1
    )
    assert (whole.token_ids, whole.logprobs, whole.finish_reason) == ([], [], "length")
    assert_scored(model, prompts[0], whole.prompt_logprobs[1:], whole.prompt_top_logprobs[1:], 1)
    assert one.prompt_logprobs == [None]


def test_a_nan_in_a_score_is_an_error(tmp_path):
    saved(tmp_path, "llama")
    llm = load(tmp_path)
    llm.update_weights({"model.norm.weight": torch.full((64,), math.nan)})
    with pytest.raises(ValueError, match="the logits for token 1 of prompt 0 are not finite"):
        llm.generate([1, 2, 3], max_new_tokens=0, prompt_logprobs=0)


@pytest.mark.gpu
def test_scoring_takes_little_memory(tmp_path):
    saved(tmp_path, "llama", vocab_size=248320, max_position_embeddings=2**16)
    llm, prompt, peaks = load(tmp_path, "cuda", dtype="bfloat16"), prompts_of(32768), []
    for options in ({}, {"prompt_logprobs": 5}):
        torch.cuda.reset_peak_memory_stats()
        llm.generate(prompt, max_new_tokens=1, **options)
        peaks.append(torch.cuda.max_memory_allocated())
    assert 0 < peaks[1] - peaks[0] < min(llm.memory.workspace, 1e9)


def test_the_repetition_penalty_and_least_length_are_transformers(best, tmp_path):
    model, prompts = saved(tmp_path, "llama", eos_token_id=None), prompts_of(40, 3, 90)
    stops = [result.token_ids[1] for result in load(tmp_path).generate(prompts, max_new_tokens=2)]
    options = {"repetition_penalty": 1.4, "min_new_tokens": 6, "max_new_tokens": 30}
    edit(tmp_path / "generation_config.json", eos_token_id=stops, **options)
    llm = load(tmp_path, best)
    for prompt, result in zip(prompts, llm.generate(prompts), strict=True):
        wanted = model.generate(
            torch.tensor([prompt]), eos_token_id=stops, pad_token_id=0, **options
        )
        assert result.token_ids == wanted[0, len(prompt) :].tolist()
    assert len(llm.generate(prompts[0], min_new_tokens=0, repetition_penalty=1)[0].token_ids) <= 2
    [forced] = llm.generate(prompts[0], logit_bias={stops[0]: 100})
    assert (len(forced.token_ids), forced.finish_reason) == (7, "stop")


@torch.no_grad()
def penalized_greedily(
    model, prompt, count, presence_penalty=0, frequency_penalty=0, logit_bias=None
):
    """As OpenAI's API reference gives the formula."""
    drawn = []
    for _ in range(count):
        logits = model(torch.tensor([prompt + drawn])).logits[0, -1]
        for token, bias in (logit_bias or {}).items():
            logits[token] += bias
        for token, times in Counter(drawn).items():
            logits[token] -= times * frequency_penalty + presence_penalty
        drawn.append(int(logits.argmax()))
    return drawn


def test_each_request_has_its_own_penalties_even_when_preempted(best, tmp_path):
    model, prompts = saved(tmp_path, "qwen3"), prompts_of(50, 60, 55, 40)
    own = [
        {"presence_penalty": -1.0, "frequency_penalty": 0.3},
        {},
        {"frequency_penalty": 0.2, "logit_bias": {5: 4.0, 7: 3.0}},
        {"logit_bias": {0: -math.inf, 9: 2.5}, "presence_penalty": 0.7},
    ]
    requests = [Request(prompt, **options) for prompt, options in zip(prompts, own, strict=True)]
    wanted = [
        penalized_greedily(model, p, 90, **options) for p, options in zip(prompts, own, strict=True)
    ]
    for limit in (None, 1_000_000):
        results = load(tmp_path, best, cache_bytes=limit).generate(
            requests, max_new_tokens=90, stop_tokens=()
        )
        assert [result.token_ids for result in results] == wanted


def test_a_requests_own_seed_does_not_depend_on_its_place(best, tmp_path):
    saved(tmp_path, "llama")
    llm, (prompt, other) = load(tmp_path, best), prompts_of(8, 5)
    request = Request(prompt, temperature=1.0, seed=3)
    [alone] = llm.generate(request, max_new_tokens=9)
    greedy, placed = llm.generate([other, request], max_new_tokens=9)
    assert (
        placed.token_ids == alone.token_ids != llm.generate(prompt, max_new_tokens=9)[0].token_ids
    )
    assert greedy == llm.generate(other, max_new_tokens=9)[0]
    with pytest.raises(TypeError, match=r"the options are .* got 'temprature'"):
        Request(prompt, temprature=1)


@given(
    pieces=st.lists(st.text("abc", max_size=3), min_size=1, max_size=8),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_text_ends_before_the_first_match_and_is_never_taken_back(pieces, stops):
    matcher, text, shown = StopStrings(stops), "", ""
    for index, piece in enumerate(pieces):
        text, before = text + piece, shown
        shown, is_met = matcher.cut(text, index == len(pieces) - 1)
        assert shown.startswith(before) and is_met == any(stop in text for stop in stops)
        if is_met:
            break
        assert len(text) - len(shown) < max(map(len, stops), default=1)
    assert shown == text[: min((text.find(stop) for stop in stops if stop in text), default=None)]


def test_stop_strings_across_tokens(best, tmp_path):
    saved(tmp_path, "llama", vocab_size=257, eos_token_id=None)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<|end|>"})
    tokenizer.save_pretrained(tmp_path)
    llm = load(tmp_path, best)
    options = {
        "max_new_tokens": 30,
        "logit_bias": dict.fromkeys(range(64, 90), 50),
        "seed": 1,
        "temperature": 1.0,
    }
    [free] = llm.generate("hi", **options)
    for stop in (free.text[10:13], free.text[-4:]):
        *partial, last = llm.stream("hi", stop=["no such text", stop], **options)
        assert (last.text, last.finish_reason) == (free.text.partition(stop)[0], "stop")
        assert last.token_ids == free.token_ids[: len(last.text) + len(stop)]
        assert all(last.text.startswith(result.text) for result in partial)
    [unmet] = llm.generate("hi", stop=free.text[-2:] + "?", **options)
    assert unmet == free
    [special] = llm.generate("hi", stop="<|end|>", logit_bias={256: 100})
    assert (special.text, special.token_ids, special.finish_reason) == ("", [256], "stop")
