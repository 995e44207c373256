"""The blocks that model families are made of. None knows which family it serves."""

from opforge._models.layers.attention import Attention, Heads, WholeNormAttention
from opforge._models.layers.block import BLOCK_SIZE, Block, Layer, Step
from opforge._models.layers.gdn import GatedDeltaNet
from opforge._models.layers.mlp import Mlp
from opforge._models.layers.moe import Moe, SigmoidMoe

__all__ = [
    "BLOCK_SIZE",
    "Attention",
    "Block",
    "GatedDeltaNet",
    "Heads",
    "Layer",
    "Mlp",
    "Moe",
    "SigmoidMoe",
    "Step",
    "WholeNormAttention",
]
