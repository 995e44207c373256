"""Forward functions for transformers' modules, and which module gets which."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opforge._integrations import gdn
from opforge._ops.elementwise import Activation, act_and_mul, gather_rows
from opforge._ops.gemm import linear
from opforge._ops.moe import fused_moe, moe_topk
from opforge._ops.norm import gated_rms_norm, rms_norm
from opforge._ops.weights import Fp8Weight, Weight
from opforge._ops.weights.fp8 import FP8_BLOCK


class Replacement(NamedTuple):
    """Without a forward function, the work is taken over elsewhere: by a parent, or for attention
    through transformers' own registry."""

    forward: Callable[..., Any] | None
    operators: str


_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def _activation(module: Any) -> Activation:
    return _ACTIVATIONS[type(module.act_fn).__name__]


def _linear(module: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, module.weight, module.bias)


def _embedding(module: nn.Embedding, input: Tensor) -> Tensor:
    return gather_rows(module.weight, input)


def _norm(module: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, module.weight, module.variance_epsilon)


def _offset_norm(module: Any, x: Tensor) -> Tensor:
    return rms_norm(x, module.weight, module.eps, weight_offset=1.0)


def _gated_norm(module: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    return gated_rms_norm(hidden_states, gate, module.weight, module.variance_epsilon)


def _mlp(module: Any, x: Tensor) -> Tensor:
    gate, up = module.gate_proj, module.up_proj
    if _is_bare_linear(gate) and _is_bare_linear(up):
        width = gate.out_features
        both = x.new_empty((*x.shape[:-1], 2 * width))
        linear(x, gate.weight, gate.bias, out=both[..., :width])
        linear(x, up.weight, up.bias, out=both[..., width:])
    else:
        both = torch.cat((gate(x), up(x)), dim=-1)
    result: Tensor = module.down_proj(act_and_mul(both, _activation(module)))
    return result


def _is_bare_linear(module: nn.Module) -> bool:
    """Whether going past the module to its weight skips nothing, such as an adapter or a hook."""
    is_ours = getattr(module.forward, "func", None) is _linear
    return is_ours and not module._forward_hooks and not module._forward_pre_hooks


def _router(module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logits = linear(hidden_states.reshape(-1, module.hidden_dim), module.weight)
    renormalize = getattr(module, "norm_topk_prob", True)
    weights, ids = moe_topk(logits, module.top_k, renormalize=renormalize)
    return logits, weights, ids


def _experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    w13, w2 = module.gate_up_proj, module.down_proj
    return fused_moe(
        hidden_states, w13, w2, top_k_weights, top_k_index, activation=_activation(module)
    )


def _fp8(module: Any, data: Tensor, scale: Tensor) -> Weight:
    if data.itemsize > 1:  # It was dequantised as it loaded.
        return data
    return Fp8Weight(data, scale, quantize_activations=module.activation_scheme == "dynamic")


def _fp8_linear(module: Any, input: Tensor) -> Tensor:
    return linear(input, _fp8(module, module.weight, module.weight_scale_inv), module.bias)


def _fp8_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    w13 = _fp8(module, module.gate_up_proj, module.gate_up_proj_scale_inv)
    w2 = _fp8(module, module.down_proj, module.down_proj_scale_inv)
    return fused_moe(
        hidden_states, w13, w2, top_k_weights, top_k_index, activation=_activation(module)
    )


_FAMILY = "transformers[.].*[.](Llama|Mixtral|Qwen3|Qwen3Moe|Qwen3_5|Qwen3_5Moe)"
_QWEN35 = "transformers[.].*[.](Qwen3_5|Qwen3_5Moe)"

# The first pattern that matches the whole of a class's qualified name decides. A subclass has a
# name of its own, so it is never mistaken for its base. Text is a reason to leave the module.
_RULES: dict[str, Replacement | str | None] = {
    "torch[.]nn[.].*[.]Linear": Replacement(_linear, "linear"),
    "torch[.]nn[.].*[.]Embedding": Replacement(_embedding, "gather_rows"),
    "transformers[.].*[.]FP8Linear": Replacement(_fp8_linear, "linear"),
    "transformers[.].*[.]FP8Experts": Replacement(_fp8_experts, "fused_moe"),
    f"{_QWEN35}RMSNorm": Replacement(_offset_norm, "rms_norm"),
    f"{_QWEN35}RMSNormGated": Replacement(_gated_norm, "gated_rms_norm"),
    f"{_FAMILY}RMSNorm": Replacement(_norm, "rms_norm"),
    f"{_FAMILY}MLP": Replacement(_mlp, "linear, act_and_mul"),
    f"{_FAMILY}TopKRouter": Replacement(_router, "linear, moe_topk"),
    f"{_FAMILY}Experts": Replacement(_experts, "fused_moe"),
    f"{_FAMILY}Attention": Replacement(None, "paged_attention"),
    f"{_QWEN35}GatedDeltaNet": Replacement(gdn.forward, "gdn_gating, gated_delta_rule"),
    f"{_FAMILY}(Text)?RotaryEmbedding": "rotary angles, and turning queries and keys by them",
    f"{_FAMILY}DecoderLayer": "residual additions",
    f"{_QWEN35}SparseMoeBlock": "gating and adding the shared expert",
    f"{_QWEN35}Vision.*": "the vision encoder, apart from its projections",
    "transformers[.]activations[.].*|torch[.]nn[.]modules[.]activation[.].*": None,
}


def _obstacle(module: Any, parent: Any, replacement: Replacement) -> str | None:
    if replacement.forward is None:
        return None if getattr(module, "head_dim", 0) <= 256 else "its heads are wider than 256"
    own_forward = module.__dict__.get("forward")
    if own_forward is not None and getattr(own_forward, "func", None) is not replacement.forward:
        return "its forward is already replaced, for instance to offload it"
    dtypes = [torch.float32, torch.float16, torch.bfloat16]
    if replacement.forward in (_fp8_linear, _fp8_experts):
        if tuple(module.block_size or ()) != (FP8_BLOCK, FP8_BLOCK):
            return "its scales are not for blocks of 128 x 128"
        if replacement.forward is _fp8_experts and module.intermediate_dim % FP8_BLOCK:
            return "128 does not divide its experts' width"
        dtypes = [torch.float32, torch.bfloat16, torch.float8_e4m3fn]
    for parameter in module.parameters(recurse=False):
        if type(parameter) is not nn.Parameter:
            return f"its weights are a {type(parameter).__name__}"
        if parameter.dtype not in dtypes:
            return f"its weights are {parameter.dtype}"
        if parameter.device.type not in ("cpu", "cuda"):
            return f"its weights are on {parameter.device.type}"
    if hasattr(module, "act_fn") and type(module.act_fn).__name__ not in _ACTIVATIONS:
        return f"its activation is {type(module.act_fn).__name__}"
    if getattr(module, "max_norm", None) is not None:
        return "it renormalises its rows"
    if getattr(module, "activation", "silu") != "silu":
        return f"its activation is {module.activation}"
    if replacement.forward is gdn.forward:
        if not 2 <= module.conv_kernel_size <= 4 or module.head_k_dim > 256:
            return "its convolution is not 2 to 4 wide, or its keys are wider than 256"
        if obstacle := _obstacle(module.conv1d, module, Replacement(_linear, "")):
            return obstacle
    # Other implementations of the experts need int64 ids, and weights of the model's dtype.
    if replacement.forward is _router and not isinstance(
        replacement_for(parent.experts, parent), Replacement
    ):
        return "its experts are left"
    return None


def replacement_for(module: nn.Module, parent: nn.Module) -> Replacement | str | None:
    """A replacement, or why there is none, or `None` for a module that only calls others."""
    if module is getattr(parent, "conv1d", None):  # Its parent goes past it to its weight.
        found = replacement_for(parent, parent)
        return Replacement(None, "causal_conv1d") if isinstance(found, Replacement) else found
    name = f"{type(module).__module__}.{type(module).__name__}"
    for pattern, rule in _RULES.items():
        if re.fullmatch(pattern, name):
            return (
                (_obstacle(module, parent, rule) or rule) if isinstance(rule, Replacement) else rule
            )
    is_leaf = next(module.children(), None) is None
    return f"no operator for {type(module).__name__}" if is_leaf else None
