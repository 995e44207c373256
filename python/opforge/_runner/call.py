"""One call of a model: its sequences, stepped until all have finished."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

import torch

from opforge._runner.executor import NOT_FINITE, Executor
from opforge._runner.scheduler import Plan, Scheduler, Sequence


class Growth(NamedTuple):
    """A sequence as it was when it gained a token."""

    sequence: Sequence
    length: int
    finish_reason: str | None


def _steps(
    scheduler: Scheduler, executor: Executor, stream: torch.cuda.Stream | None
) -> Iterator[list[Growth] | list[None]]:
    """What each step adds, and then `None`. A step is launched before the last is waited for."""
    in_flight: tuple[Plan, Callable[[], list[int]]] | None = None
    while (plan := scheduler.plan()) or in_flight:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            if stream is not None:  # Whichever thread takes this step.
                stack.enter_context(torch.cuda.device(stream.device))
                stack.enter_context(torch.cuda.stream(stream))
            previous, in_flight = in_flight, (plan, executor.launch(plan)) if plan else None
        if previous:
            planned, wait = previous
            grown = scheduler.commit(planned, wait())
            for sequence in grown:
                _require_finite(sequence, executor.model.dtype)
            yield [Growth(s, len(s.generated), s.finish_reason) for s in grown]
    del executor  # Its caches must not live as long as the stream does.
    yield [None]


class Call:
    """Its methods need the model's lock."""

    def __init__(self, scheduler: Scheduler, executor: Executor) -> None:
        self._thread, device = threading.current_thread(), executor.model.ranks.device
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._steps = _steps(scheduler, executor, stream)
        self._ready: deque[Growth | Exception | None] = deque()

    def take(self) -> Growth | None:
        while not self._ready:
            if (step := next(self._steps, None)) is None:
                raise RuntimeError("this stream was ended by a later call on the same model")
            self._ready += step
        if isinstance(first := self._ready.popleft(), Exception):
            raise first
        return first

    def make_way(self) -> None:
        """For a later call. One from another thread first runs this to its end, and the results
        wait for their reader, who may be slow or gone."""
        if threading.current_thread() is not self._thread:
            try:
                for step in self._steps:
                    self._ready += step
            except Exception as error:  # It is that reader's.
                self._ready.append(error)
        self._steps = iter(())


def _require_finite(sequence: Sequence, dtype: torch.dtype) -> None:
    if sequence.generated[-1] == NOT_FINITE:
        overflow = ", or the model overflows float16 and needs bfloat16" * (dtype == torch.float16)
        raise ValueError(
            f"the logits for new token {len(sequence.generated)} of prompt "
            f"{sequence.prompt_index} are not finite: a weight is NaN or too large{overflow}"
        )
