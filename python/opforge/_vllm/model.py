"""A model of any of opforge's families, in the form that vLLM's model runners call."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.interfaces import IsHybrid, SupportsMRoPE

from opforge._models import layers
from opforge._models.ranks import Ranks
from opforge._models.source import Source
from opforge._models.updates import Updater
from opforge._models.weights import RandomWeights
from opforge._runner.loading import load
from opforge._runtime import override
from opforge._vllm.caches import PagedCache, StateCache
from opforge._vllm.releases import qwen35_class, skip_warm_up_of_other_models
from opforge._vllm.steps import Steps, idle_step
from opforge._vllm.support import FP8_CACHES, open_checkpoint


@dataclass(frozen=True)
class _TensorParallelRanks(Ranks):
    def all_reduce(self, x: Tensor) -> Tensor:
        total: Tensor = get_tp_group().all_reduce(x)
        return total

    def gather(self, x: Tensor) -> Tensor:
        parts: Tensor = get_tp_group().all_gather(x[None], dim=0)
        return parts


class OpforgeForCausalLM(nn.Module):
    """Its weights are plain tensors, which vLLM's reloading leaves where the graphs expect them."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config, self._cache_config = (
            vllm_config.model_config.hf_config,
            vllm_config.cache_config,
        )
        checkpoint, group = open_checkpoint(vllm_config), get_tp_group()
        arch, dtype = checkpoint.arch, vllm_config.model_config.dtype
        device = torch.empty(0).device
        is_fp8 = self._cache_config.cache_dtype in FP8_CACHES
        files = checkpoint.weights()
        source = Source(files or RandomWeights(stacks_experts=False), checkpoint.quantization)
        ranks = _TensorParallelRanks(device, group.rank_in_group, group.world_size)
        with torch.device("cpu"):  # vLLM has made its own device the default.
            self._model, loader = load(
                arch, source, ranks, (dtype, torch.float8_e4m3fn if is_fp8 else dtype)
            )
        if device.type == "cuda":
            skip_warm_up_of_other_models()
        self._updater = Updater(loader, arch.config.tie_word_embeddings)
        self._awaits_checkpoint = files is not None
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT) or None

        # As in vLLM's own models, LongRoPE's factors follow from the longest sequence allowed.
        length = vllm_config.model_config.max_model_len
        self._rotary_table = arch.rope.table(length)[-length:].to(device)
        axes = arch.rope.axes()
        self._position_axes = None if axes is None else axes.to(device)

        self.caches = nn.ModuleList()
        self._caches: list[Any] = []  # For each block, its own or else the one before it.
        for block in self._model.blocks:
            name = f"{prefix}.layers.{len(self.caches)}.cache".lstrip(".")
            if isinstance(block, layers.Attention):
                self.caches.append(PagedCache(block, vllm_config, name))
            elif block.pools:
                self.caches.append(StateCache(block, vllm_config, name))
            self._caches.append(self.caches[-1])

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self._model.embed(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: Tensor | None = None,
        **_: object,
    ) -> Tensor:
        x = self._model.embed(input_ids) if inputs_embeds is None else inputs_embeds
        has_axes = positions.ndim == 2 and self._position_axes is not None
        angles = {
            "positions": positions if has_axes or positions.ndim == 1 else positions[0],
            "position_axes": self._position_axes if has_axes else None,
            "rotary_table": self._rotary_table,
        }
        groups, blocks = get_forward_context().attn_metadata, self._model.blocks
        if not groups:
            pools = [[x.new_empty((1, *p.shape), dtype=p.dtype) for p in b.pools] for b in blocks]
            return self._model.transform(x, repeat(idle_step(len(x), angles)), pools)

        first = groups[self._caches[0].layer_name]
        steps = Steps(first, angles, self._cache_config.mamba_block_size)
        caches = self._caches
        with override(constant_weights=True, batch_invariant=self._batch_invariant):
            return self._model.transform(
                x,
                [steps.of(groups[c.layer_name], isinstance(c, PagedCache)) for c in caches],
                [c.pools() if block.pools else () for c, block in zip(caches, blocks, strict=True)],
            )

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        # No graph holds this, so changing the settings would cost the host on every step.
        with override(batch_invariant=True) if self._batch_invariant else nullcontext():
            return self._model.logits(hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The first call brings the checkpoint, which has been read already."""
        if self._awaits_checkpoint:
            self._awaits_checkpoint = False
            return
        self._updater.write(
            pair for named in weights for pair in list(self._updater.checked(*named))
        )


class OpforgeHybridForCausalLM(OpforgeForCausalLM, IsHybrid, SupportsMRoPE):
    """Qwen3.5 without its vision tower. Its states have the sizes of vLLM's own."""

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> Any:
        return _stock().get_mamba_state_shape_from_config(vllm_config)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> Any:
        return _stock().get_mamba_state_dtype_from_config(vllm_config)

    @classmethod
    def get_mamba_state_copy_func(cls) -> Any:
        return _stock().get_mamba_state_copy_func()

    def get_mrope_input_positions(
        self, input_tokens: list[int], *_: Any, **__: Any
    ) -> tuple[Tensor, int]:
        return torch.arange(len(input_tokens)).expand(3, -1), 0


def _stock() -> Any:
    return qwen35_class("Qwen3_5ForConditionalGeneration")
