"""Chooses, once for each engine, between opforge's model and vLLM's own.

opforge's classes have architecture names of their own, and a config that they can serve is pointed
to one. Every other config stays exactly as vLLM made it.
"""

from typing import Any

import vllm
from vllm import ModelRegistry
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

from opforge._vllm.releases import TESTED
from opforge._vllm.support import Unsupported, caching_of, open_checkpoint, require_served_options

logger = init_logger("vllm.opforge")

_TEXT, _HYBRID, _VISION, _MOE_VISION, _MTP = _CLASSES = (
    "model:OpforgeForCausalLM",
    "model:OpforgeHybridForCausalLM",
    "vision:OpforgeForConditionalGeneration",
    "vision:OpforgeMoeForConditionalGeneration",
    "mtp:OpforgeMtp",
)
_BY_ARCHITECTURE = {
    "Qwen3NextForCausalLM": _HYBRID,
    "Qwen3_5ForCausalLM": _HYBRID,
    "Qwen3_5MoeForCausalLM": _HYBRID,
    "Qwen3_5ForConditionalGeneration": _VISION,
    "Qwen3_5MoeForConditionalGeneration": _MOE_VISION,
}


def install() -> None:
    known = set(ModelRegistry.get_supported_archs())
    if _name(_TEXT) in known:
        return
    # An architecture that this release lacks can only be opforge's.
    lacking = {name: path for name, path in _BY_ARCHITECTURE.items() if name not in known}
    for name, path in ({_name(path): path for path in _CLASSES} | lacking).items():
        ModelRegistry.register_model(name, f"opforge._vllm.{path}")
    for name in (*known, *lacking):
        stock = MODELS_CONFIG_MAP.get(name, VerifyAndUpdateConfig)
        MODELS_CONFIG_MAP[name] = _after(stock, can_fall_back=name in known)


def _name(path: str) -> str:
    return path.partition(":")[2]


def _after(stock: Any, can_fall_back: bool) -> type:
    class Choosing(stock):
        @classmethod
        def verify_and_update_config(cls, config: VllmConfig) -> None:
            attention = config.attention_config
            asked_for = attention.backend
            super().verify_and_update_config(config)
            # It may have chosen one for its own model.
            stock_backend, attention.backend = attention.backend, asked_for
            try:
                _take_over(config)
            except Unsupported as reason:
                attention.backend = stock_backend
                if not can_fall_back:
                    raise ValueError(f"neither vLLM nor opforge can run this: {reason}") from None
                logger.warning("opforge is not used, and vLLM runs its own model: %s", reason)

    return Choosing


def _take_over(config: VllmConfig) -> None:
    require_served_options(config)
    arch = open_checkpoint(config).arch
    hf_config = config.model_config.hf_config
    stated = hf_config.architectures[0]
    if not stated.endswith("ForCausalLM") and stated not in _BY_ARCHITECTURE:
        raise Unsupported(f"it has no {stated!r}")
    if vllm.__version__.rsplit(".")[:2] not in [release.split(".") for release in TESTED]:
        tested = " and ".join(TESTED)
        logger.warning("opforge is tested with vLLM %s, not with %s", tested, vllm.__version__)

    hf_config.architectures = [_name(_BY_ARCHITECTURE.get(stated, _TEXT))]
    if caching_of(config).drafter:
        config.speculative_config.draft_model_config.hf_config.architectures = [_name(_MTP)]
    if config.model_config.is_hybrid:
        config.model_config._architecture = hf_config.architectures[0]  # It sizes the pages.
        config.cache_config.mamba_ssm_cache_dtype = "float32"
    # There is nothing to compile, and only whole steps of decode are graphed.
    compilation = config.compilation_config
    is_eager = config.model_config.enforce_eager or compilation.cudagraph_mode == CUDAGraphMode.NONE
    compilation.mode = CompilationMode.NONE
    compilation.cudagraph_mode = CUDAGraphMode.NONE if is_eager else CUDAGraphMode.FULL_DECODE_ONLY
    logger.info("opforge runs this %s model", arch.title)
