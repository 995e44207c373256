"""opforge.patch, with transformers' own modules as the oracle."""

import copy
import json
import pickle
import re
import warnings
from functools import partial
from itertools import cycle

import pytest
import torch
import transformers

import opforge
import real_layers
from tiny_models import FAMILIES, SIZES, Operators, tiny

# In bfloat16, a patched model's distance from a float32 run may be this many times transformers'.
MARGIN = 1.1
PATCHED = ["llama", "qwen3", "qwen3_moe", "mixtral", "qwen3_5_text", "qwen3_5_moe_text"]


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def patched(model):
    model = copy.deepcopy(model)
    opforge.patch(model)
    return model


def operators_of(model):
    with Operators() as seen:
        model(torch.tensor([[1, 2, 3]], device=model.device))
    return seen


@pytest.mark.parametrize("family", PATCHED)
def test_logits_and_greedy_tokens_match(family, best):
    model = tiny(family).to(best)
    ids = torch.randint(1, 203, (2, 19), device=best)
    mask = torch.ones_like(ids)
    mask[0, :5] = 0
    ours = patched(model)
    torch.testing.assert_close(ours(ids).logits, model(ids).logits, rtol=1e-3, atol=1e-3)
    options = {"attention_mask": mask, "max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(ours.generate(ids, **options), model.generate(ids, **options))


@pytest.mark.parametrize("family", PATCHED)
def test_only_this_model_changes_and_no_weight_is_copied(family):
    model = tiny(family)
    other = transformers.AutoModelForCausalLM.from_config(model.config)
    assert other.config is model.config
    addresses = {name: t.data_ptr() for name, t in model.state_dict().items()}
    report = opforge.patch(model)
    assert {name: t.data_ptr() for name, t in model.state_dict().items()} == addresses
    assert not any(name.startswith("opforge") for name in operators_of(other))

    seen = operators_of(model)
    named = {op for ops in report.replaced.values() for op in ops.split(", ")}
    assert {name for name in seen if name.startswith("opforge")} == {
        f"opforge::{op}" for op in named
    }
    assert not seen & {
        "aten::mm",
        "aten::addmm",
        "aten::embedding",
        "aten::topk",
        "aten::_grouped_mm",
    }
    assert report.replaced["model.layers.3.self_attn"] == "paged_attention"
    assert opforge.patch(model) == report
    assert f"Replaced: {len(report.replaced)} modules" in str(report)


def test_a_patched_model_can_be_copied_pickled_and_cast():
    model = patched(tiny("mixtral"))
    ids = torch.tensor([[1, 2, 3]])
    logits = model(ids).logits
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.lm_head.weight *= 2
        assert torch.equal(twin(ids).logits, 2 * logits)
    assert model.bfloat16()(ids).logits.dtype == torch.bfloat16


def test_what_cannot_be_replaced_is_left_and_reported():
    model = tiny("mixtral", hidden_act="relu")
    ids = torch.tensor([[1, 2, 3]])
    wanted = model(ids).logits
    report = opforge.patch(model)
    assert report.left["model.layers.0.mlp.experts"] == "its activation is ReLU"
    assert report.left["model.layers.0.mlp.gate"] == "its experts are left"
    torch.testing.assert_close(model(ids).logits, wanted, rtol=1e-3, atol=1e-3)


def test_hooks_and_subclasses_still_run():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = tiny("llama")
    model.model.layers[0].mlp.up_proj.__class__ = Doubled
    model.model.layers[1].mlp.gate_proj.register_forward_hook(lambda module, args, out: -out)
    ids = torch.tensor([[1, 2, 3]])
    wanted = model(ids).logits
    assert opforge.patch(model).left["model.layers.0.mlp.up_proj"] == "no operator for Doubled"
    torch.testing.assert_close(model(ids).logits, wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", ["mixtral", "qwen3"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_windows_and_caches_with_left_padding(family, cache, best):
    windows = {"use_sliding_window": True, "max_window_layers": 2} if family == "qwen3" else {}
    model = tiny(family, sliding_window=9, **windows).to(best)
    ids = torch.randint(1, 203, (3, 12), device=best)
    mask = (torch.arange(12, device=best) >= torch.tensor([[0], [3], [10]], device=best)).long()
    options = {"attention_mask": mask, "max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    options.update(cache_implementation=cache, disable_compile=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "opforge")
        assert torch.equal(patched(model).generate(ids, **options), model.generate(ids, **options))


QWEN35 = ["qwen3_5_text", "qwen3_5_moe_text"]


@pytest.mark.parametrize("family", QWEN35)
@pytest.mark.parametrize("first", ["ours", "theirs"])
def test_gated_deltanet_through_prefill_and_cached_decode(family, first, best):
    """The two models take turns with one cache."""
    model = tiny(family).to(best)
    ours, ids = patched(model), torch.randint(203, (2, 90), device=best)
    turns = cycle([ours, model] if first == "ours" else [model, ours])
    cache, logits = transformers.DynamicCache(config=model.config), []
    for piece in ids.split([2, 1, 1, 70, 12, 1, 1, 2], dim=1):
        logits.append(next(turns)(piece, past_key_values=cache).logits)
    torch.testing.assert_close(torch.cat(logits, 1), model(ids).logits, rtol=1e-3, atol=1e-3)
    assert not operators_of(ours) & {"aten::convolution", "aten::exp", "aten::softplus"}


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"num_beams": 3}], ids=str)
def test_gated_deltanet_under_other_caches(options):
    model, ids = tiny("qwen3_5_text"), torch.randint(1, 203, (2, 9))
    options = {"max_new_tokens": 6, "do_sample": False, "disable_compile": True, **options}
    assert torch.equal(patched(model).generate(ids, **options), model.generate(ids, **options))


