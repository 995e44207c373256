"""Small checkpoints in the published quantised layouts, packed from their definitions."""

import re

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


def pack(values, dim, order=range(8)):
    """Eight values to an int32, with value order[i] of them in nibble i."""
    eights = values.long().movedim(dim, -1).unflatten(-1, (-1, 8))
    words = sum(eights[..., source] << 4 * nibble for nibble, source in enumerate(order))
    return words.to(torch.int32).movedim(-1, dim).contiguous()


def random_int4(method, n, k, group, deviation=0.05):
    """The tensors of one layer, and the weights [n, k] that they stand for."""
    groups = -(-k // group)
    values, zeros = torch.randint(16, (k, n)), torch.randint(5, 11, (groups, n))
    zeros[0, :2] = torch.tensor([0, 15])
    scales = (deviation / 5 * (0.5 + torch.rand(groups, n))).half()
    of_column = torch.arange(k) // group
    weights = ((values - zeros[of_column]) * scales[of_column].float()).T.contiguous()
    if method == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {
            "qweight": pack(values, 1, order),
            "qzeros": pack(zeros, 1, order),
            "scales": scales,
        }, weights
    qzeros = pack((zeros - int(method == "gptq")) % 16, 1)
    return {
        "qweight": pack(values, 0),
        "qzeros": qzeros,
        "scales": scales,
        "g_idx": of_column.int(),
    }, weights


def random_fp8(*shape):
    *leading, n, k = shape
    data = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scale = (5e-4 * (0.5 + torch.rand(*leading, -(-n // 128), -(-k // 128)))).bfloat16()
    each = scale[..., torch.arange(n) // 128, :][..., torch.arange(k) // 128]
    return data, scale, data.float() * each.float()


def quantised_checkpoint(
    folder,
    method,
    family="qwen3_5_moe_text",
    only="_proj|_qkv|_z",
    group=64,
    fused=False,
    **changes,
):
    """Saves it, and returns transformers' model of the dequantised weights."""
    tiny(family, **changes).save_pretrained(folder, save_original_format=not fused)
    plain, stored = load_file(folder / "model.safetensors"), {}
    plain = {name: tensor.clone() for name, tensor in plain.items()}
    for name, tensor in plain.items():
        if not re.search(rf"({only})(\.weight)?$", name):
            stored[name] = tensor
        elif method == "fp8":
            stored[name], stored[name + "_scale_inv"], plain[name] = random_fp8(*tensor.shape)
        else:
            packed, plain[name] = random_int4(
                method, *tensor.shape, group if group > 0 else tensor.shape[1]
            )
            stored.update({name.removesuffix("weight") + key: t for key, t in packed.items()})
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    (folder / "model.safetensors").unlink()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = {
        "quant_method": method.removesuffix("_v2"),
        "bits": 4,
        "group_size": group,
        "checkpoint_format": method,
    }
    if method == "fp8":
        config = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        }
    edit(folder / "config.json", quantization_config=config)
    return model
