"""All that differs between vLLM's releases."""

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
