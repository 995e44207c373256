"""Every operator on tensors that border on unmapped addresses. Poison shows a stray read only if
its value is used; here any such read is a fault, also one by TMA."""

from functools import cache
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from helpers import CASES, assert_right, every_op, mapped, sample, with_out

PAGE = 2 << 20


@cache
def island(number, size):
    """Bytes with a reserved but unmapped page on either side. They last as long as the process."""
    cuda = pytest.importorskip("cuda.bindings.driver")

    def call(function, *arguments):
        status, *results = function(*arguments)
        assert status == cuda.CUresult.CUDA_SUCCESS
        return results[0] if results else None

    kind, access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
    kind.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location.type = access.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    start = int(call(cuda.cuMemAddressReserve, size + 2 * PAGE, PAGE, 0, 0)) + PAGE
    call(cuda.cuMemMap, start, size, 0, call(cuda.cuMemCreate, size, kind, 0), 0)
    call(cuda.cuMemSetAccess, start, size, [access], 1)
    interface = {"shape": (size,), "typestr": "|u1", "data": (start, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def at_edge(arguments, edge):
    numbers = count()

    def place(x):
        padded = x.nbytes + -x.nbytes % 16
        memory = island(next(numbers), (padded // PAGE + 1) * PAGE)
        first = 0 if edge == "start" else len(memory) - padded
        return memory[first : first + x.nbytes].view(x.dtype).view(x.shape).copy_(x)

    return mapped(arguments, place)


@every_op
@pytest.mark.parametrize("edge", ["start", "end"])
def test_tensors_at_the_edge_of_mapped_memory(op, gpu, edge):
    for case in CASES[op]:
        assert_right(op, at_edge(with_out(op, sample(op, gpu, case)), edge))
