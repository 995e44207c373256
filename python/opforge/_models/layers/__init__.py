"""The blocks that model families are made of. None knows which family it serves."""

from opforge._models.layers.attention import (
    Attention,
    BorrowingAttention,
    Heads,
    WholeNormAttention,
)
from opforge._models.layers.block import BLOCK_SIZE, MOST_DRAFTS, Block, Caching, Layer, Pool, Step
from opforge._models.layers.gdn import GatedDeltaNet
from opforge._models.layers.layer_inputs import LayerInputMlp, LayerInputs
from opforge._models.layers.mla import LatentAttention, LatentHeads
from opforge._models.layers.mlp import Mlp
from opforge._models.layers.moe import BiasedMoe, DeepSeekMoe, Moe, MoeBesideMlp

__all__ = [
    "BLOCK_SIZE",
    "MOST_DRAFTS",
    "Attention",
    "BiasedMoe",
    "Block",
    "BorrowingAttention",
    "Caching",
    "DeepSeekMoe",
    "GatedDeltaNet",
    "Heads",
    "LatentAttention",
    "LatentHeads",
    "Layer",
    "LayerInputMlp",
    "LayerInputs",
    "Mlp",
    "Moe",
    "MoeBesideMlp",
    "Pool",
    "Step",
    "WholeNormAttention",
]
