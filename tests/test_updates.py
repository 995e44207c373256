"""New weights, written into a loaded model."""

import pytest
import torch

from quantised_models import FORMATS, WIDE, int4, quantised_checkpoint, read_tensors
from tiny_models import (
    FAMILIES,
    assert_matches,
    generate_with_logits,
    load,
    prompts_of,
    saved,
    tiny,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_state_dict_of_transformers(family, best, tmp_path):
    options = {"tie_word_embeddings": family == "qwen3"}
    saved(tmp_path, family, **options)
    llm = load(tmp_path, best)
    llm.generate(prompts_of(9), max_new_tokens=3)  # On a GPU, it now has a graph.
    new = tiny(family, initializer_range=0.08, **options)
    llm.update_weights({name: tensor.to(best) for name, tensor in new.state_dict().items()})
    assert_matches(llm, new, prompts_of(9), max_new_tokens=3)


@pytest.mark.parametrize("form", FORMATS)
def test_quantised_tensors_one_by_one_through_a_reused_buffer(form, best, tmp_path):
    packer, config = FORMATS[form]()

    def another_packer(*matrix):
        packer(*matrix)  # It draws the weights itself.
        return packer(*matrix)

    quantised_checkpoint(tmp_path / "old", (packer, config), **WIDE)
    new = quantised_checkpoint(tmp_path / "new", (another_packer, config), **WIDE)
    llm = load(tmp_path / "old", best)
    _, updater = llm._parts
    for name, tensor in sorted(read_tensors(tmp_path / "new").items(), reverse=True):
        updater.write(updater.checked(name, tensor))  # As vLLM streams them.
        tensor.view(-1).view(torch.uint8).zero_()
    assert_matches(llm, new, prompts_of(9), max_new_tokens=3)


def test_wrong_tensors_are_refused_by_name(tmp_path):
    model = saved(tmp_path, "mixtral")
    llm = load(tmp_path)
    experts = "model.layers.0.mlp.experts.down_proj"
    for name, tensor, message in [
        (
            "model.layers.9.input_layernorm.weight",
            torch.ones(64),
            "no weight named 'model.layers.9",
        ),
        ("model.norm.weight", torch.ones(65), r"'model.norm.weight' must be .* \[64\], got"),
        ("model.norm.weight", torch.ones(64).int(), "got torch.int32"),
        ("model.norm.weight", [1.0] * 64, "must be a tensor with values"),
        (experts, torch.ones(7, 64, 96), "must hold every expert, got 7"),
        (experts, torch.ones(9, 64, 96), "no weight named .*experts.8"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.update_weights([("lm_head.weight", torch.ones(203, 64)), (name, tensor)])
    assert_matches(llm, model, prompts_of(9), max_new_tokens=3)


def test_a_quantised_matrix_comes_whole_and_keeps_its_order(tmp_path):
    quantised_checkpoint(tmp_path, int4("gptq", 32, act_order=True), family="llama")
    llm, stored = load(tmp_path), read_tensors(tmp_path)
    order, codes = (f"model.layers.0.mlp.down_proj.{x}" for x in ("g_idx", "qweight"))
    with pytest.raises(ValueError, match="g_idx' must stay as it is"):
        llm.update_weights({order: stored[order].flip(0)})
    with pytest.raises(ValueError, match=r"qweight' must come with .*qzeros"):
        llm.update_weights({codes: stored[codes]})


def test_what_was_quantised_on_load_is_quantised_again(best, tmp_path):
    saved(tmp_path / "old", "qwen3_5_moe_text")
    new = saved(tmp_path / "new", "qwen3_5_moe_text", initializer_range=0.08)
    llm, wanted = (load(tmp_path / name, best, quantize="fp8") for name in ("old", "new"))
    llm.update_weights(new.named_parameters())
    ours, theirs = (
        generate_with_logits(x, prompts_of(9), max_new_tokens=3)[1] for x in (llm, wanted)
    )
    assert torch.equal(ours[0], theirs[0])


def test_a_running_stream_never_goes_on_with_new_weights(tmp_path):
    model = saved(tmp_path, "llama")
    llm = load(tmp_path)
    stream = llm.stream(prompts_of(9), max_new_tokens=8, stop_tokens=())
    next(stream)
    llm.update_weights(model.state_dict())
    with pytest.raises(RuntimeError, match="ended by a later call"):
        list(stream)