def test_a_cache_that_keeps_past_states_stays_right_and_warns():
    model, ids = tiny("qwen3_5_text"), torch.randint(203, (1, 9))
    cache = transformers.DynamicCache(config=model.config)
    cache.activate_past_recording()
    with pytest.warns(UserWarning, match="PyTorch's Gated DeltaNet runs"):
        logits = patched(model)(ids, past_key_values=cache).logits
    torch.testing.assert_close(logits, model(ids).logits, rtol=1e-3, atol=1e-3)


def test_gated_deltanet_keeps_packed_sequences_apart():
    layer, x = patched(tiny("qwen3_5_text")).model.layers[0].linear_attn, torch.randn(1, 9, 64)
    packed = layer(x, cu_seq_lens_q=torch.tensor([0, 5, 9]))
    torch.testing.assert_close(packed, torch.cat([layer(x[:, :5]), layer(x[:, 5:])], 1))


def test_a_convolution_that_is_too_wide_is_left():
    left = opforge.patch(tiny("qwen3_5_text", linear_conv_kernel_dim=5)).left
    for name in ("linear_attn", "linear_attn.conv1d"):
        assert "convolution is not 2 to 4 wide" in left[f"model.layers.0.{name}"]


@pytest.mark.parametrize(
    "inputs",
    [
        {"attention_mask": torch.tensor([[1, 1, 0, 0, 1, 1]])},
        {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]]), "use_cache": False},
        {"attention_mask": torch.ones(1, 1, 6, 6, dtype=torch.bool)},
    ],
    ids=["gap", "packed", "custom"],
)
def test_other_masks_stay_right_and_warn(inputs):
    model, ids = tiny("llama"), torch.randint(203, (1, 6))
    with pytest.warns(UserWarning, match="PyTorch's attention runs"):
        logits = patched(model)(ids, **inputs).logits
    torch.testing.assert_close(logits, model(ids, **inputs).logits, rtol=1e-3, atol=1e-3)


def bidirectional(model, ids, keep, window=None):
    """The logits of an unpatched model under a mask that is spelled out."""
    distance = (torch.arange(ids.shape[1]) - torch.arange(ids.shape[1])[:, None]).abs()
    mask = keep.bool()[:, None, None] & (distance < (window or ids.shape[1])).to(ids.device)
    return model(ids, attention_mask=mask).logits


@pytest.mark.filterwarnings("ignore:opforge.*PyTorch's attention runs")
@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("how", ["attribute", "argument"])
def test_attention_that_is_not_causal(how, window, best):
    model = tiny("mixtral", sliding_window=window).to(best)
    ids, keep = torch.randint(203, (3, 12), device=best), torch.ones(3, 12, device=best).long()
    keep[1, :5] = keep[2, 7:] = 0
    ours = patched(model)
    for layer in ours.model.layers:
        if how == "attribute":
            layer.self_attn.is_causal = False
        else:
            layer.self_attn.forward = partial(layer.self_attn.forward, is_causal=False)
    with Operators() as seen:
        logits = ours(ids, attention_mask=keep).logits[keep == 1]
    assert ("opforge::paged_attention" in seen) == (window is None)
    wanted = bidirectional(model, ids, keep, window)[keep == 1]
    torch.testing.assert_close(logits, wanted, rtol=1e-3, atol=1e-3)


