"""Speculative decoding. At a high temperature the noise decides, so even a random head guesses."""

import json
import random
from collections import Counter
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import opforge
from opforge import _cli
from opforge._bench.model import checkpoint_of
from opforge._models.layers import Caching
from opforge._models.loader import Loader
from opforge._models.model import Model
from opforge._models.ranks import Ranks
from opforge._models.source import Source
from opforge._models.weights import RandomWeights
from opforge._runner.capacity import pools_of
from opforge._runner.pace import Costs, Pace
from opforge._runner.sampler import Sampler
from tiny_models import load, prompts_of, saved, saved_with_mtp

HYBRID = "qwen3_5_moe_text"
TUNED = {
    "hidden_size": 128,
    "head_dim": 128,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# A few tokens so outweigh the rest that a text repeats itself.
FEW = {"logit_bias": dict.fromkeys((5, 7, 11), 9.0)}
SURE = {"mtp": {"temperature": 3.0}, "ngram": {"temperature": 1.0, **FEW}}

both_kinds = pytest.mark.parametrize("kind", SURE)


def paced(*counts):
    draw = random.Random(0)
    return mock.patch.object(Pace, "wish", lambda *_: draw.choice(counts))


def assert_changes_nothing(folder, device, kind, prompts, options, **settings):
    plain, fast = (
        load(folder, device, batch_invariant=True, **settings, **more)
        for more in ({}, {"speculate": kind, "draft_tokens": 4})
    )
    options = {"seed": 1, "logprobs": 2, "stop_tokens": (), "max_new_tokens": 40, **options}
    with paced(0, 1, 4, 4):
        results = fast.generate(prompts, **options)
    assert results == plain.generate(prompts, **options)
    assert 0 < sum(r.accepted_tokens for r in results) < sum(r.drafted_tokens for r in results)
    return results


@both_kinds
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_seed_gives_the_same_bits(kind, dtype, best, tmp_path):
    saved_with_mtp(tmp_path, HYBRID, **TUNED)
    prompts, options = prompts_of(70, 1, 50, 9, 130), {**SURE[kind], "samples": 2, "top_p": 0.98}
    limits = {"max_sequences": 7, "chunk_tokens": 60}
    assert_changes_nothing(tmp_path, best, kind, prompts, options, dtype=dtype, **limits)


@both_kinds
def test_each_requests_penalties_and_limits(kind, best, tmp_path):
    saved_with_mtp(tmp_path, "qwen3_5_text")
    own = [
        {"presence_penalty": 0.5, "frequency_penalty": 0.05, "repetition_penalty": 1.05},
        {"min_new_tokens": 17, "stop_tokens": [5, *range(100, 160)]},
        {"temperature": 0, "max_new_tokens": 11},
        {"max_new_tokens": 0, "prompt_logprobs": 1},
        {},
    ]
    prompts = prompts_of(20, 3, 9, 12, 60)
    requests = [opforge.Request(p, **options) for p, options in zip(prompts, own, strict=True)]
    results = assert_changes_nothing(tmp_path, best, kind, requests, SURE[kind])
    assert results[1].finish_reason == "stop" and len(results[1].token_ids) > 17


LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 6,
    "long_factor": [3.0] * 6,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3_text", {}),
        ("qwen3_moe", {}),
        (
            "phi3",
            {"head_dim": 16, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64},
        ),
    ],
)
def test_windows_long_rope_and_preemption(family, changes, best, tmp_path):
    saved(tmp_path, family, **changes)
    options = {**SURE["ngram"], "max_new_tokens": 90}
    prompts = prompts_of(40, 30, 60, 3)
    assert_changes_nothing(tmp_path, best, "ngram", prompts, options, cache_bytes=900_000)


