"""The CPU's stand-in for a CUDA graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

_ALLOCATIONS = {"empty", "new_empty", "empty_like"}


def _write_again(result: Tensor, call: Callable[[], Tensor]) -> None:
    result.copy_(call())


def _is_view(result: Any, args: Any) -> bool:
    def storages(values: Any) -> set[int]:
        leaves, _ = tree_flatten(values)
        return {t.untyped_storage().data_ptr() for t in leaves if isinstance(t, Tensor)}

    return storages(result) <= storages(args)


class Tape(TorchDispatchMode):
    """Notes the operators that run under it, with their tensors, which it keeps. Running them again
    needs no allocation, no view and none of the Python between them."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Callable[[], object]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or PyTorch would import its compiler, which takes 150 MB.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **(kwargs or {}))
        result = call()
        if func._schema.is_mutable:
            self._calls.append(call)
        elif func.overloadpacket.__name__ not in _ALLOCATIONS and not _is_view(result, args):
            self._calls.append(partial(_write_again, result, call))
        return result

    def replay(self) -> None:
        for call in self._calls:
            call()