def test_a_softcap_is_applied():
    """At a cap near zero, every key weighs the same, as with queries of zero."""
    model, ids = tiny("llama"), torch.randint(203, (1, 6))
    logits = patched(model)(ids, softcap=1e-6).logits
    for layer in model.model.layers:
        layer.self_attn.scaling = 1e-9
    torch.testing.assert_close(logits, model(ids).logits, rtol=1e-3, atol=1e-3)


def test_dropout_is_applied():
    model, ids = tiny("llama", attention_dropout=0.5).train(), torch.randint(203, (1, 6))
    torch.manual_seed(1)
    wanted = model(ids).logits
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match="dropout, so PyTorch's attention runs"):
        logits = patched(model)(ids).logits
    torch.testing.assert_close(logits, wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("llama", {"output_attentions": True}, "attention are not applied: 'output_attentions'"),
        ("llama", {"alibi": torch.ones(4)}, "attention are not applied: 'alibi'"),
        ("qwen3_5_text", {"cu_seq_lens_q": torch.tensor([0, 2, 6])}, "DeltaNet .* 'cu_seq_lens_q'"),
    ],
)
def test_arguments_that_are_not_applied_are_named(family, arguments, message):
    with pytest.warns(UserWarning) as caught:
        patched(tiny(family))(torch.randint(203, (1, 6)), **arguments)
    assert any(re.search(message, str(warning.message)) for warning in caught)


def test_a_multimodal_model_keeps_its_vision_attention():
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 64,
    }
    config = transformers.Qwen3_5Config(
        text_config={**SIZES, **FAMILIES["qwen3_5_text"]}, vision_config=vision
    )
    model, ids = (
        transformers.Qwen3_5ForConditionalGeneration(config).eval(),
        torch.randint(203, (2, 7)),
    )
    ours = patched(model)
    torch.testing.assert_close(ours(ids).logits, model(ids).logits, rtol=1e-3, atol=1e-3)
    assert "opforge::paged_attention" in operators_of(ours)
    assert ours.model.visual.config._attn_implementation == "sdpa"


def test_other_models_are_refused():
    with pytest.raises(ValueError, match=r"patch: model must be .* got Linear of type None"):
        opforge.patch(torch.nn.Linear(2, 2))


@pytest.mark.slow
def test_a_real_checkpoint_generates_the_same_tokens():
    model, tokenizer = real_layers.load_checkpoint()
    messages = [{"role": "user", "content": "Explain in two sentences why the sky is blue."}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    options = {"max_new_tokens": 48, "min_new_tokens": 48, "do_sample": False}
    wanted = model.generate(**prompt, **options)
    assert opforge.patch(model).replaced["lm_head"] == "linear"
    assert torch.equal(model.generate(**prompt, **options), wanted)


def assert_as_close_as_transformers(model, call):
    """`model` is in float32, with weights that bfloat16 holds exactly."""
    exact = call(model)
    # Not model.bfloat16(), which would round the rotary frequencies too.
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    theirs = (call(model) - exact).norm() / exact.norm()
    opforge.patch(model)
    ours = (call(model) - exact).norm() / exact.norm()
    print(f"relative error: transformers {theirs:.5f}, opforge {ours:.5f}")
    assert 0 < ours <= MARGIN * theirs


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(real_layers.LAYERS)))
def test_real_layers_in_bfloat16(index, best):
    config, layers = real_layers.load()
    weights, hidden = layers[index]
    config = transformers.LlamaConfig(**{**json.loads(config), "num_hidden_layers": 1})
    model = transformers.LlamaModel(config).eval()
    model.layers[0].load_state_dict(weights)
    hidden = hidden.bfloat16().to(best)
    assert_as_close_as_transformers(
        model.to(best), lambda m: m(inputs_embeds=hidden.to(m.dtype)).last_hidden_state.float()
    )


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.huge
@pytest.mark.parametrize("routing", ["free", "pinned"])
def test_a_full_width_qwen35_moe_in_bfloat16(routing):
    """Rounding flips some choices of experts, which swamps all other error unless it is pinned."""
    config = transformers.Qwen3_5MoeTextConfig(num_hidden_layers=4)
    assert (config.hidden_size, config.num_experts, config.moe_intermediate_size) == (
        2048,
        256,
        512,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    first_run = {}
    for layer in model.model.layers if routing == "pinned" else ():
        layer.mlp.gate.register_forward_hook(lambda gate, _, out: first_run.setdefault(gate, out))
    ids = torch.randint(config.vocab_size, (1, 1024), device="cuda")
    assert_as_close_as_transformers(model, lambda m: m(ids).logits.float())
