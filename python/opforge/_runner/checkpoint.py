"""All of a checkpoint but its weights, which lets mistakes show before those are fetched."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from opforge._models.architecture import MODEL_TYPES, Architecture, require_one_of
from opforge._models.quantization import adapt
from opforge._models.weights import RandomWeights, Safetensors, Source, read_json

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or chat messages."""


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # Its errors share no base class.
        raise ValueError(
            f"{name!r} is no folder, and could not be fetched from the hub: {_first_line(error)}"
        ) from error


def _as_set(tokens: int | Sequence[int] | None) -> set[int]:
    return {tokens} if isinstance(tokens, int) else set(tokens or ())


@dataclass
class Checkpoint:
    """Without a folder, the weights are random."""

    arch: Architecture
    folder: Path | None = None
    hub_name: str | None = None
    tokenizer: Any = None
    defaults: dict[str, Any] = field(default_factory=dict)
    quantization: dict[str, Any] | None = None

    @staticmethod
    def open(model: str | PathLike[str]) -> "Checkpoint":
        try:
            import transformers
        except ImportError:
            raise ImportError(
                "running a model needs transformers: pip install 'opforge[transformers]'"
            ) from None

        folder, hub_name = Path(model).expanduser(), None
        if not folder.is_dir():
            if folder.exists() or not isinstance(model, str) or model.startswith(("/", ".", "~")):
                raise ValueError(
                    f"the model must be a folder or a hub name, but {folder} is no folder"
                )
            hub_name = model
            folder = _download(hub_name, ["*.json", "*.jinja", "merges.txt", "tokenizer.model"])
        if not (folder / "config.json").is_file():
            raise ValueError(f"{folder} is no checkpoint: it lacks config.json")
        stored = read_json(folder / "config.json")
        require_one_of("the model type", stored.get("model_type"), MODEL_TYPES)
        quantization = stored.get("quantization_config") or (stored.get("text_config") or {}).get(
            "quantization_config"
        )
        adapt(RandomWeights(), quantization, None)  # For its checks.

        has_tokenizer = any(
            (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
        )
        try:
            config = transformers.AutoConfig.from_pretrained(folder)
            tokenizer = (
                transformers.AutoTokenizer.from_pretrained(folder) if has_tokenizer else None
            )
        except Exception as error:
            raise ValueError(
                f"the config or tokenizer in {folder} is invalid: {' '.join(str(error).split())}"
            ) from error
        text_config = config.get_text_config()
        text_config.dtype = text_config.dtype or config.dtype
        text_config.tie_word_embeddings = stored.get(
            "tie_word_embeddings", text_config.tie_word_embeddings
        )
        generation = folder / "generation_config.json"
        defaults = read_json(generation) if generation.exists() else {}
        if defaults.get("repetition_penalty") not in (None, 1):
            warnings.warn(
                "opforge: the checkpoint's repetition_penalty is not applied", stacklevel=3
            )
        return Checkpoint(
            Architecture(text_config), folder, hub_name, tokenizer, defaults, quantization
        )

    def weights(self) -> Source:
        if self.folder is None:
            return RandomWeights()
        if self.hub_name is None:
            return Safetensors(self.folder)
        return Safetensors(_download(self.hub_name, ["model*.safetensors", "*.json"]))

    @property
    def stop_tokens(self) -> set[int]:
        """The tokenizer's counts too: some chat models name their end of turn nowhere else."""
        named = self.defaults.get("eos_token_id", self.arch.config.eos_token_id)
        return _as_set(named) | _as_set(getattr(self.tokenizer, "eos_token_id", None))

    def encode(self, prompt: Prompt, chat: bool, name: str) -> list[int]:
        """Text becomes a user's message if `chat` is set and there is a template."""
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        items: list[Any] = list(prompt) if isinstance(prompt, list | tuple) else [None]
        kinds = set(map(type, items))
        if bool not in kinds and all(issubclass(kind, Integral) for kind in kinds):
            tokens = list(map(int, items))
        elif isinstance(prompt, str) or all(isinstance(m, Mapping) and "role" in m for m in items):
            tokens = self._tokenize(prompt, chat, name)
        else:
            raise ValueError(f"{name} must be text, token ids or chat messages, got {prompt!r:.60}")
        if not tokens:
            raise ValueError(f"{name} is empty")
        if len(tokens) >= self.arch.context:
            raise ValueError(
                f"{name} has {len(tokens):,} tokens, which leaves no room in the model's "
                f"context of {self.arch.context:,}"
            )
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.arch.config.vocab_size:
                raise ValueError(
                    f"{name} must have token ids from 0 to {self.arch.config.vocab_size - 1}, "
                    f"got {token}"
                )
        return tokens

    def _tokenize(self, prompt: Any, chat: bool, name: str) -> list[int]:
        if self.tokenizer is None:
            raise ValueError(f"{name} must be token ids, since the checkpoint has no tokenizer")
        is_text, has_template = isinstance(prompt, str), bool(self.tokenizer.chat_template)
        if not is_text and not has_template:
            raise ValueError(
                f"{name} must be text or token ids, since the checkpoint has no chat template"
            )
        for message in () if is_text else prompt:
            parts = message.get("content")
            if isinstance(parts, list) and any(
                isinstance(p, Mapping) and p.get("type") != "text" for p in parts
            ):
                raise ValueError(f"{name} must hold only text, but has an image or another medium")
        try:
            if is_text and not (chat and has_template):
                return list(self.tokenizer.encode(prompt, verbose=False))
            messages = [{"role": "user", "content": prompt}] if is_text else list(prompt)
            text = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
            return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"{name} could not be tokenised: {_first_line(error)}") from error
