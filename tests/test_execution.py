"""Every operator in CUDA graphs, on streams, behind dependent launches and under torch.compile."""

from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import opforge
from helpers import CASES, assert_same_bits, cloned, every_op, mapped, poisoned, sample, with_rows
from opforge._checks.run import run
from opforge._checks.samples import Samples
from opforge._checks.spec import Case, tensors_in

CUDA = torch.device("cuda")


@every_op
def test_graph_replay_with_new_data(op, gpu):
    for case in CASES[op]:
        static, fresh = sample(op, gpu, case), sample(op, gpu, case, seed=1)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = run(op, static)
        run(op, sample(op, gpu, with_rows(op, 500)))
        for old, new in zip(tensors_in(static), tensors_in(fresh), strict=True):
            old.copy_(new)
        graph.replay()
        assert_same_bits(outputs, run(op, fresh))


@every_op
def test_inputs_written_by_the_preceding_kernel(op, gpu):
    """Each input in turn is poison until the very launch before the operator's."""
    for case in CASES[op]:
        arguments = sample(op, gpu, case)
        with opforge.override(dependent_launch=False):
            wanted = run(op, cloned(arguments))
        trials = []
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for late in list(tensors_in(arguments))[:12]:
                target = poisoned(torch.empty_like(late))
                trial = mapped(arguments, lambda t, a=late, b=target: b if t is a else t.clone())
                opforge.copy(late, out=target)
                trials.append(run(op, trial))
        graph.replay()
        for outputs in trials:
            assert_same_bits(outputs, wanted)


def weights_of(arguments):
    """What `constant_weights` is about. Kernels load nothing else early."""
    names = ("weight", "w13", "w2", "q_weight", "k_weight", "cos_sin_cache", "position_axes")
    named = [arguments.get(name) for name in names]
    return list(tensors_in([named, (arguments.get("shared") or ())[:2]]))


@every_op
def test_constant_weights_change_no_bit(op, gpu):
    """Every other input in turn is poison until the very launch before the operator's."""
    for case in CASES[op]:
        arguments = sample(op, gpu, case)
        with opforge.override(dependent_launch=False):
            wanted = run(op, cloned(arguments))
        constant = {id(t) for t in weights_of(arguments)}
        trials = []
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for late in [t for t in tensors_in(arguments) if id(t) not in constant][:10]:
                target = poisoned(torch.empty_like(late))
                trial = mapped(
                    arguments,
                    lambda t, a=late, b=target, same=constant: (
                        b if t is a else t if id(t) in same else t.clone()
                    ),
                )
                opforge.copy(late, out=target)
                with opforge.override(constant_weights=True):
                    trials.append(run(op, trial))
        graph.replay()
        for outputs in trials:
            assert_same_bits(outputs, wanted)


@pytest.mark.parametrize("tokens", [1, 5, 16, 64])
def test_constant_weights_that_are_copied_on_their_way(tokens, gpu):
    """Strided weights pass through a temporary, which the caller can make no promise about."""
    samples = Samples(gpu, torch.bfloat16)
    x, weights = samples.normal(tokens, 2048), samples.weights(4, 2048, 1024)
    wanted = [opforge.linear(x, weight.T.contiguous()) for weight in weights]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), opforge.override(constant_weights=True):
        results = [opforge.linear(x, weight.T) for weight in weights]
    graph.replay()
    assert_same_bits(results, wanted)


@pytest.mark.parametrize("kind", [None, "fp8", "int4", "nvfp4"])
@pytest.mark.parametrize("tokens", [1, 3, 8, 16, 40])
def test_a_chain_under_constant_weights(kind, tokens, gpu):
    """Several kernels run ahead at once, over buffers that the earlier ones still use."""
    samples = Samples(gpu, torch.bfloat16)
    up, down = samples.stored(kind, 8192, 1024), samples.stored(kind, 1024, 4096)
    first, norm = samples.normal(tokens, 1024), samples.normal(1024)

    def chain():
        x, residual = first, None
        for _ in range(12):
            both, _, residual = opforge.norm_linear(x, residual, norm, up)
            x = opforge.linear(opforge.silu_and_mul(both), down)
        return x, residual

    with opforge.override(dependent_launch=False):
        wanted = chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), opforge.override(constant_weights=True):
        results = chain()
    for _ in range(20):
        graph.replay()
        assert_same_bits(results, wanted)


