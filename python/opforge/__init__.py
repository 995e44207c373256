"""Operators for LLM inference, on NVIDIA GPUs and CPUs. Results carry no gradient."""

from opforge import _ops
from opforge._integrations.patch import PatchReport, patch
from opforge._ops.attention import *
from opforge._ops.cache import *
from opforge._ops.elementwise import *
from opforge._ops.gdn import *
from opforge._ops.gemm import *
from opforge._ops.moe import *
from opforge._ops.norm import *
from opforge._ops.reduce import *
from opforge._ops.sampling import *
from opforge._ops.weights import *
from opforge._runner.generation import Generation
from opforge._runner.llm import LLM
from opforge._runner.options import Request
from opforge._runtime import build_info as _build_info
from opforge._runtime import last_kernels, last_plan, other_plans, override

__version__ = _build_info().version

__all__ = [
    "LLM",
    "Generation",
    "PatchReport",
    "Request",
    "last_kernels",
    "last_plan",
    "other_plans",
    "override",
    "patch",
]
__all__ += _ops.attention.__all__
__all__ += _ops.cache.__all__
__all__ += _ops.elementwise.__all__
__all__ += _ops.gdn.__all__
__all__ += _ops.gemm.__all__
__all__ += _ops.moe.__all__
__all__ += _ops.norm.__all__
__all__ += _ops.reduce.__all__
__all__ += _ops.sampling.__all__
__all__ += _ops.weights.__all__
