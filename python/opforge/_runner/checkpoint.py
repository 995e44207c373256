"""All of a checkpoint but its weights, which lets mistakes show before those are fetched."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from os import PathLike
from typing import Any

from opforge._fields import Fields, require_one_of, warn_of
from opforge._models.architecture import Architecture
from opforge._models.config import read_architecture
from opforge._models.folder import Folder
from opforge._models.formats import read_scheme
from opforge._models.formats.fp8 import Fp8OnLoad
from opforge._models.formats.matrix import Scheme
from opforge._models.weights import INSIDE, Safetensors
from opforge._runner.generation_config import read_defaults

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_BESIDE_A_VOCABULARY = (
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    "special_tokens_map.json",
)

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")

# Where a quantiser leaves its settings if not in config.json, and the method that this implies.
_SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quantization_config.json": None,
    "quant_config.json": "awq",
}


def read_quantization(folder: Folder, config: Fields) -> Scheme | None:
    levels = (config, config.inner("text_config"))
    found = [level.inner(key) for level in levels for key in _QUANTIZATION_KEYS]
    if settings := next((settings for settings in found if settings.values), None):
        for repeated in found:
            if repeated is not settings and repeated.values == settings.values:
                repeated.ignore("*")
        return read_scheme(settings)
    for name, method in _SIDE_FILES.items():
        if (settings := folder.fields(name)).values:
            scheme = read_scheme(settings, method)
            settings.warn_of_leftovers()
            return scheme
    modelopt = folder.fields("hf_quant_config.json").inner("quantization")
    if not modelopt.values.get("quant_algo"):
        return None
    scheme = read_scheme(modelopt, "modelopt")
    modelopt.warn_of_leftovers()
    return scheme


def _load_tokenizer(folder: Folder, config: Any) -> Any:
    import transformers

    if not [name for name in _VOCABULARIES if folder.find(name)]:
        return None
    for name in _BESIDE_A_VOCABULARY:
        folder.find(name)
    settings = folder.fields("tokenizer_config.json")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder.path, config=config, trust_remote_code=False
        )
    except Exception as error:
        if settings.values.get("auto_map"):
            requirement = "name no code that the tokenizer needs: a checkpoint's code is never run"
            raise settings.refusal("auto_map", requirement) from None
        reason = " ".join(str(error).split())
        raise ValueError(f"the tokenizer in {folder.path} is invalid: {reason}") from error
    if settings.values.get("auto_map"):
        warn_of(
            f"a checkpoint's code is never run, so {settings.where} loads without", ["auto_map"]
        )
    return tokenizer


def _as_set(tokens: int | Sequence[int] | None) -> set[int]:
    return {tokens} if isinstance(tokens, int) else set(tokens or ())


@dataclass
class Checkpoint:
    """Without a folder, the weights are random."""

    arch: Architecture
    folder: Folder | None = None
    tokenizer: Any = None
    defaults: dict[str, Any] = field(default_factory=dict)
    quantization: Scheme | None = None
    weights_file: str | None = None

    @staticmethod
    def open(model: str | PathLike[str]) -> "Checkpoint":
        if not find_spec("transformers"):
            raise ImportError(
                "running a model needs transformers: pip install 'opforge[transformers]'"
            )
        folder = Folder.open(model)
        if not folder.find("config.json"):
            raise ValueError(f"{folder.path} is no checkpoint: it lacks config.json")
        config = folder.fields("config.json")
        arch = read_architecture(config)
        quantization = read_quantization(folder, config)
        defaults = read_defaults(folder, config, arch.rope.context)
        weights_file = config.read("transformers_weights", INSIDE)
        config.warn_of_leftovers()
        if folder.find("adapter_config.json"):
            warn_of(
                f"the adapter in {folder.path} is not applied; merge it into the weights first",
                ["adapter_config.json"],
            )
        tokenizer = _load_tokenizer(folder, arch.config)
        if tokenizer is None and defaults.pop("stop_strings", None):
            warn_of("without a tokenizer, these settings are not applied", ["stop_strings"])
        return Checkpoint(arch, folder, tokenizer, defaults, quantization, weights_file)

    def weights(self) -> Safetensors | None:
        return Safetensors(self.folder, self.weights_file) if self.folder else None

    def scheme(self, quantize: str | None) -> Scheme | None:
        if quantize is None:
            return self.quantization
        require_one_of("quantize", quantize, ["fp8"])
        if self.quantization:
            raise ValueError(
                "quantize must not be given for a checkpoint that is quantised already"
            )
        return Fp8OnLoad()

    @property
    def stop_tokens(self) -> set[int]:
        """The tokenizer's counts too: some chat models name their end of turn nowhere else."""
        named = self.defaults.get("eos_token_id", self.arch.config.eos_token_id)
        return _as_set(named) | _as_set(getattr(self.tokenizer, "eos_token_id", None))
