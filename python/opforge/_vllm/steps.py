"""From vLLM's metadata to what each block needs, on the device and so inside any CUDA graph."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata

from opforge._models.layers import BLOCK_SIZE, Step
from opforge._models.layers.prompts import LEAST_QUERIES, Prompts, plan_prompts


class Steps:
    """Of one forward pass. Each group of caches has a block table of its own."""

    def __init__(
        self,
        any_group: CommonAttentionMetadata,
        angles: dict[str, Any],
        state_block_size: int,
        most_drafts: int,
    ) -> None:
        self._seq_lens: Tensor = any_group.seq_lens
        self._angles, self._state_block_size = angles, state_block_size
        count = angles["positions"].shape[-1]
        longest = any_group.max_query_len
        self._is_even = longest <= 1 + most_drafts and longest * len(self._seq_lens) == count
        self._cu_seqlens = None if self._is_even and longest == 1 else any_group.query_start_loc
        self._count = count
        self._steps: dict[int, Step] = {}

    def of(self, group: CommonAttentionMetadata, is_paged: bool) -> Step:
        if id(group) not in self._steps:
            table, seq_lens = group.block_table_tensor, group.seq_lens
            self._steps[id(group)] = Step(
                slot_mapping=group.slot_mapping[: self._count],
                block_table=table,
                seq_lens=seq_lens,
                cu_seqlens=self._cu_seqlens,
                slots=seq_lens if is_paged else self._slots(table),
                is_even=self._is_even,
                **self._angles,
            )
        return self._steps[id(group)]

    def _slots(self, table: Tensor) -> Tensor:
        """A state is in the block of its sequence's last token."""
        return (table if table.shape[1] == 1 else table.gather(1, self._last_blocks))[:, 0]

    @cached_property
    def _last_blocks(self) -> Tensor:
        last_tokens = (self._seq_lens - 1).clamp_(min=0).long()
        return (last_tokens // self._state_block_size)[:, None]


def prompts_of(group: CommonAttentionMetadata, block_size: int, most_keys: int) -> Prompts | None:
    """The host's lengths are exact for sequences that are not decoding."""
    if group.max_query_len < LEAST_QUERIES or group.seq_lens_cpu_upper_bound is None:
        return None
    counts = group.query_start_loc_cpu.diff().tolist()
    lengths = group.seq_lens_cpu_upper_bound[: len(counts)].tolist()
    return plan_prompts(counts, lengths, group.block_table_tensor, block_size, most_keys)


def idle_step(count: int, angles: dict[str, Any], expands_prompts: bool) -> Step:
    """For vLLM's memory profile, before there are caches: a prompt that needs all the workspace of
    a real one, and writes to none."""
    device = angles["positions"].device
    nowhere, zero = (torch.full((count,), value, device=device) for value in (-1, 0))
    prompts = None
    if expands_prompts:  # After as many earlier tokens, all in the one block.
        table = zero.new_zeros((1, 2 * count))
        prompts = plan_prompts([count], [2 * count], table, BLOCK_SIZE, count)
    return Step(
        prompts=prompts,
        slot_mapping=nowhere,
        block_table=zero[None],
        seq_lens=zero[:1],
        cu_seqlens=torch.arange(2, device=device) * count,
        slots=nowhere[:1],
        **angles,
    )
