"""opforge.LLM, with transformers' own models as the oracle."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import rank_worker
import real_layers
from helpers import torchrun
from opforge import Request
from opforge._runner import memory
from quantised_models import WIDE, int4, quantised_checkpoint
from tiny_models import (
    FAMILIES,
    SIZES,
    Operators,
    assert_matches,
    edit,
    generate_with_logits,
    load,
    logits_of,
    model_type,
    prompts_of,
    saved,
    saved_with_mtp,
    tiny,
)

HYBRID = "qwen3_5_moe_text"


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_alone_batched_and_chunked(family, best, tmp_path):
    model, prompts = saved(tmp_path, family), prompts_of(70, 1, 130, 9, 64)
    llm = load(tmp_path, best)
    assert_matches(llm, model, prompts[:1], max_new_tokens=4)
    batched = assert_matches(llm, model, prompts, max_new_tokens=6)
    chunked = load(tmp_path, best, chunk_tokens=23, max_sequences=3)
    assert assert_matches(chunked, model, prompts, max_new_tokens=6) == batched
    assert all(r.finish_reason == "length" and len(r.token_ids) == 6 for r in batched)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_as_close_as_transformers_in_16_bits(family, half, best, tmp_path):
    """With heads that the fused kernels take. Every expert is chosen, so that none can flip."""
    sizes = {"num_experts_per_tok": 8, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    sizes |= {"topk_group": 4, "top_k_experts": 8}
    known = transformers.AutoConfig.for_model(model_type(family))
    model = tiny(family, **{key: size for key, size in sizes.items() if hasattr(known, key)})
    for parameter in model.parameters():
        parameter.data = parameter.data.to(half).float()
    model.save_pretrained(tmp_path)
    rounded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=half).to(best)
    llm, errors = load(tmp_path, best, dtype=half), torch.zeros(2)
    for prompts in (prompts_of(100), prompts_of(30, 1, 70), prompts_of(*[5] * 9)):
        for result, ours in zip(
            *generate_with_logits(llm, prompts, max_new_tokens=12), strict=True
        ):
            exact, theirs = (
                logits_of(m, prompts[result.prompt_index], result) for m in (model, rounded)
            )
            errors += torch.stack([(x - exact).square().sum() for x in (ours, theirs)])
    assert 0 < errors[0].sqrt() <= 1.1 * errors[1].sqrt()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mixtral", {"sliding_window": 9}),
        ("qwen3", {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 2}),
        ("qwen2", {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 2}),
        ("qwen2", {"sliding_window": 9, "max_window_layers": 2, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": None}),
        ("phi3", {"sliding_window": None, "num_key_value_heads": 4, "partial_rotary_factor": 1.0}),
        ("llama", {"tie_word_embeddings": True, "hidden_act": "gelu", "intermediate_size": 37}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [], "norm_topk_prob": True}),
    ],
)
def test_variants_of_a_family(family, changes, best, tmp_path):
    model = saved(tmp_path, family, **changes)
    assert_matches(load(tmp_path, best), model, prompts_of(30, 5), max_new_tokens=8)


@pytest.mark.parametrize("family", ["mixtral", HYBRID])
def test_shards_with_fused_experts(family, tmp_path):
    model = tiny(family)
    model.save_pretrained(tmp_path, max_shard_size="200KB", save_original_format=False)
    names = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert "model.layers.0.mlp.experts.gate_up_proj" in names and len(set(names.values())) > 2
    assert_matches(load(tmp_path), model, prompts_of(9), max_new_tokens=2)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_multimodal_checkpoint_as_published(is_tied, tmp_path):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    text = {**SIZES, **FAMILIES[HYBRID], "tie_word_embeddings": is_tied}
    config = transformers.Qwen3_5MoeConfig(
        text_config=text, vision_config=vision, tie_word_embeddings=is_tied
    )
    model = transformers.Qwen3_5MoeForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert "model.language_model.norm.weight" in tensors
    tensors = {name: t.clone() for name, t in tensors.items()}
    save_file({**tensors, "mtp.norm.weight": torch.ones(64)}, tmp_path / "model.safetensors")
    assert_matches(load(tmp_path), model, prompts_of(9), max_new_tokens=2)


@pytest.mark.parametrize("slots", [64, 2])
def test_samples_share_their_prompt(slots, best, tmp_path):
    model, prompts = saved(tmp_path, HYBRID), prompts_of(150, 128, 3)
    llm = load(tmp_path, best, chunk_tokens=100, max_sequences=slots)
    options = {"samples": 5, "temperature": 1.0, "seed": 3, "max_new_tokens": 5}
    with Operators() as seen:
        llm.generate(prompts[:1], **{**options, "max_new_tokens": 1})
    assert "opforge::block_copy" in seen
    results = assert_matches(llm, model, prompts, **options)
    assert len({tuple(r.token_ids) for r in results}) == 15
    assert results == load(tmp_path, best).generate(prompts, stop_tokens=(), **options)
    assert results != llm.generate(prompts, stop_tokens=(), **{**options, "seed": 4})


def test_prompts_wait_for_a_small_cache(best, tmp_path):
    model, prompts = saved(tmp_path, HYBRID), prompts_of(100, 3, 180, 64, 65, 1, 120)
    llm = load(tmp_path, best, cache_bytes=200_000)
    assert_matches(llm, model, prompts, max_new_tokens=7)
    assert llm.memory.caches <= 200_000
    with pytest.raises(ValueError, match="too little memory: a sequence of up to 1,024 tokens"):
        llm.generate(prompts_of(1000), max_new_tokens=7)


def test_stop_tokens_and_the_end_of_the_context(best, tmp_path):
    saved(tmp_path, HYBRID, max_position_embeddings=40)
    prompts = prompts_of(10, 39, 20)
    free = load(tmp_path, best).generate(prompts)
    assert [(len(r.token_ids), r.finish_reason) for r in free] == [
        (30, "length"),
        (1, "length"),
        (20, "length"),
    ]
    stops = [free[0].token_ids[5], free[2].token_ids[0]]
    edit(tmp_path / "generation_config.json", eos_token_id=stops)
    stopped = load(tmp_path, best, max_sequences=2).generate(prompts)
    for index in (0, 2):
        end = min(i for i, token in enumerate(free[index].token_ids) if token in stops)
        assert stopped[index].token_ids == free[index].token_ids[: end + 1]
        assert stopped[index].finish_reason == "stop"


def test_the_checkpoints_sampling_defaults(tmp_path):
    saved(tmp_path, "qwen3")
    plain, prompt = load(tmp_path), prompts_of(5)[0]
    options = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "max_new_tokens": 9}
    edit(tmp_path / "generation_config.json", do_sample=True, **options)
    llm = load(tmp_path)
    assert llm.generate(prompt, seed=1) == plain.generate(prompt, seed=1, **options)
    assert llm.generate(prompt, seed=1) != llm.generate(prompt, temperature=0)
    assert llm.generate(prompt, temperature=0) == plain.generate(prompt, max_new_tokens=9)
    assert llm.generate(prompt) != llm.generate(prompt)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_operation_of_a_step_is_ours(family, best, tmp_path):
    saved(tmp_path, family)
    results = load(tmp_path, best).stream(prompts_of(9, 1), max_new_tokens=3, samples=2)
    with Operators() as seen:
        list(results)
    moves = {
        "empty",
        "new_empty",
        "fill_",
        "copy_",
        "to",
        "_to_copy",
        "lift_fresh",
        "resolve_conj",
        "resolve_neg",
        "detach_",
        "_pin_memory",
        "is_pinned",
        "pin_memory",
    }
    views = {
        "slice",
        "expand",
        "mT",
        "transpose",
        "view_as",
        "select",
        "split_with_sizes",
        "tensor_split",
        "unflatten",
        "flatten",
        "unsqueeze",
        "view",
        "alias",
        "unbind",
    }
    theirs = {name.split("::")[1].split(".")[0] for name in seen if name.startswith("aten")}
    assert not theirs - moves - views


def test_a_stream_is_ended_by_the_next_call(tmp_path):
    saved(tmp_path, HYBRID)
    llm, prompts = load(tmp_path), prompts_of(5, 8)
    whole = llm.generate(prompts, max_new_tokens=4)
    stream = llm.stream(prompts, max_new_tokens=4)
    assert next(stream).token_ids == whole[0].token_ids[:1]
    assert llm.generate(prompts, max_new_tokens=4) == whole
    with pytest.raises(RuntimeError, match="ended by a later call"):
        list(stream)
    assert llm.generate([]) == []
    assert llm.generate(torch.tensor(prompts[0]), max_new_tokens=4) == whole[:1]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, "prompt 1 is empty"),
        ([[1] * 2048], {}, "prompt 0 has 2,048 tokens, which leaves no room .* of 2,048"),
        ([1, 203], {}, "prompt 0 must have token ids from 0 to 202, got 203"),
        ([[1], [-1]], {}, "prompt 1 must have token ids from 0 to 202, got -1"),
        ([[1.5]], {}, r"prompt 0 must be text, token ids or chat messages, got \[1.5\]"),
        ("text", {}, "prompt 0 must be token ids, since the checkpoint has no tokenizer"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens must be a whole number from 0 up, got -1"),
        ([1], {"stop": ""}, "stop must be a string or several, none of them empty"),
        ([1], {"stop": [3]}, "stop must be a string or several"),
        ([1], {"stop": "."}, "stop needs a tokenizer"),
        ([1], {"logprobs": True}, "logprobs must be the number of likeliest tokens"),
        ([1], {"logprobs": 204}, "logprobs must be a whole number from 0 to 203, got 204"),
        ([1], {"prompt_logprobs": -1}, "prompt_logprobs must be a whole number from 0"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty must be above 0"),
        ([1], {"presence_penalty": float("nan")}, "presence_penalty must be a number, got nan"),
        ([1], {"frequency_penalty": "1"}, "frequency_penalty must be a number"),
        ([1], {"min_new_tokens": 1.5}, "min_new_tokens must be a whole number"),
        ([1], {"logit_bias": [1]}, "logit_bias must map token ids to numbers"),
        ([1], {"logit_bias": {203: 1}}, "a token of logit_bias must be .* to 202, got 203"),
        ([1], {"logit_bias": {"a": 1}}, "a token of logit_bias must be .* got 'a'"),
        ([1], {"logit_bias": {2: float("inf")}}, r"logit_bias\[2\] must be a number, got inf"),
        ([[1], Request([2], top_p=3)], {}, "prompt 1 has a bad option: .*top_p must"),
        ([1], {"top_p": 2}, "top_p must be from 0 to 1, got 2"),
        ([1], {"top_k": 0.5}, "top_k must be a whole number, got 0.5"),
        ([1], {"seed": "a"}, "seed must be a whole number"),
    ],
)
def test_bad_calls(prompts, options, message, tmp_path):
    saved(tmp_path, "llama")
    with pytest.raises(ValueError, match=message):
        load(tmp_path).stream(prompts, **options)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def shard(folder):
    return sorted(folder.glob("*.safetensors"))[1]


def change_config(**changes):
    return lambda folder: edit(folder / "config.json", **changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: shard(folder).unlink(), "model-00002-of.* are missing"),
        (lambda folder: truncate(shard(folder)), "model-00002-of.* are truncated or damaged"),
        (
            lambda folder: shard(folder).write_text("version https://git-lfs"),
            "truncated or damaged",
        ),
        (lambda folder: truncate(folder / "config.json"), "config.json is not valid JSON"),
        (lambda folder: (folder / "config.json").unlink(), "lacks config.json"),
        (change_config(model_type="gpt2"), "model_type must be one of .*llama, .*, got 'gpt2'"),
        (
            change_config(rope_parameters={"rope_type": "spiral", "rope_theta": 1e4}),
            "rope_type must be one of .* got 'spiral'",
        ),
        (change_config(hidden_act="relu"), "hidden_act must be one of .* got 'relu'"),
        (change_config(num_hidden_layers=5), "lack layers.4.input_layernorm.weight"),
        (
            change_config(intermediate_size=64),
            r"down_proj.weight in .* \[64, 64\] .* got F32 \[64, 96\]",
        ),
        (change_config(vocab_size=2**40), r"too little memory: the model needs \S+ GB on cpu"),
        (
            change_config(quantization_config={"quant_method": "bitsandbytes"}),
            "method must be one of fp8, gptq, awq",
        ),
    ],
)
def test_bad_checkpoints_are_refused_in_one_line(damage, message, tmp_path):
    tiny("llama").save_pretrained(tmp_path, max_shard_size="200KB")
    damage(tmp_path)
    with pytest.raises(ValueError, match=message) as refusal:
        load(tmp_path)
    assert "\n" not in str(refusal.value)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", HYBRID])
def test_peak_memory_is_as_stated(family, tmp_path):
    sizes = {
        "hidden_size": 1024,
        "vocab_size": 30000,
        "head_dim": 128,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }
    tiny(family, max_position_embeddings=16384, **sizes).bfloat16().save_pretrained(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    llm = load(tmp_path, "cuda")
    llm.generate(prompts_of(9000, *[100] * 70), max_new_tokens=4)
    peak, stated = torch.cuda.max_memory_allocated() - before, llm.memory
    assert stated.weights + stated.caches < peak <= sum(stated)


@pytest.mark.slow
def test_loading_holds_no_second_copy(tmp_path):
    tiny("llama", hidden_size=1024, vocab_size=40000).save_pretrained(tmp_path)
    code = """if True:
        import re, sys, opforge
        from opforge._runner.checkpoint import Checkpoint
        def size(key):
            return 1024 * int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
        checkpoint = Checkpoint.open(sys.argv[1])
        before = size("VmRSS")
        llm = opforge.LLM(checkpoint, device="cpu")
        llm.generate([1] * 100, max_new_tokens=4)
        print(size("VmHWM") - before, llm.memory.weights, sum(llm.memory))
    """
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    peak, weights, stated = map(int, output.split())
    assert 0.9 * weights < peak <= stated < 1.5 * weights


def test_the_free_memory_is_plausible(best):
    assert 2**28 < memory.available_bytes(best) < 2**44


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 4])
def test_several_ranks_match_one(count, best, tmp_path):
    """With four, there are fewer key heads than ranks. A GPU is shared by all, through gloo."""
    cases = {family: {} for family in FAMILIES}
    cases["llama"] = {
        "tie_word_embeddings": True,
        "num_attention_heads": 8,
        "intermediate_size": 50,
    }
    cases[HYBRID] = {
        "num_attention_heads": 6,
        "num_key_value_heads": 3 if count == 2 else 2,
        "num_experts": 7,
    }
    for family, changes in cases.items():
        (saved_with_mtp if family == "qwen3_5_text" else saved)(
            tmp_path / family, family, **changes
        )
    for name, form in {
        "fp8": "fp8",
        "awq": "awq",
        "channel": "fp8 by channel",
        "compressed": "compressed-tensors",
        "ordered": int4("gptq", act_order=True),
    }.items():
        only = r"experts\.\d+\.\w+_proj|[qkv]_proj" if name == "ordered" else "_proj|_qkv|_z"
        quantised_checkpoint(tmp_path / name, form, only=only, **WIDE, num_attention_heads=8)
        cases[name] = {}
    script = Path(__file__).with_name("rank_worker.py")
    torchrun(count, script, tmp_path, str(best))
    for family in cases:
        llm = load(tmp_path / family, best)
        results, logits = rank_worker.work(llm)
        for rank in range(count):
            tokens, theirs, weights, unseeded = torch.load(tmp_path / f"{family}.{rank}.pt")
            assert tokens == [result.token_ids for result in results]
            torch.testing.assert_close(theirs, logits, rtol=1e-3, atol=1e-3)
            assert weights < (1 / count + 0.2) * llm.memory.weights
            assert unseeded == torch.load(tmp_path / f"{family}.0.pt")[3]


@pytest.mark.slow
def test_a_real_checkpoint_gives_transformers_greedy_tokens():
    model, tokenizer = real_layers.load_checkpoint()
    llm = load(real_layers.CHECKPOINT, dtype="float32")
    question = "What is the capital of France?"
    chats = [
        [{"role": "user", "content": question}],
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Écris «été» 🌞"}],
        [{"role": "user", "content": "Explain in two sentences why the sky is blue."}],
    ]
    results = llm.generate([question, *chats[1:]], max_new_tokens=40)
    for chat, result in zip(chats, results, strict=True):
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        wanted = model.generate(**prompt, max_new_tokens=40, do_sample=False)[
            0, result.prompt_tokens :
        ]
        assert result.token_ids == wanted.tolist()
        assert result.text == tokenizer.decode(wanted, skip_special_tokens=True)
    assert (results[0].finish_reason, results[2].finish_reason) == ("stop", "length")
    assert (
        llm.generate("The capital of France is", chat=False, max_new_tokens=1)[0].text == " Paris"
    )
