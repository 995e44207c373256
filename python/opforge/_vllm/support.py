"""What opforge serves of all that vLLM can be asked for."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform

from opforge._fields import Fields
from opforge._models.config import read_architecture
from opforge._models.folder import Folder
from opforge._models.formats.fp4 import Mxfp4
from opforge._models.formats.fp8 import BlockFp8, Fp8OnLoad
from opforge._models.layers import MOST_DRAFTS, Caching
from opforge._models.weights import INSIDE
from opforge._runner.checkpoint import Checkpoint, read_quantization
from opforge._runner.generation_config import read_settings
from opforge._vllm.releases import caches_states_with_drafts, option

FP8_CACHES = ("fp8", "fp8_e4m3")

# Each option with the values that are served, beside none.
_SERVED: dict[str, tuple[Any, ...]] = {
    "model_config.runner_type": ("generate",),
    "model_config.convert_type": ("none",),
    "model_config.model_impl": ("auto",),
    "model_config.config_format": ("auto", "hf"),
    "model_config.hf_config_path": (),
    "model_config.disable_sliding_window": (False,),
    "model_config.enable_sleep_mode": (False,),
    "model_config.enable_return_routed_experts": (False,),
    "model_config.multimodal_config.mm_encoder_only": (False,),
    "load_config.load_format": ("auto", "safetensors", "hf", "dummy"),
    "cache_config.cache_dtype": ("auto", *FP8_CACHES),
    "cache_config.calculate_kv_scales": (False,),
    "cache_config.kv_cache_dtype_skip_layers": ([],),
    "cache_config.sliding_window_cache_dtype": (),
    "cache_config.kv_offloading_size": (),
    "cache_config.mamba_cache_dtype": ("auto",),
    "cache_config.mamba_ssm_cache_dtype": ("auto", "float32"),
    "cache_config.mamba_cache_mode": ("none", "align"),
    "cache_config.use_replayssm": (False,),
    "parallel_config.pipeline_parallel_size": (1,),
    "parallel_config.data_parallel_size": (1,),
    "parallel_config.decode_context_parallel_size": (1,),
    "parallel_config.prefill_context_parallel_size": (1,),
    "parallel_config.enable_expert_parallel": (False,),
    "parallel_config.enable_dbo": (False,),
    "attention_config.backend": (),
    "offload_config.uva.cpu_offload_gb": (0,),
    "offload_config.prefetch.offload_group_size": (0,),
    "speculative_config.method": ("ngram", "mtp"),
    "speculative_config.use_local_argmax_reduction": (False,),
    "speculative_config.draft_lm_head_quantization": (),
    "kv_transfer_config.kv_connector": (),
}


class Unsupported(Exception):
    """With the reason, for the log."""


def caching_of(config: VllmConfig) -> Caching:
    """States always have a replay buffer, which needs nothing of vLLM's metadata but lengths."""
    is_fp8 = config.cache_config.cache_dtype in FP8_CACHES
    return Caching(
        torch.float8_e4m3fn if is_fp8 else config.model_config.dtype,
        option(config, "speculative_config.num_speculative_tokens") or 0,
        "mtp" if option(config, "speculative_config.method") == "mtp" else None,
    )


def require_served_options(config: VllmConfig) -> None:
    for path, served in _SERVED.items():
        if (value := option(config, path)) is not None and value not in served:
            raise Unsupported(f"it does not serve {path.rpartition('.')[2]}={value!r}")
    model, drafting = config.model_config, config.speculative_config
    obstacles = {
        "LoRA": config.lora_config is not None,
        f"{current_platform.device_name} devices": not (
            current_platform.is_cuda() or current_platform.is_cpu()
        ),
        f"more than {MOST_DRAFTS} drafts in a hybrid model": model.is_hybrid
        and (caching_of(config).drafts or 0) > MOST_DRAFTS,
        "a hybrid model's prefix cache with speculation, on this release": model.is_hybrid
        and drafting
        and config.cache_config.enable_prefix_caching
        and not caches_states_with_drafts(),
        "an MTP head but Qwen3.5's, from the model's own checkpoint": caching_of(config).drafter
        and not (model.is_hybrid and drafting.model == model.model),
        "VLLM_SSM_CONV_STATE_LAYOUT=DS": model.is_hybrid and is_conv_state_dim_first(),
        f"head_dtype={model.head_dtype}": model.head_dtype not in (model.dtype, torch.float32),
        "hf_overrides that are a function": callable(model.hf_overrides),
    }
    for name, is_asked_for in obstacles.items():
        if is_asked_for:
            raise Unsupported(f"it does not serve {name}")


def _overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As vLLM has it: nested configs are updated, and all other values replaced."""
    merged = {**values, **overrides}
    for key in ("text_config", "vision_config"):
        if key in values and key in overrides:
            merged[key] = {**values[key], **overrides[key]}
    if "rope_parameters" in overrides:
        merged.pop("rope_scaling", None)
    return merged


def open_checkpoint(config: VllmConfig) -> Checkpoint:
    """Without a folder for dummy weights. Tokenizers and sampling defaults are vLLM's to read."""
    model = config.model_config
    try:
        folder = Folder.open(model.model, model.revision, config.load_config.download_dir)
        file = folder.fields("config.json")
        fields = Fields(_overridden(file.values, model.hf_overrides or {}), file.where)
        arch, scheme = read_architecture(fields), read_quantization(folder, fields)
        weights_file = fields.read("transformers_weights", INSIDE)
        read_settings(fields, arch.rope.context)
    except ValueError as error:
        raise Unsupported(error) from None
    if unapplied := fields.leftovers():
        raise Unsupported(f"it would not apply {', '.join(map(repr, unapplied))} of config.json")
    if model.max_model_len > arch.rope.context:
        raise Unsupported(f"max_model_len is past the model's {arch.rope.context} tokens")
    sizes = [getattr(arch.config, f"linear_{x}_head_dim", 4) for x in ("key", "value")]
    if any(size % 4 or size > 256 for size in sizes):
        raise Unsupported(f"it does not serve Gated DeltaNet heads of {sizes}")
    if model.enable_prompt_embeds and getattr(arch.config, "hidden_size_per_layer_input", 0):
        raise Unsupported("it does not serve enable_prompt_embeds with per-layer embeddings")
    if model.quantization and not scheme:
        if model.quantization != "fp8":
            raise Unsupported(f"it does not serve quantization={model.quantization!r}")
        scheme = Fp8OnLoad()

    if config.load_config.load_format == "dummy":
        if scheme and not isinstance(scheme, BlockFp8 | Fp8OnLoad | Mxfp4):
            raise Unsupported("it has dummy weights only in 16 bits, block FP8 and MXFP4")
        return Checkpoint(
            arch, quantization=Fp8OnLoad() if isinstance(scheme, BlockFp8) else scheme
        )
    if not any(
        map(folder.find, (weights_file or "model.safetensors.index.json", "model.safetensors"))
    ):
        raise Unsupported("it reads weights only from safetensors files")
    return Checkpoint(arch, folder, quantization=scheme, weights_file=weights_file)
