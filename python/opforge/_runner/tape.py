"""The CPU's stand-in for a CUDA graph."""

import ctypes
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from opforge._native.c_api import check, library

_ALLOCATIONS = {"empty", "new_empty", "empty_like"}


def _write_again(result: Tensor, call: Callable[[], Tensor]) -> None:
    result.copy_(call())


def _is_view(result: Any, args: Any) -> bool:
    def storages(values: Any) -> set[int]:
        leaves, _ = tree_flatten(values)
        return {t.untyped_storage().data_ptr() for t in leaves if isinstance(t, Tensor)}

    return storages(result) <= storages(args)


class _Kernels:
    """Those of consecutive calls of opforge's operators, which the library runs again by itself."""

    def __init__(self) -> None:
        self._handle, self._calls = ctypes.c_void_p(), list[Callable[[], object]]()
        check(library.opforge_private_new_tape(ctypes.byref(self._handle)))
        weakref.finalize(self, library.opforge_private_delete_tape, self._handle)

    def record(self, call: Callable[[], object]) -> None:
        self._calls.append(call)  # It holds the tensors.
        library.opforge_private_record(self._handle)
        try:
            call()
        finally:
            library.opforge_private_record(None)

    def __call__(self) -> None:
        check(library.opforge_private_replay(self._handle))


class Tape(TorchDispatchMode):
    """Notes the operators that run under it, with their tensors, which it keeps. Running them again
    needs no allocation, no view, no check and none of the Python between them."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Callable[[], object]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or PyTorch would import its compiler, which takes 150 MB.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **(kwargs or {}))
        if func.namespace == "opforge":
            return self._last_kernels().record(call)
        result = call()
        if func._schema.is_mutable:
            self._calls.append(call)
        elif func.overloadpacket.__name__ not in _ALLOCATIONS and not _is_view(result, args):
            self._calls.append(partial(_write_again, result, call))
        return result

    def _last_kernels(self) -> _Kernels:
        last = self._calls[-1] if self._calls else None
        if not isinstance(last, _Kernels):
            self._calls.append(last := _Kernels())
        return last

    def replay(self) -> None:
        for call in self._calls:
            call()
