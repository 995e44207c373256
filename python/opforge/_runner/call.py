"""One call of a model: its sequences, stepped until all have finished."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import torch

from opforge._runner.executor import NOT_FINITE, Executor
from opforge._runner.generation import Generation, Report
from opforge._runner.plan import Outcome, Plan
from opforge._runner.scheduler import Scheduler
from opforge._runner.sequence import Sequence


def _require_finite(plan: Plan, outcome: Outcome, dtype: torch.dtype) -> None:
    places = [
        f"new token {len(s.generated) + number} of prompt {s.prompt_index}"
        for (s, *_), rows in zip(plan.draws, outcome.kept(plan), strict=True)
        for number, row in enumerate(rows, 1)
        if outcome.tokens[row] == NOT_FINITE and not s.finish_reason
    ]
    scored = ((chunk.sequence, position) for chunk in plan.chunks for position in chunk.scored)
    places += [
        f"token {position + 1} of prompt {s.prompt_index}"
        for score, (s, position) in zip(outcome.prompt_scores, scored, strict=False)
        if math.isnan(score.logprob)
    ]
    if places:
        overflow = ", or the model overflows float16 and needs bfloat16" * (dtype == torch.float16)
        raise ValueError(
            f"the logits for {places[0]} are not finite: a weight is NaN or too large{overflow}"
        )


def _outcomes(
    scheduler: Scheduler, executor: Executor, stream: torch.cuda.Stream | None
) -> Iterator[tuple[Plan, Outcome]]:
    """A step is launched before the last is waited for."""
    in_flight: tuple[Plan, Callable[[], Outcome]] | None = None
    while (plan := scheduler.plan()) or in_flight:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            if stream is not None:  # Whichever thread takes this step.
                stack.enter_context(torch.cuda.device(stream.device))
                stack.enter_context(torch.cuda.stream(stream))
            previous, in_flight = in_flight, (plan, executor.launch(plan)) if plan else None
        if previous:
            _require_finite(previous[0], outcome := previous[1](), executor.model.dtype)
            yield previous[0], outcome


def _steps(
    scheduler: Scheduler,
    outcomes: Iterator[tuple[Plan, Outcome]],
    report_of: Callable[[Sequence], Report],
    is_streamed: bool,
) -> Iterator[list[Generation] | list[None]]:
    """What each step adds, and then `None`."""
    reports: dict[Sequence, Report] = {}
    for plan, outcome in outcomes:
        results = []
        for sequence in scheduler.commit(plan, outcome):
            report = reports.pop(sequence, None) or report_of(sequence)
            if report.meets_a_stop_string() and sequence.finish_reason != "stop":
                scheduler.stop(sequence)
            if not sequence.finish_reason:
                reports[sequence] = report
            if sequence.finish_reason or is_streamed:
                results.append(report.so_far())
        yield results
    yield [None]


class Call:
    """Its methods need the model's lock."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        report_of: Callable[[Sequence], Report],
        is_streamed: bool,
    ) -> None:
        self._thread, device = threading.current_thread(), executor.model.ranks.device
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._steps = _steps(
            scheduler, _outcomes(scheduler, executor, stream), report_of, is_streamed
        )
        self._ready: deque[Generation | Exception | None] = deque()
        self.has_ended = False  # Otherwise its pools may name prefixes that were never computed.

    def _keep(self, step: list[Generation] | list[None]) -> None:
        self._ready += step
        self.has_ended = step[:1] == [None]

    def take(self) -> Generation | None:
        while not self._ready:
            if (step := next(self._steps, None)) is None:
                raise RuntimeError("this stream was ended by a later call on the same model")
            self._keep(step)
        if isinstance(first := self._ready.popleft(), Exception):
            raise first
        return first

    def make_way(self) -> None:
        """For a later call. One from another thread first runs this to its end, and the results
        wait for their reader, who may be slow or gone."""
        if threading.current_thread() is not self._thread:
            try:
                for step in self._steps:
                    self._keep(step)
            except Exception as error:  # It is that reader's.
                self._ready.append(error)
        self._steps = iter(())