@pytest.mark.gpu
@every_op
def test_two_streams_on_two_threads(op):
    calls = [sample(op, CUDA, CASES[op][-1], seed=seed) for seed in range(2)]
    serial = [run(op, cloned(arguments)) for arguments in calls]
    torch.cuda.synchronize()

    def on_own_stream(arguments):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(2_000_000)  # Work on any other stream would now run too early.
            outputs = [run(op, cloned(arguments)) for _ in range(4)]
            torch.cuda.current_stream().synchronize()
        return outputs

    with ThreadPoolExecutor(2) as pool:
        for outputs, wanted in zip(pool.map(on_own_stream, calls), serial, strict=True):
            assert_same_bits(outputs, [wanted] * 4)


@pytest.mark.gpu
def test_two_threads_give_one_kernel_different_shared_memory():
    calls = [sample("linear", CUDA, Case(1, n, 8448, kind="int4")) for n in (2064, 8224)]
    serial = [run("linear", arguments) for arguments in calls]
    assert opforge.last_kernels() == ["gemm_int4_sm80"]

    def repeated(arguments):
        return [run("linear", arguments) for _ in range(2000)][-1]

    with ThreadPoolExecutor(2) as pool:
        assert_same_bits(list(pool.map(repeated, calls)), serial)


def run_nvfp4_experts():
    run("fused_moe", sample("fused_moe", CUDA, Case(90, 40, 3, 1056, 416, kind="nvfp4")))
    return opforge.last_kernels()


@pytest.mark.gpu
def test_a_first_launch_whose_static_shared_memory_takes_it_past_48_kib():
    """In a new process, since any larger launch of the kernel would have raised its limit."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert "gemm_fp4_sm80" in pool.submit(run_nvfp4_experts).result()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_op
def test_a_gpu_that_is_not_the_current_one(op):
    arguments = sample(op, CUDA, CASES[op][-1])
    elsewhere = run(op, mapped(arguments, lambda t: t.to("cuda:1")))
    assert torch.cuda.current_device() == 0
    assert_same_bits(mapped(elsewhere, torch.Tensor.cuda), run(op, arguments))


@every_op
def test_opcheck(op, best):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "opforge":
                calls.append((func, args))
            return func(*args, **(kwargs or {}))

    with Record():
        run(op, sample(op, best))
    [(overload, args)] = calls
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    # The other two compare results, which they cannot do in e4m3.
    checks = checks[:2] if op == "quantize_fp8" else [*checks, "test_schema"]
    assert set(torch.library.opcheck(overload, args, test_utils=checks).values()) == {"SUCCESS"}


@every_op
def test_traces_into_one_graph(op, best):
    torch.compiler.reset()
    function = getattr(opforge, op)
    compiled = torch.compile(
        lambda a: function(**a), fullgraph=True, backend="aot_eager", dynamic=True
    )
    for case in (CASES[op][0], CASES[op][-1] if op != "block_copy" else CASES[op][1]):
        arguments = sample(op, best, case)
        twin = cloned(arguments)
        assert_same_bits([compiled(arguments), arguments], [function(**twin), twin])


@pytest.mark.slow
def test_in_place_operators_on_views_under_inductor(best):
    def layer(x, residual, norm, qkv_weight, rope, cache, slots, experts):
        opforge.fused_add_rms_norm(x, residual, norm)
        q, k, v = opforge.linear(x, qkv_weight).view(6, 8, 128).split([4, 2, 2], dim=1)
        opforge.rotary_embedding(rope["positions"], q, k, 128, rope["cos_sin_cache"])
        opforge.reshape_paged_cache(k, v, cache[:, 0], cache[:, 1], slots)
        return opforge.fused_moe(**{**experts, "x": x}) * 2, q.clone()

    normal = Samples(best, torch.bfloat16).normal
    arguments = [
        *(normal(6, 64), normal(6, 64), normal(64), normal(1024, 64)),
        sample("rotary_embedding", best),
        normal(3, 2, 4, 2, 128),
        torch.tensor([7, 0, -1, 3, 11, 4], device=best),
        sample("fused_moe", best),
    ]
    twin = cloned(arguments)
    torch.compiler.reset()
    with torch.no_grad():
        assert_same_bits(
            [torch.compile(layer, fullgraph=True)(*arguments), arguments], [layer(*twin), twin]
        )
