"""Single families as they are published, where that is not how transformers saves them."""

import json
import warnings

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import opforge
from opforge._models.layers.prompts import plan_prompts
from quantised_models import WIDE, int4, quantised_checkpoint, read_tensors, write_tensors
from tiny_models import FAMILIES, SIZES, Operators, assert_matches, edit, load, prompts_of, saved

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}


def assert_loads_quietly_as(folder, model):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "opforge")
        llm = load(folder)
    assert_matches(llm, model, prompts_of(50, 3), max_new_tokens=3)
    return llm


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("olmo3", {"rope_theta": 500000, "rope_scaling": {**YARN, "attention_factor": 1.2}}),
        (
            "gemma3_text",
            {
                "rope_theta": 3000.0,
                "rope_local_base_freq": 50.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "layer_types": None,
                "sliding_window_pattern": 3,
            },
        ),
        ("smollm3", {"rope_theta": 900.0, "rope_scaling": YARN, "no_rope_layers": [0, 1, 1, 0]}),
        ("qwen3_next", {"rope_theta": 900.0, "layer_types": None, "full_attention_interval": 2}),
        ("glm4_moe", {"rope_theta": 900.0, "partial_rotary_factor": 0.25, "norm_topk_prob": False}),
        ("deepseek_v2", {"rope_theta": 900.0, "topk_method": "greedy", "seq_aux": True}),
        ("deepseek_v3", {"rope_scaling": {**YARN, "mscale_all_dim": 1}, "rope_interleave": False}),
    ],
)
def test_configs_of_earlier_releases(family, changes, tmp_path):
    kept = {key: changes[key] for key in ("full_attention_interval",) if key in changes}
    saved(tmp_path, family, **kept)
    edit(tmp_path / "config.json", rope_parameters=None, **changes)
    assert_loads_quietly_as(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_gemma_ties_its_embeddings_and_keeps_its_context_without_saying_so(tmp_path):
    model = saved(tmp_path, "gemma3_text", max_position_embeddings=512)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="context of 512"):
        assert_loads_quietly_as(tmp_path, model).generate(prompts_of(512))


def test_gemma3_beside_its_vision_tower(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    text = {**SIZES, **FAMILIES["gemma3_text"]}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    assert "language_model.model.norm.weight" in read_tensors(tmp_path)
    assert_loads_quietly_as(tmp_path, model)


def test_dense_gemma4_as_it_is_published(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 4}
    text = {**SIZES, **FAMILIES["gemma4_text"], "enable_moe_block": False, "global_head_dim": 512}
    text |= {"use_bidirectional_attention": "vision", "initializer_range": 0.05}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision)
    model = transformers.Gemma4ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del stored["per_layer_config"]
    edit(tmp_path / "config.json", text_config=stored | text)
    assert_loads_quietly_as(tmp_path, model)


def test_small_gemma4_stores_keys_and_values_that_it_never_projects(best, tmp_path):
    model = saved(tmp_path, "gemma4_text-small")
    unused = {f"model.layers.3.self_attn.{x}.weight": torch.ones(4) for x in ("v_proj", "k_norm")}
    write_tensors(tmp_path, read_tensors(tmp_path) | unused)
    assert_loads_quietly_as(tmp_path, model)
    plain = saved(tmp_path / "plain", "gemma4_text-small", num_kv_shared_layers=0)
    llms = load(tmp_path, best), load(tmp_path / "plain", best)
    for llm, its_model in zip(llms, (model, plain), strict=True):
        assert_matches(llm, its_model, prompts_of(900), max_new_tokens=1)
    assert llms[0].memory.caches < 0.8 * llms[1].memory.caches


