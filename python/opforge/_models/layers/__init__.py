"""The blocks that model families are made of. None knows which family it serves."""

from opforge._models.layers.attention import Attention, Heads, WholeNormAttention
from opforge._models.layers.block import BLOCK_SIZE, MOST_DRAFTS, Block, Caching, Layer, Pool, Step
from opforge._models.layers.gdn import GatedDeltaNet
from opforge._models.layers.mlp import Mlp
from opforge._models.layers.moe import Moe, SigmoidMoe

__all__ = [
    "BLOCK_SIZE",
    "MOST_DRAFTS",
    "Attention",
    "Block",
    "Caching",
    "GatedDeltaNet",
    "Heads",
    "Layer",
    "Mlp",
    "Moe",
    "Pool",
    "SigmoidMoe",
    "Step",
    "WholeNormAttention",
]
