"""A model of any of opforge's families, in the form that vLLM's model runners call."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.models.interfaces import IsHybrid, SupportsMRoPE

from opforge._vllm.caches import Caches, state_pools
from opforge._vllm.guest import Guest
from opforge._vllm.releases import whole_block_copy


class _Inner:
    """What vLLM's vision models call, and where its drafters look for embeddings to share."""

    def __init__(self, guest: Guest, caches: Caches) -> None:
        self._guest, self._caches = guest, caches
        self.embed_tokens = SimpleNamespace(weight=guest.model.embeddings)

    def __call__(
        self, input_ids: Tensor, positions: Tensor, inputs_embeds: Tensor | None = None, **_: object
    ) -> Tensor:
        model = self._guest.model
        with self._guest.forward_pass(self._caches, positions) as (steps, pools):
            if inputs_embeds is None:
                return model.decode(input_ids, steps, pools)
            return model.decoder(inputs_embeds, steps, pools)


class OpforgeForCausalLM(nn.Module):
    """Its weights are plain tensors, which vLLM's reloading leaves where the graphs expect them."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config, self._guest = vllm_config.model_config.hf_config, Guest(vllm_config)
        self.caches = Caches(self._guest.model.decoder.blocks, vllm_config, prefix)
        self.model = _Inner(self._guest, self.caches)
        self.caches.of_blocks[0].guest = self._guest  # An MTP head finds it among vLLM's layers.

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self._guest.model.embed(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: Tensor | None = None,
        **_: object,
    ) -> Tensor:
        return self.model(input_ids, positions, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self._guest.logits(hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._guest.load_weights(weights)


class WithStates:
    """vLLM sizes its pages from these, before there is a model."""

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> Any:
        return tuple(pool.shape for pool in state_pools(vllm_config))

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> Any:
        return tuple(pool.dtype for pool in state_pools(vllm_config))

    @classmethod
    def get_mamba_state_copy_func(cls) -> Any:
        return (whole_block_copy(),) * 3


class OpforgeHybridForCausalLM(WithStates, OpforgeForCausalLM, IsHybrid, SupportsMRoPE):
    """Qwen3.5 without its vision tower."""

    def get_mrope_input_positions(
        self, input_tokens: list[int], *_: Any, **__: Any
    ) -> tuple[Tensor, int]:
        return torch.arange(len(input_tokens)).expand(3, -1), 0
