"""vLLM with the plugin and without it, one after the other on one card."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from opforge._bench.model import SHAPES
from opforge._terminal import progress

_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # Each row warms up what it needs.
}
_MROPE = {
    "rope_type": "default",
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "mrope_interleaved": True,
    "mrope_section": [11, 11, 10],
}


class Comparison(NamedTuple):
    """In tokens per second, but for the start, which is in seconds."""

    name: str
    stock: float
    plugin: float


def _config_of(shape: str, quantize: str | None) -> dict[str, Any]:
    """As such a model is published."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

    model_type, sizes = SHAPES[shape]
    config = {"max_position_embeddings": 2**18, **sizes}
    if model_type.endswith("_text"):
        text = {**config, "rope_parameters": _MROPE, "mamba_ssm_dtype": "float32"}
        config, name = (
            {"text_config": text},
            CLASSES[model_type].replace("CausalLM", "ConditionalGeneration"),
        )
    else:
        name = CLASSES[model_type]
    if quantize:
        gates = [
            f"model.language_model.layers.{i}.linear_attn.in_proj_{x}"
            for i in range(64)
            for x in "ab"
        ]
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": gates,
        }
    return {"model_type": model_type.removesuffix("_text"), "architectures": [name], **config}


def _time_vllm(
    model: str, quantize: str | None, dtype: str, rows: list[str], with_plugin: bool
) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        options = {"model": model, "dtype": dtype, "quantization": quantize}
        if model in SHAPES:
            Path(folder, "config.json").write_text(json.dumps(_config_of(model, quantize)))
            options["model"] = folder
        exchange = Path(folder, "figures.json")
        exchange.write_text(json.dumps([options, rows]))
        done = subprocess.run(
            [sys.executable, "-m", "opforge._bench.vllm_engine", exchange],
            env={**os.environ, **_VARIABLES, "OPFORGE_VLLM": str(int(with_plugin))},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode != 0 or ("opforge runs this" in done.stdout) != with_plugin:
            lines = done.stdout.splitlines()
            said = [line for line in lines if "opforge is not used" in line] or lines[-30:]
            which = "with the plugin" if with_plugin else "by itself"
            raise ValueError(f"vLLM did not run {which}:\n" + "\n".join(said))
        figures: dict[str, float] = json.loads(exchange.read_text())
        return figures


def compare(model: str, quantize: str | None, dtype: str, rows: list[str]) -> list[Comparison]:
    """Stock vLLM goes second, and so finds the files that both read in memory."""
    if not find_spec("vllm"):
        raise ImportError("--vllm needs vLLM: pip install 'opforge[vllm]'")
    plugged, stock = (
        _time_vllm(model, quantize, dtype, rows, with_plugin)
        for with_plugin in progress([True, False], lambda on: "the plugin" if on else "stock vLLM")
    )
    return [Comparison(name, stock[name], plugged[name]) for name in stock]
