"""Where the time of one step goes on a GPU."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from opforge._checks.spec import tensors_in
from opforge._runner.llm import LLM
from opforge._runtime import last_kernels

_REPLAYS = 9


class Share(NamedTuple):
    """All of a step's calls of one operator with one size of weights."""

    name: str
    calls: int
    kernels: int
    time_us: float
    bytes: float
    operations: float = 0  # Of matrix products. Those in e4m3 count half.


def total_of(name: str, shares: Sequence[Share]) -> Share:
    return Share._make((name, *map(sum, list(zip(*shares, strict=True))[1:])))


class _Recorder(TorchDispatchMode):
    """Notes each operator's work, and launches a kernel of PyTorch's after its own."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.calls: list[Share] = []
        self._marker = torch.empty(1, device=device)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace == "opforge" and (kernels := last_kernels()):
            self._marker.fill_(1)
            names = (argument.name for argument in func._schema.arguments)
            op = name = func._opname
            a = dict(zip(names, args, strict=False))
            if "weight" in a and op.endswith("linear"):
                name += " {}x{}".format(*a["weight"].shape)
            operations = _operations(op, a) / (1 + ("gemm_fp8_sm90" in kernels))
            self.calls.append(Share(name, 1, 0, 0, _bytes_moved(op, a), operations))
        return result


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
    elif op == "mla_attention":
        used = {"cache": int(a["seq_lens"].sum()) / a["cache"].shape[:2].numel()}
    elif op == "qk_norm_rope_cache":
        used = dict.fromkeys(("key_cache", "value_cache", "cos_sin_cache"), 0)
    elif op == "qk_norm_rope_attention":
        share = int(a["seq_lens"].sum()) / a["key_cache"].shape[:2].numel()
        used = {"key_cache": share, "value_cache": share, "cos_sin_cache": 0}
    elif op == "gated_deltanet":
        share, writes = len(a["slots"]) / len(a["state"]), a.get("replay_buffer") is None
        used = dict.fromkeys(("state", "conv_state"), share * (1 + writes))
        used["replay_buffer"] = share
    return sum(t.nbytes * used.get(name, 1) for name in a for t in tensors_in(a[name]))


def _operations(op: str, a: dict[str, Any]) -> float:
    if op.endswith("linear"):
        return float(2 * a["x"].numel() * len(a["weight"]))
    if op == "routed_moe":
        shared = 0 if a["shared_w13"] is None else len(a["shared_w13"])
        return float(3 * a["x"].numel() * (a["top_k"] * a["w13"].shape[1] + shared))
    if op == "qk_norm_rope_attention" and a["cu_seqlens_q"] is not None and not a["window"]:
        queries = a["cu_seqlens_q"].diff()
        return float(4 * a["query"][0].numel() * (queries * (a["seq_lens"] - queries / 2)).sum())
    return 0


def step_breakdown(
    llm: LLM, prompts: Tensor, options: dict[str, Any], is_decode: bool
) -> list[Share]:
    """Of a step of decode, or else of the prompts' last step. Kernels overlap, so each is charged
    the time from its predecessor's end to its own."""
    count = 32 if is_decode else 1
    for result in llm.stream(prompts, max_new_tokens=count, stop_tokens=(), **options):
        if result.prompt_index == len(prompts) - 1 and len(result.token_ids) == 4:
            break
    executor, recorder = llm._parts[0].executor, _Recorder(llm.device)
    assert executor is not None
    step = partial(executor.run, executor.shape)

    def recorded() -> None:
        with recorder:
            step()

    with torch.inference_mode():
        kinds = "".join("k" if "opforge" in name else " " for _, name in _kernel_ends(recorded))
        counts = [len(run) for run in kinds.split()]
        replay = executor.graph(executor.shape).replay if is_decode else step
        launches = _kernel_ends(lambda: [replay() for _ in range(_REPLAYS + 1)])
        ends = [end for end, name in launches if "opforge" in name]

    by_name: dict[str, list[Share]] = defaultdict(list)
    total = done = sum(counts)
    for call, count in zip(recorder.calls, counts, strict=True):
        time_us = median(
            ends[last + count] - ends[last]
            for last in range(done - 1, done - 1 + _REPLAYS * total, total)
        )
        done += count
        by_name[call.name].append(call._replace(kernels=count, time_us=time_us))
    return sorted((total_of(*named) for named in by_name.items()), key=lambda s: -s.time_us)
