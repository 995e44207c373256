"""opforge's model, loaded and run as a vLLM config asks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context

from opforge._models.layers import Step
from opforge._models.ranks import Ranks
from opforge._models.source import Source
from opforge._models.updates import Updater
from opforge._models.weights import RandomWeights
from opforge._runner.loading import load
from opforge._runtime import is_batch_invariant, override
from opforge._vllm.caches import Caches, PagedCache
from opforge._vllm.releases import skip_warm_up_of_other_models
from opforge._vllm.steps import Steps, idle_step, prompts_of
from opforge._vllm.support import caching_of, open_checkpoint


@dataclass(frozen=True)
class _TensorParallelRanks(Ranks):
    def all_reduce(self, x: Tensor) -> Tensor:
        total: Tensor = get_tp_group().all_reduce(x)
        return total

    def gather(self, x: Tensor) -> Tensor:
        parts: Tensor = get_tp_group().all_gather(x[None], dim=0)
        return parts


class Guest:
    def __init__(self, config: VllmConfig) -> None:
        checkpoint, group, device = open_checkpoint(config), get_tp_group(), torch.empty(0).device
        arch, files = checkpoint.arch, checkpoint.weights()
        source = Source(files or RandomWeights(stacks_experts=False), checkpoint.quantization)
        ranks = _TensorParallelRanks(device, group.rank_in_group, group.world_size)
        with torch.device("cpu"):  # vLLM has made its own device the default.
            self.model, loader = load(
                arch, source, ranks, config.model_config.dtype, caching_of(config)
            )
        if device.type == "cuda":
            skip_warm_up_of_other_models()
        self._updater = Updater(loader, arch.config.tie_word_embeddings)
        self._awaits_checkpoint = files is not None
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT) or None
        self._cache_config = config.cache_config
        is_invariant = self._batch_invariant or is_batch_invariant()
        self._expands_prompts = self.model.expands_prompts and not is_invariant
        self._most_tokens = config.scheduler_config.max_num_batched_tokens

        # As in vLLM's own models, LongRoPE's factors follow from the longest sequence allowed.
        length = config.model_config.max_model_len
        self._rotary_table = arch.rope.table(length)[-length:].to(device)
        axes = arch.rope.axes()
        self._position_axes = None if axes is None else axes.to(device)

    @contextmanager
    def forward_pass(
        self, caches: Caches, positions: Tensor
    ) -> Iterator[tuple[list[Step], list[Sequence[Tensor]]]]:
        """Each block's step and pools, under the settings that they are to run with."""
        has_axes = positions.ndim == 2 and self._position_axes is not None
        angles = {
            "positions": positions if has_axes or positions.ndim == 1 else positions[0],
            "position_axes": self._position_axes if has_axes else None,
            "rotary_table": self._rotary_table,
        }
        if not (groups := get_forward_context().attn_metadata):
            step = idle_step(positions.shape[-1], angles, self._expands_prompts)
            yield [step] * len(caches.of_blocks), caches.stand_ins(positions.device)
            return
        limits = (self._cache_config.mamba_block_size, self.model.caching.drafts or 0)
        all_steps = Steps(groups[caches[0].layer_name], angles, *limits)
        steps = [
            all_steps.of(groups[cache.layer_name], isinstance(cache, PagedCache))
            for cache in caches.of_blocks
        ]
        pools = caches.pools()
        if self._expands_prompts:  # All its layers are alike, and so in one group.
            block_size = pools[0][0].shape[1]
            prompts = prompts_of(groups[caches[0].layer_name], block_size, self._most_tokens)
            steps = [step._replace(prompts=prompts) for step in steps] if prompts else steps
        with override(constant_weights=True, batch_invariant=self._batch_invariant):
            yield steps, pools

    def logits(self, hidden: Tensor, is_draft: bool = False) -> Tensor:
        # No graph holds this, so changing the settings would cost the host on every step.
        with override(batch_invariant=True) if self._batch_invariant else nullcontext():
            return self.model.logits(hidden, is_draft=is_draft)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The first call brings the checkpoint, which has been read already."""
        if self._awaits_checkpoint:
            self._awaits_checkpoint = False
            return
        self._updater.write(
            pair for named in weights for pair in list(self._updater.checked(*named))
        )
