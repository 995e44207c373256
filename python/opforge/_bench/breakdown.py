"""Where the time of one step of decode goes on a GPU."""

from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from opforge._checks.spec import tensors_in
from opforge._runner.llm import LLM

_REPLAYS = 9


class Share(NamedTuple):
    """All of a step's calls of one operator with one size of weights."""

    name: str
    calls: int
    kernels: int
    time_us: float
    bytes: float


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, dict[str, Any]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "opforge":
            names = (argument.name for argument in func._schema.arguments)
            self.calls.append((func, dict(zip(names, args, strict=False))))
        return func(*args, **(kwargs or {}))


def _kernel_ends(work: Callable[[], object]) -> list[tuple[float, str]]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    on_gpu = (event for event in profiler.events() if event.device_type.name == "CUDA")
    return sorted((event.time_range.end, event.name) for event in on_gpu)


def _bytes_moved(op: str, a: dict[str, Any]) -> float:
    """At the least: of a table or a pool, only what is used."""
    used: dict[str, float] = {}
    if op == "gather_rows":
        used = {"x": len(a["out"]) / len(a["x"])}
    elif op == "routed_moe":
        share = len(a["logits"].topk(a["top_k"]).indices.unique()) / len(a["w13"])
        used = dict.fromkeys(("w13", "w2", "w13_scale", "w2_scale"), share) | {"upcoming": 0}
    elif op == "qk_norm_rope_attention":
        share = int(a["seq_lens"].sum()) / a["key_cache"].shape[:2].numel()
        used = {"key_cache": share, "value_cache": share, "cos_sin_cache": 0}
    elif op == "gated_deltanet":
        share, writes = len(a["out"]) / len(a["state"]), a.get("replay_buffer") is None
        used = dict.fromkeys(("state", "conv_state"), share * (1 + writes))
        used["replay_buffer"] = share
    return sum(t.nbytes * used.get(name, 1) for name in a for t in tensors_in(a[name]))


def step_breakdown(llm: LLM, prompts: Tensor, options: dict[str, Any]) -> list[Share]:
    """Kernels overlap, so each is charged the time from its predecessor's end to its own."""
    for result in llm.stream(prompts, max_new_tokens=32, stop_tokens=(), **options):
        if result.prompt_index == len(prompts) - 1 and len(result.token_ids) == 4:
            break
    executor = llm._parts[0].executor
    assert executor is not None
    with torch.inference_mode():
        with _Recorder() as recorder:
            executor.run(executor.shape)
        marker = torch.empty(1, device=llm.device)

        def call_by_call() -> None:
            for func, arguments in recorder.calls:
                func(*arguments.values())
                marker.fill_(1)

        kinds = "".join("k" if "opforge" in name else " " for _, name in _kernel_ends(call_by_call))
        counts = [len(run) for run in kinds.split(" ")[:-1]]
        graph = executor.graph(executor.shape)

        def replays() -> None:
            for _ in range(_REPLAYS + 1):
                graph.replay()

        ends = [end for end, name in _kernel_ends(replays) if "opforge" in name]

    shares: dict[str, Share] = {}
    total = done = sum(counts)
    for (func, arguments), count in zip(recorder.calls, counts, strict=True):
        op = name = func._opname
        if "weight" in arguments and op.endswith("linear"):
            name += " {}x{}".format(*arguments["weight"].shape)
        time_us = median(
            ends[last + count] - ends[last]
            for last in range(done - 1, done - 1 + _REPLAYS * total, total)
        )
        done += count
        parts = (1, count, time_us, _bytes_moved(op, arguments))
        so_far = shares[name][1:] if name in shares else (0, 0, 0, 0)
        shares[name] = Share._make((name, *(a + b for a, b in zip(so_far, parts, strict=True))))
    return sorted(shares.values(), key=lambda share: -share.time_us)
