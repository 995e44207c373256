"""The cache layouts that inference engines use, passed as views."""

import pytest
import torch

from helpers import assert_right, sample
from opforge._checks.samples import Samples

LAYOUTS = {
    "head_major": lambda normal: normal(2, 5, 2, 4, 128).transpose(2, 3).unbind(0),
    "interleaved_by_block": lambda normal: normal(5, 2, 4, 2, 128).unbind(1),
    "side_by_side": lambda normal: normal(5, 4, 2, 256).chunk(2, dim=-1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_projection_into_each_layout(layout, device):
    normal = Samples(device, torch.bfloat16).normal
    query, key, value = normal(6, 8, 128).split([4, 2, 2], dim=1)
    key_cache, value_cache = LAYOUTS[layout](normal)
    assert_right(
        "rotary_embedding", {**sample("rotary_embedding", device), "query": query, "key": key}
    )
    slots = torch.tensor([19, 0, -1, 3, 4, 11], device=device)
    assert_right(
        "reshape_paged_cache",
        {
            "key": key,
            "value": value,
            "key_cache": key_cache,
            "value_cache": value_cache,
            "slot_mapping": slots,
        },
    )
    mapping = torch.tensor([[4, 1], [0, 3]], device=device)
    assert_right(
        "block_copy",
        {"key_caches": [key_cache], "value_caches": [value_cache], "block_mapping": mapping},
    )
