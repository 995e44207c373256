"""Shared prefixes, memory that is taken as it is needed, and an engine's life."""

import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opforge
from opforge._runner.executor import Executor
from opforge._runner.scheduler import Scheduler
from opforge._runner.staging import joined
from opforge._runner.tape import Tape
from tiny_models import assert_matches, load, prompts_of, saved

HYBRID = "qwen3_5_moe_text"
MIXED_WINDOWS = {"sliding_window": 70, "use_sliding_window": True, "max_window_layers": 2}
MODELS = pytest.mark.parametrize(
    ("family", "changes"), [("llama", {}), ("mistral", {}), ("qwen3", MIXED_WINDOWS), (HYBRID, {})]
)


def counting(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@MODELS
def test_the_prompts_of_a_call_share_their_prefixes(family, changes, best, tmp_path):
    model, (shots, question, *ends) = (
        saved(tmp_path, family, **changes),
        prompts_of(256, 64, 9, 1, 30, 5),
    )
    prompts = [
        shots + ends[0],
        shots + question + ends[1],
        shots + question + ends[2],
        ends[3],
        shots,
    ]
    llm = load(tmp_path, best)
    for _ in range(2):
        with counting(Executor, "launch") as launch:
            results = assert_matches(llm, model, prompts, max_new_tokens=3)
        assert [r.cached_tokens for r in results] == [0, 256, 320, 0, 192]
        computed = sum(call.args[1].tokens for call in launch.call_args_list)
        assert computed == sum(r.prompt_tokens - r.cached_tokens + 2 for r in results)


@MODELS
def test_prefixes_stay_between_calls_until_the_weights_change(family, changes, best, tmp_path):
    model, (first, more, other) = saved(tmp_path, family, **changes), prompts_of(150, 400, 200)
    llm = load(tmp_path, best, prefix_cache=True, cache_bytes=20_000_000)

    def cached(prompt):
        return assert_matches(llm, model, [prompt], max_new_tokens=2)[0].cached_tokens

    assert [cached(p) for p in (first, other, first + more, first, other)] == [0, 0, 128, 128, 192]
    assert llm.memory.caches <= 20_000_000
    weight = model.model.layers[0].input_layernorm.weight
    weight.data *= 2
    llm.update_weights({"model.layers.0.input_layernorm.weight": weight})
    assert [cached(first), cached(first)] == [0, 128]


@MODELS
def test_sequences_are_preempted_and_resumed(family, changes, best, tmp_path):
    changes = {"sliding_window": 150} if family == "mistral" else changes
    model, prompts = saved(tmp_path, family, **changes), prompts_of(60, 3, 50, 20)
    options = {"max_new_tokens": 140, "stop_tokens": ()}
    roomy = load(tmp_path, best)
    wanted = roomy.generate(prompts, **options)
    limit = roomy.memory.caches * 2 // 3
    llm = load(tmp_path, best, cache_bytes=limit)
    with counting(Scheduler, "_preempt") as preempt, counting(Executor, "launch") as launch:
        assert assert_matches(llm, model, prompts, **options) == wanted
    assert preempt.called and llm.memory.caches <= limit
    assert max(len(call.args[1].draws) for call in launch.call_args_list) == 4


def test_a_sliding_window_gives_its_blocks_back(best, tmp_path):
    model = saved(tmp_path, "mistral")
    llm = load(tmp_path, best, cache_bytes=600_000)  # The keys and values of all would take 3 MB.
    assert_matches(llm, model, prompts_of(1400, 30), max_new_tokens=70)


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_an_interrupted_call_leaves_the_engine_usable(steps, best, tmp_path):
    model, prompts = saved(tmp_path, HYBRID), prompts_of(150, 70)
    llm, launch = load(tmp_path, best, prefix_cache=True, cache_bytes=10**7), Executor.launch
    left = iter(range(steps))

    def interrupted(executor, plan):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return launch(executor, plan)

    with mock.patch.object(Executor, "launch", interrupted), pytest.raises(KeyboardInterrupt):
        llm.generate(prompts, max_new_tokens=9, stop_tokens=())
    assert_matches(llm, model, prompts, max_new_tokens=3)


def test_the_cpu_replays_a_small_decode_without_the_models_code(tmp_path):
    model, llm = saved(tmp_path, HYBRID), load(tmp_path)
    with counting(Executor, "run") as run:
        for prompts in (prompts_of(70), prompts_of(9)):
            assert_matches(llm, model, prompts, max_new_tokens=12)
    assert [call.args[1].is_decode for call in run.call_args_list] == [False, True, False]


def test_a_later_call_on_the_cpu_follows_new_settings(tmp_path):
    saved(tmp_path, HYBRID)
    options = {"max_new_tokens": 6, "logprobs": 0, "temperature": 0}
    used, fresh = load(tmp_path), load(tmp_path)
    used.generate(prompts_of(9), **options)
    with opforge.override(isa="baseline"), counting(Executor, "run") as run:
        assert used.generate(prompts_of(9), **options) == fresh.generate(prompts_of(9), **options)
    assert [call.args[1].is_decode for call in run.call_args_list] == [False, True] * 2


def test_a_tape_keeps_its_memory_and_its_order():
    """Its operators need workspaces of several sizes, and PyTorch's come between them."""
    x, weights = torch.randn(3, 40), [torch.randn(n, k) for n, k in ((900, 40), (40, 900))]

    def work():
        hidden = opforge.linear(x, weights[0]).mul_(2)
        return opforge.rms_norm(opforge.linear(hidden + 1, weights[1]), weights[0][0], 1e-6)

    with Tape() as tape:
        result = work()
    for _ in range(3):
        x.normal_()
        wanted = work()
        tape.replay()
        assert torch.equal(result, wanted)


@given(st.lists(st.builds(range, st.integers(-99, 99), st.integers(-99, 99)) | st.just([7, -1])))
def test_runs_of_numbers_are_joined(runs):
    assert joined(runs).tolist() == [number for run in runs for number in run]


def test_closing_gives_the_memory_back(best, tmp_path):
    saved(tmp_path, HYBRID)
    before = torch.cuda.memory_allocated() if best.type == "cuda" else 0
    with load(tmp_path, best) as llm:
        stream = llm.stream([1, 2, 3], max_new_tokens=9, stop_tokens=())
        next(stream)
        embeddings = weakref.ref(llm._parts[0].model.embeddings)
    assert embeddings() is None and llm.memory == (0, 0, 0)
    assert best.type == "cpu" or torch.cuda.memory_allocated() <= before + 2**16
    llm.close()
    with pytest.raises(RuntimeError, match="has been closed"):
        llm.generate([1])
    with pytest.raises(RuntimeError, match="ended by a later call"):
        list(stream)
