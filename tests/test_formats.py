"""Quantised checkpoints as people publish them, against transformers on the same weights."""

import json
import re
import zlib

import pytest
import torch

import opforge
from opforge import Int4Weight
from quantised_models import (
    FORMATS,
    WIDE,
    fp8,
    gpt_oss_checkpoint,
    int4,
    nvfp4,
    pack,
    publish,
    quantised_checkpoint,
    random_int4,
    read_tensors,
    write_tensors,
)
from tiny_models import assert_matches, edit, load, prompts_of, tiny

pytestmark = pytest.mark.filterwarnings("error:opforge")

EXPERTS = r"experts\.\d+\.\w+_proj"
COMPRESSED = "compressed-tensors"
HYBRID = {"family": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64}


def repacked(method, tensors, **options):
    if method == "awq":
        return Int4Weight.from_awq(**tensors)
    if method == COMPRESSED:
        given = {name: t for name, t in tensors.items() if name != "weight_shape"}
        return Int4Weight.from_compressed_tensors(**given)
    return Int4Weight.from_gptq(**tensors, v2=method == "gptq_v2", **options)


@pytest.mark.parametrize("method", ["gptq", "gptq_v2", "awq", COMPRESSED])
@pytest.mark.parametrize(("k", "group"), [(256, 32), (256, 128), (192, 96), (160, 64), (96, 96)])
@pytest.mark.parametrize("order_seed", [None, 1])
def test_published_packings(method, k, group, order_seed, device):
    order_seed = None if method == "awq" else order_seed
    tensors, weights = random_int4(method, 24, k, group, order_seed=order_seed)
    packed = repacked(method, {name: t.to(device) for name, t in tensors.items()})
    assert packed.shape == (24, k)
    assert torch.equal(packed.dequantize().cpu(), weights)
    assert torch.equal(opforge.linear(torch.eye(k, device=device), packed).cpu(), weights.T)


def test_a_zero_point_of_0_borrows_from_the_next():
    qzeros = torch.tensor([[0x87653F32 - 2**32]], dtype=torch.int32)
    weight = Int4Weight.from_gptq(torch.zeros(4, 8, dtype=torch.int32), qzeros, torch.ones(1, 8))
    assert (-weight.dequantize()[:, 0]).tolist() == [3, 4, 0, 5, 6, 7, 8, 9]


@pytest.mark.parametrize("stored_zero", [7, 8])
def test_symmetric_means_8_whatever_is_stored(stored_zero):
    tensors, weights = random_int4("gptq", 24, 128, 64, stored_zero)
    assert torch.equal(repacked("gptq", tensors, sym=True).dequantize(), weights)