def test_a_stream_gains_one_token_at_a_time_and_stops_at_a_string(best, tmp_path):
    saved_with_mtp(tmp_path, HYBRID)
    words().save_pretrained(tmp_path)
    options = {**SURE["mtp"], "seed": 0, "max_new_tokens": 40, "stop_tokens": ()}
    plain, fast = (load(tmp_path, best, batch_invariant=True, speculate=k) for k in (None, "mtp"))
    text = plain.generate([1, 2], **options)[0].text
    for place in range(80, 96, 4):
        options["stop"] = text[place : place + 8]
        with paced(3):
            streamed = list(fast.stream([1, 2], **options))
        assert streamed == list(plain.stream([1, 2], **options))
        assert streamed[-1].finish_reason == "stop" and streamed[-1].accepted_tokens > 0


def words():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = {f"w{i}": i for i in range(203)}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "w0")))


@both_kinds
def test_without_batch_invariance_the_distribution_is_the_models(kind, best, tmp_path):
    """Whatever came before, a token's place in its distribution is uniform."""
    model, _ = saved_with_mtp(tmp_path, HYBRID, vocab_size=5, **TUNED)
    llm, options = load(tmp_path, best, speculate=kind), {"samples": 64, "stop_tokens": ()}
    with paced(3):
        results = llm.generate([1, 2], temperature=1.5, max_new_tokens=32, seed=0, **options)
    assert sum(result.accepted_tokens for result in results) > 200
    ids = torch.tensor([[1, 2, *result.token_ids] for result in results])
    with torch.no_grad():
        shares = (model(ids).logits[:, 1:-1] / 1.5).softmax(-1)
    within = torch.rand(shares.shape, generator=torch.Generator().manual_seed(0))
    places = (shares.cumsum(-1) - within * shares).gather(2, ids[:, 2:, None])
    counts = places.histc(8, 0, 1)
    assert ((counts - 256) ** 2 / 256).sum() < 24.3  # Chi-squared with 7 degrees, at 0.999.


@pytest.mark.parametrize("family", ["qwen3_5_text", HYBRID, "qwen3_next"])
def test_the_heads_logits_are_those_of_transformers_layer(family, tmp_path, monkeypatch):
    """After a chunked prompt whose beginning another has shared, accepted drafts, and rests."""
    monkeypatch.setattr("opforge._runner.executor._MOST_TAPED_TOKENS", 0)  # It would skip the spy.
    model, head = saved_with_mtp(tmp_path, family)
    llm = load(tmp_path, speculate="mtp", chunk_tokens=50, prefix_cache=True)
    (prompt,), guess, guesses = prompts_of(140), Sampler.guess, []

    def recording(sampler, logits, shape, columns, index):
        drafts = guess(sampler, logits, shape, columns, index)
        guesses.append((int(columns.steps[0]), logits[0].clone(), int(drafts[0])))
        return drafts

    for other in (prompt[:128] + [0] * 9, [*prompt[:65], 0]):
        llm.generate(other, max_new_tokens=1)
    with paced(0, 0, 3, 3, 3), mock.patch.object(Sampler, "guess", recording):
        (result,) = llm.generate(prompt, **SURE["mtp"], seed=0, max_new_tokens=24, stop_tokens=())
    assert result.accepted_tokens > 0 and result.cached_tokens == 64
    for first in range(0, len(guesses), 3):
        tokens = prompt + result.token_ids[: guesses[first][0]]
        with torch.no_grad():
            hidden = model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
            for _, logits, draft in guesses[first : first + 3]:
                last = head(hidden, tokens[1:])[-1:]
                torch.testing.assert_close(logits, model.lm_head(last)[0], rtol=1e-3, atol=1e-3)
                hidden, tokens = torch.cat((hidden, last)), [*tokens, draft]


