"""vLLM's cache manager learns of a model's caches from its layers. These stand in for opforge's
blocks: they are never called, and only receive the memory and each step's metadata."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from opforge._models import layers
from opforge._models.layers import Pool
from opforge._models.layers.gdn import state_pools_of, with_replay
from opforge._vllm.releases import WithoutDraftBlocks, kv_cache_shape
from opforge._vllm.support import caching_of


class _Builder(AttentionMetadataBuilder):
    """The operators take vLLM's common metadata as it is, whose tensors keep their addresses."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        *_: Any,
        **__: Any,
    ) -> CommonAttentionMetadata:
        return common_attn_metadata


class _NoImpl(AttentionImpl):
    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def forward(self, *_: Any, **__: Any) -> Tensor:
        raise AssertionError("opforge's blocks do the attention")


class _PagedBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    get_kv_cache_shape = staticmethod(kv_cache_shape)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return _NoImpl

    @staticmethod
    def get_builder_cls() -> type:
        return _Builder

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class _StateBackend(_PagedBackend):
    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any) -> list[Any]:
        return [MultipleOf(1)]

    @classmethod
    def is_ssm(cls) -> bool:
        return True


class PagedCache(Attention):
    def __init__(
        self, block: layers.Attention | layers.LatentAttention, config: VllmConfig, name: str
    ) -> None:
        (_, heads, dim), self._dtype = block.pools[0].shape, block.pools[0].dtype
        self._count = len(block.pools)
        dim = dim * self._count // 2  # A latent takes the room of a key and a value.
        super().__init__(
            block.num_heads,
            dim,
            dim**-0.5,
            heads,
            cache_config=config.cache_config,
            prefix=name,
            attn_backend=_PagedBackend,
        )
        self.sliding_window = block.window  # vLLM frees the blocks that have left it.

    def pools(self) -> tuple[Tensor, ...]:
        return tuple(self.kv_cache.view(self._dtype).transpose(1, 2).chunk(self._count, dim=-1))


class StateCache(WithoutDraftBlocks, nn.Module, MambaBase):
    kv_cache: tuple[Tensor, ...]
    mamba_type = MambaAttentionBackendEnum.GDN_ATTN

    def __init__(self, block: layers.Block, config: VllmConfig, name: str) -> None:
        super().__init__()
        self._pools, self.prefix, self.layer_name = block.pools, name, name
        config.compilation_config.static_forward_context[name] = self

    def get_state_shape(self) -> list[tuple[int, ...]]:
        return [pool.shape for pool in self._pools]

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return tuple(pool.dtype for pool in self._pools)

    def get_attn_backend(self) -> type:
        return _StateBackend

    def pools(self) -> tuple[Tensor, ...]:
        return self.kv_cache


def state_pools(config: VllmConfig) -> list[Pool]:
    """Of a rank's Gated DeltaNet layer."""
    model, ranks = config.model_config, config.parallel_config.tensor_parallel_size
    text = model.hf_text_config
    keys = (text.linear_num_key_heads // ranks, text.linear_key_head_dim)
    values = (text.linear_num_value_heads // ranks, text.linear_value_head_dim)
    pools = state_pools_of(*keys, *values, text.linear_conv_kernel_dim, model.dtype)
    return with_replay(*pools, caching_of(config).drafts or 0)


class Caches(nn.ModuleList):
    def __init__(self, blocks: Sequence[layers.Block], config: VllmConfig, prefix: str) -> None:
        super().__init__()
        self._owners = [block.lender or block for block in blocks]
        self.of_blocks: list[Any] = []  # For each, its own, its lender's, or the one before it.
        for block in blocks:
            name = f"{prefix}.layers.{len(self)}.cache".lstrip(".")
            if isinstance(block, layers.Attention | layers.LatentAttention):
                self.append(PagedCache(block, config, name))
            elif block.pools:
                self.append(StateCache(block, config, name))
            self.of_blocks.append(
                self.of_blocks[blocks.index(block.lender)] if block.lender else self[-1]
            )

    def pools(self) -> list[Sequence[Tensor]]:
        pairs = zip(self._owners, self.of_blocks, strict=True)
        return [cache.pools() if block.pools else () for block, cache in pairs]

    def stand_ins(self, device: torch.device) -> list[Sequence[Tensor]]:
        """For `idle_step`."""
        return [
            [torch.empty((1, *pool.shape), dtype=pool.dtype, device=device) for pool in block.pools]
            for block in self._owners
        ]
