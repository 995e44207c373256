"""Qwen3.5 as it is published: vLLM's class and vision tower, around opforge's language model."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any
from unittest.mock import patch

from torch import Tensor
from vllm.config import VllmConfig

from opforge._vllm.model import OpforgeForCausalLM, WithStates
from opforge._vllm.releases import qwen35_class

_Stock: Any = qwen35_class("Qwen3_5ForConditionalGeneration")


class _LanguageModel(OpforgeForCausalLM):
    """With the members that the stock class asks of its own."""

    make_empty_intermediate_tensors = None


class OpforgeForConditionalGeneration(WithStates, _Stock):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "model") -> None:
        with patch.object(sys.modules[_Stock.__module__], "Qwen3_5ForCausalLM", _LanguageModel):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.config.image_token_index = self.config.image_token_id  # vLLM's drafter asks for it.

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        visual = []

        def of_language_model() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                if "visual." in name:
                    visual.append((name, tensor.clone() if tensor.is_cuda else tensor))
                else:
                    yield name, tensor

        stream = of_language_model()
        self.language_model.load_weights(stream)
        for _ in stream:
            pass
        super().load_weights(visual)


class OpforgeMoeForConditionalGeneration(OpforgeForConditionalGeneration):
    """Only its processor differs, by the config class that it expects."""

    _processor_factory = qwen35_class("Qwen3_5MoeForConditionalGeneration")._processor_factory
