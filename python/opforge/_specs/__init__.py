"""A file for each family of operators, with every operator's `Spec`."""

import torch

from opforge._checks.spec import Row
from opforge._specs import (
    attention,
    cache,
    elementwise,
    gdn,
    gemm,
    mla,
    moe,
    moe_steps,
    norm,
    reduce,
    rope_attention,
    sampling,
)

_FAMILIES = (
    elementwise,
    reduce,
    norm,
    cache,
    gemm,
    moe_steps,
    moe,
    attention,
    mla,
    rope_attention,
    gdn,
    sampling,
)
SPECS = {spec.op: spec for family in _FAMILIES for spec in family.SPECS}


def rows_for(device: torch.device) -> list[Row]:
    return [row for spec in SPECS.values() for row in spec.rows(device)]