def test_updates_reach_the_head_and_its_copy_of_the_output_layer(best, tmp_path):
    saved_with_mtp(tmp_path / "new", "qwen3_5_text", **TUNED)
    saved_with_mtp(tmp_path / "old", "qwen3_5_text", **TUNED, initializer_range=0.3)
    new, old = (load(tmp_path / x, best, dtype="bfloat16", speculate="mtp") for x in ("new", "old"))
    old.update_weights(load_file(tmp_path / "new" / "model.safetensors"))
    options = {**SURE["mtp"], "seed": 0, "max_new_tokens": 60, "samples": 4, "stop_tokens": ()}
    with paced(3):
        updated, fresh = ([vars(r) for r in llm.generate([1], **options)] for llm in (old, new))
    assert updated == fresh and fresh[0]["accepted_tokens"] > 0


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (HYBRID, {"speculate": "mtp"}, "needs an MTP head, and the weights lack mtp.fc.weight"),
        ("llama", {"speculate": "mtp"}, "needs an MTP head, and none is read for Llama"),
        ("llama", {"speculate": "eagle"}, "speculate must be one of mtp, ngram, got 'eagle'"),
        ("llama", {"draft_tokens": 3}, "draft_tokens must not be given without speculate"),
        ("llama", {"speculate": "ngram", "draft_tokens": 8}, "from 1 to 7, got 8"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(family, options, message, tmp_path):
    saved(tmp_path, family)
    with pytest.raises(ValueError, match=message):
        load(tmp_path, **options)


def choices_of(shape, kind, sequences, rate):
    """Over 2,000 steps on an H100: how often each count was chosen, and the speed that follows."""
    loader = Loader(Source(RandomWeights(), None), torch.bfloat16, torch.device("meta"))
    caching = Caching(torch.bfloat16, 3, kind)
    costs = Costs(Model(checkpoint_of(shape).arch, loader, Ranks(torch.device("cuda")), caching))
    pace, luck, chosen, tokens = Pace(costs), random.Random(0), Counter(), 0
    for _ in range(2000):
        count = pace.choose(sequences)
        guesses = count + (kind == "ngram")
        hits = [
            next((i for i in range(guesses) if luck.random() > rate), guesses)
            for _ in range(sequences)
        ]
        pace.observe(hits, guesses)
        chosen[count] += 1
        tokens += 1 + sum(min(n, count) for n in hits) / sequences
    return chosen, tokens / sum(n * costs.of_choices(sequences)[k] for k, n in chosen.items())


@both_kinds
@pytest.mark.parametrize("sequences", [1, 16])
def test_the_pace_follows_acceptance(kind, sequences):
    for rate in (0, 0.2, 0.4):
        assert choices_of("qwen3.5-35b-a3b", kind, sequences, rate)[1] > 0.98
    chosen, speed = choices_of("qwen3.5-27b", kind, sequences, 0.9)
    assert chosen[3] > 1900 and speed > 2


def test_look_up_never_drafts_before_a_hit():
    assert choices_of("qwen3-0.6b", "ngram", 1, 0)[0].keys() == {0}


def test_plain_decode_of_several_sequences_has_a_replay_buffer():
    loader = Loader(Source(RandomWeights(), None), torch.bfloat16, torch.device("meta"))
    arch, ranks = checkpoint_of("qwen3.5-35b-a3b").arch, Ranks(torch.device("cuda"))
    model = Model(arch, loader, ranks, Caching(torch.bfloat16))
    assert [len(pools_of(model, slots)[0]) for slots in (1, 2, 256)] == [2, 3, 3]


def test_the_benchmark_times_a_cycle_beside_a_step(best, tmp_path):
    saved(tmp_path, HYBRID)
    path, flags = tmp_path / "run.json", ["--row", "cycle/2/9", "--no-transformers"]
    command = ["bench", "--model", str(tmp_path), "--device", best.type, "--json", str(path)]
    with mock.patch.object(Sampler, "guess", autospec=True, side_effect=Sampler.guess) as guess:
        assert _cli.main(command + flags) == 0
    assert {call.args[2].drafts for call in guess.call_args_list} == {3}
    rates = json.loads(path.read_text())["rates"]
    assert [rate["name"] for rate in rates] == ["decode/2/9", "cycle/2/9"]
