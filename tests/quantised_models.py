"""Small checkpoints in the published quantised layouts, packed from their definitions."""

import json
import re
import zlib
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file

from tiny_models import edit, tiny

# Sizes at which four ranks still get whole blocks of scales.
WIDE = {
    "hidden_size": 160,
    "head_dim": 128,
    "linear_value_head_dim": 128,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 512,
    "initializer_range": 0.05,
}


def pack(values, dim, order=None, bits=4):
    """As many values to an int32 as fit, with value order[i] of them in place i from the lowest."""
    order = order or range(32 // bits)
    runs = values.long().movedim(dim, -1).unflatten(-1, (-1, len(order)))
    words = sum(runs[..., source] << bits * place for place, source in enumerate(order))
    return words.to(torch.int32).movedim(-1, dim).contiguous()


def random_int4(method, n, k, group, stored_zero=None, order_seed=None, bits=4):
    """The tensors of one layer, and the weights [n, k] that they stand for. With `stored_zero` they
    are symmetric, and GPTQ's qzeros hold that. With `order_seed` they are in act-order."""
    group, middle = group if group > 0 else k, 2 ** (bits - 1)
    groups = -(-k // group)
    values, zeros = torch.randint(2 * middle, (k, n)), middle + torch.randint(-3, 3, (groups, n))
    zeros[0, :2] = torch.tensor([0, 2 * middle - 1])
    if stored_zero is not None:
        zeros[:] = middle
    scales = (0.08 / middle * (0.5 + torch.rand(groups, n))).half()
    g_idx = (torch.arange(k) // group).int()
    if order_seed is not None:
        g_idx = g_idx[torch.randperm(k, generator=torch.Generator().manual_seed(order_seed))]
    weights = ((values - zeros[g_idx]) * scales[g_idx].float()).T.contiguous()

    if method == "awq":
        qweight, qzeros = (pack(x, 1, (0, 2, 4, 6, 1, 3, 5, 7)) for x in (values, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, weights
    if method == "compressed-tensors":
        tensors = {"weight_packed": pack(values.T, 1), "weight_scale": scales.T.contiguous()}
        if stored_zero is None:
            tensors["weight_zero_point"] = pack(zeros.T, 0)
        if order_seed is not None:
            tensors["weight_g_idx"] = g_idx
        return {**tensors, "weight_shape": torch.tensor([n, k])}, weights
    qzeros = pack(zeros, 1, bits=bits)
    if stored_zero is not None:
        qzeros = pack(torch.full_like(zeros, stored_zero), 1, bits=bits)
    elif method == "gptq":  # GPTQModel subtracts from the whole word.
        qzeros -= pack(torch.ones_like(zeros), 1, bits=bits)
    qweight = pack(values, 0, bits=bits)
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales, "g_idx": g_idx}, weights


def random_fp8(*shape, block=(128, 128)):
    *leading, n, k = shape
    data = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scale = (5e-4 * (0.5 + torch.rand(*leading, -(-n // block[0]), -(-k // block[1])))).bfloat16()
    each = scale[..., torch.arange(n) // block[0], :][..., torch.arange(k) // block[1]]
    return data, scale, data.float() * each.float()


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_e2m1(*shape):
    """Two codes to a byte, and their values."""
    codes = torch.randint(16, shape)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), E2M1[codes]


def random_mxfp4(*shape):
    """The blocks, their scales, and the weights that they stand for."""
    data, values = random_e2m1(*shape[:-1], shape[-1] // 32, 32)
    scales = torch.randint(120, 124, data.shape[:-1])
    return data, scales.byte(), (values * 2.0 ** (scales[..., None] - 127)).flatten(-2)


def random_nvfp4(*shape):
    """The codes, their scales, a global scale for each matrix, and the weights."""
    data, values = random_e2m1(*shape)
    scale = (448 * torch.rand(*shape[:-1], shape[-1] // 16)).to(torch.float8_e4m3fn)
    overall = 1e-4 * (0.5 + torch.rand(shape[:-2]))
    factors = scale.float().repeat_interleave(16, -1) * overall[..., None, None]
    return data, scale, overall, values * factors


def _input_of(name):
    """A number that is the same for the projections of one input."""
    shared = re.sub(r"([qkv]|gate|up)_proj\.|w[13]\.|in_proj_\w+", "", name)
    return zlib.crc32(shared.encode())


def int4(method, group=64, act_order=False, **options):
    """A packer, which takes a module's name and shape, and the config that goes with it."""

    def packer(name, shape):
        seed = _input_of(name) if act_order else None
        tensors, weights = random_int4(method, *shape, group, order_seed=seed, **options)
        return {name.removesuffix("weight") + key: t for key, t in tensors.items()}, weights

    is_symmetric = "stored_zero" in options
    if method == "compressed-tensors":
        weights = {"num_bits": 4, "type": "int", "symmetric": is_symmetric, "strategy": "channel"}
        if group > 0:
            weights |= {"strategy": "group", "group_size": group}
        return packer, _compressed("pack-quantized", weights, None)
    config = {"quant_method": method.removesuffix("_v2"), "bits": 4, "group_size": group}
    if method == "awq":
        return packer, {**config, "version": "GEMM", "zero_point": True}
    config |= {"sym": is_symmetric, "desc_act": act_order, "damp_percent": 0.01}
    if not is_symmetric:
        config |= {"checkpoint_format": method, "meta": {"quantizer": ["gptqmodel:2.2.0"]}}
    return packer, config


def _compressed(form, weights, inputs):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }


def fp8(strategy=None):
    """Block FP8, or with a strategy, compressed-tensors'."""

    def packer(name, shape):
        block = {"tensor": shape, "channel": (1, shape[-1])}.get(strategy, (128, 128))
        data, scale, weights = random_fp8(*shape, block=block)
        if strategy == "tensor":
            inputs = name.removesuffix("weight") + "input_scale"
            return {name: data, f"{name}_scale": scale[0].float(), inputs: torch.ones(1)}, weights
        return {name: data, name + ("_scale" if strategy else "_scale_inv"): scale}, weights

    if strategy is None:
        blocks = {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        return packer, {"quant_method": "fp8", **blocks}
    weights = {"num_bits": 8, "type": "float", "strategy": strategy, "symmetric": True}
    inputs = {**weights, "strategy": "token", "dynamic": strategy != "tensor"}
    if strategy == "block":
        weights["block_structure"] = [128, 128]
    return packer, _compressed("float-quantized", weights, inputs)


def nvfp4(method, in_fp8="^$"):
    """Under ModelOpt, the modules that match `in_fp8` have one scale."""

    def packer(name, shape):
        stem, one = name.removesuffix("weight"), torch.tensor(1.0)
        if re.search(in_fp8, name):
            data, scale, weights = random_fp8(*shape, block=shape)
            stored = {"weight": data, "weight_scale": scale[0, 0].float(), "input_scale": one}
            return {stem + key: t for key, t in stored.items()}, weights
        data, scale, overall, weights = random_nvfp4(*shape)
        stored = {"weight": data, "weight_scale_2": overall, "input_scale": one}
        if method != "modelopt":
            stored = {"weight_packed": data, "weight_global_scale": 1 / overall[None]}
            stored["input_global_scale"] = one[None]
        return {stem + key: t for key, t in (stored | {"weight_scale": scale}).items()}, weights

    weights = {"num_bits": 4, "type": "float", "group_size": 16, "dynamic": False}
    if method != "modelopt":
        weights["strategy"] = "tensor_group"
        return packer, _compressed("nvfp4-pack-quantized", weights, weights | {"dynamic": "local"})
    return packer, {
        "quant_method": method,
        "quant_algo": "NVFP4",
        "config_groups": {"group_0": {"weights": weights, "targets": ["Linear"]}},
        "ignore": ["lm_head"],
        "producer": {"name": "modelopt", "version": "0.37.0"},
    }


def mxfp4():
    """For gpt-oss's experts, which transformers holds transposed."""

    def packer(name, shape):
        blocks, scales, weights = random_mxfp4(shape[0], shape[2], shape[1])
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, weights.mT.contiguous()

    return packer, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}


def gpt_oss_checkpoint(folder, **changes):
    return quantised_checkpoint(folder, mxfp4(), "gpt_oss", r"experts\.\w+_proj", **changes)


FORMATS = {
    "modelopt": partial(nvfp4, "modelopt"),
    "nvfp4-pack-quantized": partial(nvfp4, "compressed-tensors"),
    "fp8": fp8,
    **{f"fp8 by {unit}": partial(fp8, unit) for unit in ("block", "channel", "tensor")},
    **{name: partial(int4, name) for name in ("gptq", "gptq_v2", "awq", "compressed-tensors")},
}


def quantised_checkpoint(
    folder, form, family="qwen3_5_moe_text", only="_proj|_qkv|_z", fused=False, **changes
):
    """Saves it, and returns transformers' model of the dequantised weights. `form` is a name, or
    a packer and its config."""
    packer, config = FORMATS[form]() if isinstance(form, str) else form
    tiny(family, **changes).save_pretrained(folder, save_original_format=not fused)
    plain, stored = read_tensors(folder), {}
    for name, tensor in plain.items():
        if re.search(rf"({only})(\.weight)?$", name):
            packed, plain[name] = packer(name, tensor.shape)
            stored |= packed
        else:
            stored[name] = tensor
    write_tensors(folder, plain)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    write_tensors(folder, stored)
    edit(folder / "config.json", quantization_config=config)
    return model


def read_tensors(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def write_tensors(folder, tensors, shard_of=None):
    """In place of model.safetensors: one file, or the shards that `shard_of` names."""
    (folder / "model.safetensors").unlink(missing_ok=True)
    files = {name: shard_of(name) if shard_of else "model.safetensors" for name in tensors}
    for file in set(files.values()):
        own = {name: t.clone() for name, t in tensors.items() if files[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    if shard_of:
        index = {"metadata": {}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def publish(folder, shard_of):
    """Lays a text model out as Qwen3.5's releases are, with vision and a draft head."""
    tensors = {
        name.replace("model.", "model.language_model.", 1): tensor
        for name, tensor in read_tensors(folder).items()
    }
    others = ("model.visual.merger.norm.weight", "mtp.norm.weight", "mtp.fc.weight")
    write_tensors(folder, tensors | dict.fromkeys(others, torch.ones(8).bfloat16()), shard_of)
    text = json.loads((folder / "config.json").read_text())
    outer = {key: text.pop(key, None) for key in ("quantization_config", "tie_word_embeddings")}
    text |= {"attn_output_gate": True, "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
    outer |= {"model_type": text["model_type"].removesuffix("_text"), "image_token_id": 200}
    config = {**outer, "text_config": text, "vision_config": {"depth": 1}}
    (folder / "config.json").write_text(json.dumps(config))