def test_bad_packings_are_refused():
    tensors, _ = random_int4("gptq", 24, 256, 64)
    for change, message in [
        ({"g_idx": tensors["g_idx"].clamp(max=2)}, "g_idx must give 64 columns to each group"),
        ({"qweight": tensors["qweight"].float()}, "qweight must be matrices of int32, got torch.f"),
        ({"scales": tensors["scales"][:, :8]}, r"must have shape \[4, 24\], got \[4, 8\]"),
        ({"group_size": 32}, r"must have shape \[8, 24\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            Int4Weight.from_gptq(**{**tensors, **change})
    with pytest.raises(ValueError, match="32 must divide K and the group size, got 48 and 128"):
        Int4Weight.quantize(torch.ones(4, 48))


def assert_runs_quantised(folder, model, device="cpu", share=0.9):
    llm = load(folder, device)
    assert_matches(llm, model, prompts_of(70, 1, 9), max_new_tokens=4)
    assert llm.memory.weights < share * sum(p.nbytes for p in model.parameters())


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    "options", [{"family": "llama"}, {"family": "phi3"}, HYBRID], ids=["dense", "fused", "experts"]
)
def test_each_format(form, options, best, tmp_path):
    assert_runs_quantised(tmp_path, quantised_checkpoint(tmp_path, form, **options), best)


VARIANTS = {
    "fused experts": (fp8(), {**WIDE, "fused": True}),
    "part blocks": (fp8(), {"family": "llama", "hidden_size": 192, "intermediate_size": 200}),
    "one group": (int4("gptq_v2", -1), {"family": "mixtral", "only": r"_proj|w\d"}),
    "groups of 32": (int4("awq", 32), {"family": "qwen3"}),
    "int4 by channel": (int4(COMPRESSED, -1, stored_zero=8), {"family": "qwen3_moe"}),
    "symmetric as AutoGPTQ stores it": (int4("gptq", stored_zero=7), {"family": "qwen3"}),
    "a quantised head": (
        int4("gptq"),
        {"family": "qwen3", "only": "_proj|head", "vocab_size": 208},
    ),
    "act-order": (int4("gptq", 32, act_order=True), {"family": "llama"}),
    "act-order experts": (
        int4("gptq", 32, act_order=True),
        {**HYBRID, "moe_intermediate_size": 96},
    ),
    "weight_g_idx": (int4(COMPRESSED, 32, act_order=True), {"family": "qwen3_moe"}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(name, best, tmp_path):
    form, options = VARIANTS[name]
    assert_runs_quantised(tmp_path, quantised_checkpoint(tmp_path, form, **options), best)


def numbered_shard(name):
    """An expert's tensors end up in several."""
    return f"model.safetensors-0000{zlib.crc32(name.encode()) % 3 + 1}-of-00003.safetensors"


def shard_of_layer(name):
    layer = re.search(r"language_model\.layers\.(\d+)", name)
    return f"layers-{layer[1]}.safetensors" if layer else "outside.safetensors"


@pytest.mark.parametrize("form", ["gptq", "awq", COMPRESSED])
@pytest.mark.parametrize("piece_bytes", [1, 31000])
def test_experts_are_read_alone_or_several_at_once(form, piece_bytes, best, tmp_path, monkeypatch):
    monkeypatch.setattr("opforge._models.loader.PIECE_BYTES", piece_bytes)  # Of 10,240 each.
    assert_runs_quantised(tmp_path, quantised_checkpoint(tmp_path, form, **WIDE), best)


def test_qwen35_gptq_int4_as_published(best, tmp_path):
    packer, config = int4("gptq", 128, stored_zero=8)
    excluded = ("attn", "shared_expert", "mtp", "visual")
    config["dynamic"] = {"lm_head": {}, **{f"-:.*{word}.*": {} for word in excluded}}
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128}
    model = quantised_checkpoint(tmp_path, (packer, config), only=EXPERTS, **sizes)
    publish(tmp_path, numbered_shard)
    assert_runs_quantised(tmp_path, model, best, share=0.5)


def test_qwen36_fp8_as_published(best, tmp_path):
    packer, config = fp8()
    config |= {"fmt": "e4m3", "modules_to_not_convert": ["lm_head", "model.layers.9.mlp.gate"]}
    model = quantised_checkpoint(tmp_path, (packer, config), **WIDE)
    publish(tmp_path, shard_of_layer)
    assert_runs_quantised(tmp_path, model, best, share=0.5)


def test_the_stored_g_idx_decides(tmp_path):
    packer, config = int4("gptq", 32, act_order=True)
    model = quantised_checkpoint(tmp_path, (packer, {**config, "desc_act": False}), "llama")
    assert_runs_quantised(tmp_path, model)


def test_an_old_gptq_checkpoint(tmp_path):
    """With its settings in a file of their own, biases of zero, and no g_idx."""
    model = quantised_checkpoint(tmp_path, int4("gptq", 32, stored_zero=7), "qwen3")
    edit(tmp_path / "config.json", quantization_config=None)
    settings = {"bits": 4, "group_size": 32, "sym": True, "model_name_or_path": None}
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    tensors = read_tensors(tmp_path)
    for name in [name for name in tensors if name.endswith("g_idx")]:
        del tensors[name]
        scales = tensors[name.replace("g_idx", "scales")]
        tensors[name.replace("g_idx", "bias")] = torch.zeros_like(scales[0])
    write_tensors(tmp_path, tensors)
    assert_runs_quantised(tmp_path, model)


def test_overrides_for_some_modules(best, tmp_path):
    """The first pattern that matches counts."""
    (usual, config), (finer, _) = int4("gptq", 64), int4("gptq", 32, stored_zero=8)

    def packer(name, shape):
        return (finer if re.search(r"layers\.[01]\..*(k|up|down)_proj", name) else usual)(
            name, shape
        )

    config["dynamic"] = {
        r"-:model\.layers\.3\.": {},
        r"+:model\.layers\.[01]\..*(k|up|down)_proj": {"group_size": 32, "sym": True},
        r"model\.layers\.0\..*k_proj": {"bits": 8},
    }
    only = r"layers\.[012]\..*_proj"
    model = quantised_checkpoint(tmp_path, (packer, config), "llama", only, intermediate_size=128)
    assert_runs_quantised(tmp_path, model, best)


def test_what_no_kernel_takes_is_dequantised_and_named(tmp_path):
    (usual, config), (wider, _) = int4("gptq"), int4("gptq", bits=8)

    def packer(name, shape):
        return (wider if "o_proj" in name else usual)(name, shape)

    config["dynamic"] = {".*o_proj": {"bits": 8}}
    model = quantised_checkpoint(tmp_path, (packer, config), "qwen3")
    with pytest.warns(UserWarning, match="no kernel takes .*layers.0.self_attn.o_proj.weight"):
        assert_runs_quantised(tmp_path, model)


def test_zero_points_that_autogptq_has_overwritten_are_named(tmp_path):
    packer, config = int4("gptq")
    quantised_checkpoint(tmp_path, (packer, {**config, "meta": None}), "qwen3")
    tensors = read_tensors(tmp_path)
    lost = pack(torch.tensor([2, 3, 15, 15, 15, 15, 15, 15]), 0)
    tensors["model.layers.2.mlp.up_proj.qzeros"][0, 3] = lost
    write_tensors(tmp_path, tensors)
    with pytest.warns(UserWarning, match="layers.2.mlp.up_proj.qzeros .* AutoGPTQ overwrote"):
        load(tmp_path)


@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16"]
)
@torch.no_grad()
def test_what_compressed_tensors_itself_writes(preset, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    model = tiny("qwen3", hidden_size=256, intermediate_size=384)
    wanted = tiny("qwen3", hidden_size=256, intermediate_size=384)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            step = 0.002 if scheme.weights.num_bits == 8 else 0.04
            scale = module.weight_scale.copy_(step * (1 + torch.rand(module.weight_scale.shape)))
            if (overall := getattr(module, "weight_global_scale", None)) is not None:
                scale.copy_((scale.float() * overall.fill_(3000)).to(torch.float8_e4m3fn))
            zero = getattr(module, "weight_zero_point", None)
            if zero is not None:
                zero.copy_(torch.randint(-2, 3, zero.shape) * (not scheme.weights.symmetric))
            rounded = quantization.fake_quantize(
                module.weight, scale, zero, scheme.weights, global_scale=overall
            )
            wanted.get_submodule(name).weight.copy_(rounded)
            module.quantization_status = quantization.QuantizationStatus.FROZEN
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_runs_quantised(tmp_path, wanted, share=0.5)


def group(**weights):
    return {"quant_method": COMPRESSED, "config_groups": {"a": {"weights": weights}}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method must be one of fp8, .* 'bitsandbytes'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo .* got 'NVFP4_AWQ'"),
        (
            {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"a": {"quant_algo": "INT8"}},
            },
            "quantized_layers.a.quant_algo .* got 'INT8'",
        ),
        (group(num_bits=4, type="float", group_size=32), "group_size must be 16, got 32"),
        ({"quant_method": "gptq", "bits": 8}, "bits must be 4, got 8"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "gptq or gptq_v2, got 'marlin'"),
        ({"quant_method": "gptq", "dynamic": {"(": {}}}, "dynamic must have regular expressions"),
        ({"quant_method": "awq", "version": "GEMV"}, "version must be gemm, got 'GEMV'"),
        ({"quant_method": "awq", "group_size": 16}, "group_size must be -1 or a multiple of 32"),
        ({"quant_method": "fp8"}, r"weight_block_size must be \[128, 128\], got None"),
        ({"quant_method": COMPRESSED, "format": "mxfp4-pack-quantized"}, "got 'mxfp4-pack"),
        (group(num_bits=8, type="int"), "config_groups.a.weights.num_bits must be 4, got 8"),
        ({**group(num_bits=4), "transform_config": {"a": 1}}, "transform_config must be empty"),
    ],
)
def test_other_quantisations_are_refused_by_name(config, message, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    edit(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(ValueError, match=rf"config.json: quantization_config\..*{message}"):
        load(tmp_path)


def test_modelopts_own_file(tmp_path):
    model = quantised_checkpoint(tmp_path, "modelopt", "qwen3_moe")
    edit(tmp_path / "config.json", quantization_config=None)
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
    file = tmp_path / "hf_quant_config.json"
    file.write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": settings}))
    assert_runs_quantised(tmp_path, model)
    edit(file, quantization={"quant_algo": "W4A8_AWQ"})
    with pytest.raises(ValueError, match=r"hf_quant_config.json: quantization.quant_algo .*W4A8"):
        load(tmp_path)


def test_nvidias_qwen36_as_published(best, tmp_path):
    packer, config = nvfp4("modelopt", in_fp8="_attn")
    layers = {"lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
    layers["model.language_model.layers.0.linear_attn.out_proj"] = {"quant_algo": "FP8"}
    config |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    model = quantised_checkpoint(tmp_path, (packer, config), only="_proj|_qkv|_z|head", **WIDE)
    publish(tmp_path, numbered_shard)
    assert_runs_quantised(tmp_path, model, best, share=0.25)


def test_gpt_oss_as_published(best, tmp_path):
    model = gpt_oss_checkpoint(tmp_path)
    rope = json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    older = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "rope_parameters": None}
    repeats = {"experts_per_token": 2, "initial_context_length": 4096, "swiglu_limit": 7.0}
    edit(tmp_path / "config.json", **older, **repeats)
    assert_runs_quantised(tmp_path, model, best, share=0.35)


def test_a_global_scale_past_the_limit_is_refused(tmp_path):
    quantised_checkpoint(tmp_path, "nvfp4-pack-quantized", "qwen3")
    name = "model.layers.1.mlp.up_proj.weight_global_scale"
    write_tensors(tmp_path, read_tensors(tmp_path) | {name: torch.zeros(1)})
    with pytest.raises(ValueError, match=f"{name} must multiply by less than 256, got inf"):
        load(tmp_path)


@pytest.mark.parametrize("form", ["fp8", "gptq", "fp8 by channel"])
def test_quantised_tensors_without_their_config_are_refused(form, tmp_path):
    quantised_checkpoint(tmp_path, form, "llama")
    edit(tmp_path / "config.json", quantization_config=None)
    with pytest.raises(ValueError, match=r"layers.0.self_attn.[qkv]_proj.weight"):
        load(tmp_path)


@pytest.mark.parametrize("form", ["fp8", int4("gptq", act_order=True)], ids=["fp8", "act-order"])
def test_loading_ignores_the_default_device(form, tmp_path):
    quantised_checkpoint(tmp_path, form, **WIDE)
    with torch.device("meta"):
        loaded = opforge.LLM(tmp_path, device="cpu")
    got, wanted = (
        llm.generate([[1, 2, 3]], max_new_tokens=4, temperature=0)[0].token_ids
        for llm in (loaded, opforge.LLM(tmp_path, device="cpu"))
    )
    assert got == wanted
