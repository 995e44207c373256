"""All that differs between vLLM's releases."""

from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

TESTED = ("0.26", "0.36")


def qwen35_class(name: str) -> Any:
    has_moved = find_spec("vllm.models.qwen3_5") is not None
    return getattr(
        import_module(f"vllm.{'' if has_moved else 'model_executor.'}models.qwen3_5"), name
    )


def skip_warm_up_of_other_models() -> None:
    """0.26 compiles 64 kernels for DeepSeek's routers at every start on Hopper."""
    warm_up = import_module("vllm.model_executor.warmup.kernel_warmup")
    if hasattr(warm_up, "_LL_BF16_WARMUP_MODEL_SHAPES"):
        vars(warm_up)["_warmup_ll_bf16_router_gemm"] = lambda: None


def option(config: Any, path: str) -> Any:
    """Such as "cache_config.use_replayssm", or `None` in a release without it."""
    for name in path.split("."):
        config = getattr(config, name, None)
    return config


def kv_cache_shape(
    blocks: int, block_size: int, heads: int, dim: int, *_: Any, **__: Any
) -> tuple[int, ...]:
    """0.26 asks for it, and later releases fix it so. Each row has a key and then its value."""
    return blocks, heads, block_size, 2 * dim


def _state_copies() -> Any:
    return import_module("vllm.model_executor.layers.mamba.mamba_utils")


def caches_states_with_drafts() -> bool:
    """0.26 looks for the state after an accepted draft in a block of that draft's own."""
    return hasattr(_state_copies(), "get_positional_copy_spec")


def whole_block_copy() -> Any:
    name = "positional" if caches_states_with_drafts() else "temporal"
    return getattr(_state_copies(), f"get_{name}_copy_spec")


class WithoutDraftBlocks:
    """For a state that takes drafts back by itself. Later releases ask with the second method."""

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        spec = super().get_kv_cache_spec(vllm_config)  # type: ignore[misc]
        has_count = "num_speculative_blocks" in vars(spec)
        return replace(spec, num_speculative_blocks=0) if has_count else spec

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        manager = import_module("vllm.v1.core.single_type_kv_cache_manager").MambaManager
        caches_prefixes = vllm_config.cache_config.enable_prefix_caching
        spec = self.get_kv_cache_spec(vllm_config)
        return manager.layer_config(spec, enable_prefix_caching=caches_prefixes)