@pytest.mark.parametrize("chunk_tokens", [8192, 300])
def test_long_prompts_expand_their_latents(chunk_tokens, best, tmp_path):
    """Beside short ones and decode, after a shared prefix, and with several rounds of keys."""
    model = saved(tmp_path, "deepseek_v3", num_hidden_layers=2)
    prompts = prompts_of(5, 1100, 40, 270)
    prompts += [prompts[1][:200] + prompts[3]]
    llm = load(tmp_path, best, chunk_tokens=chunk_tokens)
    with Operators() as seen:
        assert_matches(llm, model, prompts, max_new_tokens=3)
    assert {"opforge::varlen_attention", "opforge::merge_attention_states"} <= seen
    with opforge.override(batch_invariant=True), Operators() as seen:
        llm.generate(prompts[3], max_new_tokens=1)
    assert "opforge::varlen_attention" not in seen


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, 7, 256, 300]), st.integers(0, 2000)),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from([16, 48, 64]),
    st.integers(1, 700),
)
def test_rounds_give_each_long_sequence_each_of_its_keys_once(sequences, block_size, most_keys):
    counts, lengths = zip(*((count, count + earlier) for count, earlier in sequences), strict=True)
    table = torch.arange(len(counts) * 200).view(-1, 200)
    prompts = plan_prompts(counts, lengths, table, block_size, most_keys)
    assert (prompts is None) == (max(counts) < 256)
    if prompts is None:
        return
    assert prompts.cu_seqlens_q.diff().tolist() == [n for count in counts for n in (count, 0)]
    seen = [[] for _ in counts]
    for number, (blocks, offsets) in enumerate(prompts.rounds):
        slots = (blocks[:, None] * block_size + torch.arange(block_size)).flatten()
        assert number == 0 or len(slots) <= max(most_keys, block_size)
        for keys, part in zip(seen, slots.split(offsets.diff().tolist())[::2], strict=True):
            keys += part.tolist()
    for index, keys in enumerate(seen):
        first = index * 200 * block_size
        wanted = range(first, first + lengths[index]) if counts[index] >= 256 else ()
        assert sorted(keys) == list(wanted)
    few = [index for index, count in enumerate(counts) if 0 < count < 256]
    assert (prompts.others.sequences.tolist() if prompts.others else []) == few


def test_kimi_k2_with_latents_of_the_published_size(best, tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "num_hidden_layers": 2}
    model = saved(tmp_path, "deepseek_v3", **sizes, qk_nope_head_dim=128, v_head_dim=128)
    code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    edit(tmp_path / "config.json", model_type="kimi_k2", auto_map=code, topk_method="noaux_tc")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "opforge")
        llm = load(tmp_path, best)
    assert_matches(llm, model, prompts_of(270, 3), max_new_tokens=3)


def test_glms_prediction_layer_is_not_read(tmp_path):
    model, extra = saved(tmp_path, "glm4_moe"), {"model.layers.4.enorm.weight": torch.ones(64)}
    write_tensors(tmp_path, read_tensors(tmp_path) | extra)
    assert_loads_quietly_as(tmp_path, model).update_weights(extra)
    write_tensors(tmp_path, read_tensors(tmp_path) | {"model.layers.5.x": torch.ones(1)})
    with pytest.warns(UserWarning, match="'model.layers.5.x'"):
        load(tmp_path)


@pytest.mark.parametrize(
    "family", ["qwen3_next", "glm4_moe", "olmo3", "gemma3_text", "deepseek_v3"]
)
@pytest.mark.parametrize(
    "form",
    ["fp8", "fp8 by channel", "awq", int4("gptq", 32, act_order=True), "modelopt"],
    ids=["fp8", "channel", "awq", "act-order", "nvfp4"],
)
def test_quantised(family, form, tmp_path):
    sizes = {key: size for key, size in WIDE.items() if key in {**SIZES, **FAMILIES[family]}}
    if family == "deepseek_v3":
        sizes |= {"head_dim": 16, "kv_lora_rank": 128, "q_lora_rank": 128}
    model = quantised_checkpoint(tmp_path, form, family=family, **sizes)
    assert_loads_quietly_as(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("olmo3", {"rope_theta": 10, "rope_parameters": None}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("smollm3", {"use_sliding_window": False}),
        ("glm4_moe", {"n_group": 3}),
        ("gemma4_text-small", {"vocab_size_per_layer_input": 100}),
        ("gemma4_text-small", {"num_kv_shared_layers": 3}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 9}}}),
        ("gemma4_text", {"top_k_experts": None}),
        ("gpt_oss", {"swiglu_limit": 5.0}),
        ("gpt_oss", {"swiglu_alpha": 1.0}),
        ("deepseek_v2", {"norm_topk_prob": True}),
        ("deepseek_v2", {"topk_group": None}),
        ("deepseek_v3", {"moe_layer_freq": 2}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v3", {"num_key_value_heads": 2}),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(family, changes, tmp_path):
    saved(tmp_path, family)
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=f"{next(iter(changes))} must"):
        load(tmp_path)
