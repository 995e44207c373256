"""Seeded random sizes, drawn from near the tile and vector boundaries."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opforge
from helpers import assert_right, assert_same_bits, sample
from opforge._checks.spec import Case

dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
activations = st.sampled_from(["silu", "gelu", "gelu_tanh"])


def sizes(limit):
    edges = [
        n + d
        for n in (8, 16, 32, 48, 64, 96, 128, 160, 256, 512, 1024, 4096, 16384)
        for d in (-8, -1, 0, 1, 8)
    ]
    return st.sampled_from([n for n in edges if 0 < n <= limit]) | st.integers(1, limit)


def widths(limit):
    """Mostly those that the tensor cores take."""
    return sizes(limit // 8).map(lambda n: 8 * n) | sizes(limit)


ROW_OPS = [
    "softmax",
    "reduce_sum",
    "reduce_max",
    "rms_norm",
    "residual_rms_norm",
    "gated_rms_norm",
    "silu_and_mul",
]


@given(op=st.sampled_from(ROW_OPS), rows=sizes(40), half=widths(17000), dtype=dtypes)
def test_row_operators(every_kernel, op, rows, half, dtype):
    assert_right(op, sample(op, every_kernel, Case(rows, 2 * half), dtype))


@given(m=sizes(600), n=sizes(1100), k=widths(600), bias=st.booleans(), dtype=dtypes)
def test_linear(every_kernel, m, n, k, bias, dtype):
    assert_right("linear", sample("linear", every_kernel, Case(m, n, k, with_bias=bias), dtype))


@given(
    tokens=sizes(600),
    experts=st.integers(4, 20),
    top_k=st.integers(1, 4),
    hidden=widths(300),
    width=widths(300),
    shared=st.just(0) | widths(100),
    activation=activations,
    dtype=dtypes,
)
def test_fused_moe(every_kernel, tokens, experts, top_k, hidden, width, shared, activation, dtype):
    case = Case(tokens, experts, top_k, hidden, width, shared_width=shared, activation=activation)
    assert_right("fused_moe", sample("fused_moe", every_kernel, case, dtype))


@given(tokens=sizes(4200), experts=sizes(4096), top_k=st.integers(1, 10), seed=st.integers(0, 99))
def test_the_sort_is_stable_and_drops_strangers(device, tokens, experts, top_k, seed):
    ids = torch.randint(
        -2, experts + 2, (tokens, top_k), generator=torch.Generator().manual_seed(seed)
    )
    assert_right("moe_compute_index", {"topk_ids": ids.to(device), "num_experts": experts})


@given(
    experts=sizes(4096),
    top_k=sizes(70),
    scoring=st.sampled_from(["softmax", "sigmoid"]),
    dtype=dtypes,
)
def test_topk(every_kernel, experts, top_k, scoring, dtype):
    case = Case(5, experts, min(top_k, experts), scoring=scoring)
    assert_right("moe_topk", sample("moe_topk", every_kernel, case, dtype))


def any_layout(data, shape, dtype, device):
    order = data.draw(st.permutations(range(len(shape))))
    steps = [data.draw(st.sampled_from([1, 1, 2])) for _ in shape]
    memory = torch.randn([shape[d] * steps[d] for d in order], device=device).to(dtype)
    view = memory.permute([order.index(d) for d in range(len(shape))])
    return view[tuple(slice(None, None, step) for step in steps)]


shapes = st.lists(st.sampled_from([1, 2, 3, 8, 17, 70]), max_size=3)


@given(data=st.data(), shape=shapes, source=dtypes, target=dtypes)
def test_copy_between_any_layouts(every_kernel, data, shape, source, target):
    x, out = (any_layout(data, shape, dtype, every_kernel) for dtype in (source, target))
    assert_same_bits(opforge.copy(x, out=out), x.to(target))


@given(data=st.data(), blocks=st.lists(shapes, min_size=1, max_size=6), dtype=dtypes)
def test_block_copy_over_any_pools(device, data, blocks, dtype):
    pools = [any_layout(data, [4, *block], dtype, device) for block in blocks]
    mapping = torch.tensor([[3, 0], [3, 2]], device=device)
    assert_right(
        "block_copy", {"key_caches": pools, "value_caches": None, "block_mapping": mapping}
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind", [None, "fp8", "fp8a", "int4", "int4/32", "int4/64", "mxfp4", "nvfp4"]
)
@given(
    m=st.sampled_from([9, 17, 33, 50, 65, 129, 200, 257, 515, 1025, 2100]),
    n=st.sampled_from([200, 1032, 2200, 4104]),
    k=st.sampled_from([96, 320, 1056, 8224]),
    experts=st.sampled_from([0, 0, 2, 9]),
    half=st.sampled_from([torch.float16, torch.bfloat16]),
)
def test_products_of_every_tiling(kind, m, n, k, experts, half):
    op = "group_gemm" if experts else "linear"
    case = Case(m, experts, n, k, True, kind=kind) if experts else Case(m, n, k, True, kind)
    assert_right(op, sample(op, torch.device("cuda"), case, half))
