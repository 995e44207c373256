"""Small random models of every family."""

import copy
import json
from itertools import product
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import opforge
from opforge._runner.executor import Executor

SIZES = {
    "vocab_size": 203,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.1,
}
DENSE = {"intermediate_size": 96}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GDN = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
NO_TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
SLIDING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"] * 2}
ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {
        "rope_type": "yarn",
        "rope_theta": 5000.0,
        "factor": 4.0,
        "original_max_position_embeddings": 512,
    },
}
GROUPED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24,
    "v_head_dim": 32,
    "kv_lora_rank": 64,
    "max_position_embeddings": 2048,
    "rope_parameters": {**ROPES["full_attention"], "mscale": 1.2, "mscale_all_dim": 0.7},
}
# By model type, which a variant's name follows.
FAMILIES = {
    "llama": {**DENSE, "mlp_bias": True, "attention_bias": True},
    "mistral": {**DENSE, "sliding_window": 20},
    "phi3": {**DENSE, "sliding_window": 20, "partial_rotary_factor": 0.75, "pad_token_id": 0},
    "qwen2": DENSE,
    "qwen3": DENSE,
    "qwen3_moe": {**DENSE, **EXPERTS, "mlp_only_layers": [1], "norm_topk_prob": False},
    "mixtral": DENSE,
    "qwen3_5_text": {**DENSE, **GDN},
    "qwen3_5_moe_text": {**EXPERTS, **GDN, "shared_expert_intermediate_size": 48},
    "qwen3_next": {
        **DENSE,
        **EXPERTS,
        **GDN,
        "shared_expert_intermediate_size": 48,
        "mlp_only_layers": [2],
        "norm_topk_prob": False,
    },
    "smollm3": {
        **DENSE,
        **NO_TOKENS,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 20,
    },
    "olmo2": {**DENSE, **NO_TOKENS},
    "olmo3": {**DENSE, **NO_TOKENS, **SLIDING, "attention_bias": True, "rope_parameters": ROPES},
    "gemma2": {
        **DENSE,
        **SLIDING,
        "query_pre_attn_scalar": 9,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
    },
    "gemma3_text": {**DENSE, **SLIDING, "query_pre_attn_scalar": 50, "rope_parameters": ROPES},
    "gemma4_text": {
        **DENSE,
        **SLIDING,
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 2.0,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gemma4_text-small": {
        **DENSE,
        **SLIDING,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 24,
        "vocab_size_per_layer_input": 203,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "glm4_moe": {**DENSE, **GROUPED, "attention_bias": True, "use_qk_norm": True},
    "gpt_oss": {
        **DENSE,
        **SLIDING,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "deepseek_v2": {
        **DENSE,
        **GROUPED,
        **LATENT,
        "q_lora_rank": None,
        "topk_method": "group_limited_greedy",
    },
    "deepseek_v3": {**DENSE, **GROUPED, **LATENT, "q_lora_rank": 96, "rms_norm_eps": 1e-3},
}


def model_type(family):
    return family.partition("-")[0]


@torch.no_grad()
def tiny(family, **changes):
    torch.manual_seed(0)
    values, family = {**SIZES, **FAMILIES[family], **changes}, model_type(family)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(values))
    # Only that one caps scores.
    attention = {"attn_implementation": "eager"} if family == "gemma2" else {}
    model = transformers.AutoModelForCausalLM.from_config(config, **attention).eval()
    for name, parameter in model.state_dict().items():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)
        if name.endswith("_proj_bias"):  # Of gpt-oss's experts, some of which then reach the clamp.
            parameter += (3 if "gate_up" in name else 0.1) * torch.randn_like(parameter)
        if family == "gemma4_text" and "k_norm" in name:  # Nothing else scales its scores.
            parameter *= len(parameter) ** -0.5
    return model


def saved(folder, family, **changes):
    model = tiny(family, **changes)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def saved_with_mtp(folder, family, save=None, **changes):
    """The model, which `save(folder)` may make, and its head as a function of hidden states and the
    tokens after them."""
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "vocab_size": 7}
    layer = saved(folder, family, **changes | one_layer).model
    tensors = {
        "mtp." + name.removeprefix("model.").removeprefix("language_model."): tensor.clone()
        for name, tensor in load_file(folder / "model.safetensors").items()
        if "embed_tokens" not in name and "lm_head" not in name
    }
    model = save(folder) if save else saved(folder, family, **changes)
    size = layer.config.hidden_size
    norms = 0.3 * torch.randn(2, size)
    tensors["mtp.fc.weight"] = fc = torch.randn(size, 2 * size) / size**0.5
    for name, weight in zip(("embedding", "hidden"), norms, strict=True):
        tensors[f"mtp.pre_fc_norm_{name}.weight"] = weight.clone()
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "new.safetensors")
    (folder / "new.safetensors").replace(folder / "model.safetensors")

    @torch.no_grad()
    def head(hidden, tokens):
        both = torch.stack((model.model.embed_tokens(torch.tensor(tokens)), hidden), 1)
        normed = torch.nn.functional.rms_norm(both, (size,), eps=1e-6) * (1 + norms)
        return layer(inputs_embeds=(normed.flatten(1) @ fc.T)[None]).last_hidden_state[0]

    return model, head


class Operators(TorchDispatchMode):
    def __enter__(self):
        self.seen = set()
        super().__enter__()
        return self.seen

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.name())
        return func(*args, **(kwargs or {}))


def prompts_of(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(203, (n,), generator=generator).tolist() for n in lengths]


def generate_with_logits(llm, prompts, **options):
    """The results, and for each the logits that its tokens were drawn from."""
    rows, launch = {}, Executor.launch

    def recording(executor, plan):
        wait = launch(executor, plan)
        for (sequence, *_), logits in zip(plan.draws, executor.logits, strict=False):
            key = (sequence.prompt_index, sequence.sample_index)
            rows.setdefault(key, []).append(logits.to("cpu", torch.float32, copy=True))
        return wait

    with mock.patch.object(Executor, "launch", recording):
        results = llm.generate(prompts, **{"stop_tokens": (), **options})
    return results, [torch.stack(rows[key]) for key in sorted(rows)]


@torch.no_grad()
def logits_of(model, prompt, result):
    """transformers' logits for the same tokens, in one pass."""
    ids = torch.tensor([prompt + result.token_ids[:-1]], device=model.device)
    return model(ids).logits[0, len(prompt) - 1 :].float().cpu()


def assert_matches(llm, model, prompts, **options):
    results, logits = generate_with_logits(llm, prompts, **options)
    samples = options.get("samples", 1)
    assert [(r.prompt_index, r.sample_index) for r in results] == list(
        product(range(len(prompts)), range(samples))
    )
    for result, ours in zip(results, logits, strict=True):
        theirs = logits_of(model, prompts[result.prompt_index], result)
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    return results


def load(folder, device="cpu", **options):
    return opforge.LLM(folder, device=device, progress=False, **options)


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
