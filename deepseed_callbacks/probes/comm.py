"""The time that a rank's stream spends in collectives, under the libraries that let it be measured."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..core.rank_metrics import RankMetrics
from ..instrument.context import RunContext
from ..instrument.own_work import Span
from ..instrument.step import Cadence, Step
from ..torch_utils.devices import TimingEvent
from ..torch_utils.hooks import at_backward_end, output_nodes
from ..torch_utils.patching import MethodPatcher
from .base import Probe


class Comm(Probe):
    """Measures the time that a step spends communicating between ranks.

    Under DDP this is the wait for the gradients at the end of backward, on every step. Under DeepSpeed it is the calls
    to the communication backend, on deep steps. DDP allows only one communication hook, so that hook is left for the
    user. Neither library's own timers are used, because both wait for the GPU.
    """

    name = "communication"
    keys = ("time/comm_ms",)
    reads_times = True

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._why_untimed = (
            "The job is a single process." if context.layout.world_size == 1 else context.layout.why_comm_untimed
        )
        self.mark_unavailable(self._why_untimed)
        # With nothing to time, the probe need not be called on every step.
        self.cadence = Cadence.DEEP if self._why_untimed else Cadence.EVERY_STEP
        self._patcher = MethodPatcher()
        self._spans: list[Span] = []
        self._start: TimingEvent | None = None
        self._timing_queued = self._saw_async = False
        self._nesting_depth = 0

    def _begin_span(self, step: Step) -> None:
        self._start = step.record_event(self.context.state.device)

    def _end_span(self, step: Step) -> None:
        start, self._start, self._timing_queued = self._start, None, False
        if start is not None and not step.ended:
            self._spans.append(Span(self.context.state.device, start, step.record_event(self.context.state.device)))

    def forward_end(self, step: Step, output: Any) -> None:
        self._timing_queued = False
        if not self._why_untimed and self.context.layout.reduces_in_backward():
            queue = self.callback(partial(self._queue_timing, step))
            for node in output_nodes(output):
                node.register_prehook(queue)

    def _queue_timing(self, step: Step, gradients: Any) -> None:
        """As backward begins, queue a timing event on each side of DDP's own end-of-backward callback."""
        if not self._timing_queued:
            self._timing_queued = True
            begin, end = (partial(self.callback(event), step) for event in (self._begin_span, self._end_span))
            at_backward_end(end, first=begin)

    def attach_hooks(self, step: Step) -> None:
        if step.deep and not self._why_untimed:
            begin, end = (partial(self.callback(event), step) for event in (self._begin_span, self._end_span))
            for owner, name in self.context.layout.collective_methods():
                self._patcher.wrap(owner, name, partial(self._time_collective, begin, end))

    def _time_collective(self, begin: Any, end: Any, call: Any, *args: Any, **kwargs: Any) -> Any:
        """Run one of DeepSpeed's collectives between two timing events."""
        if self._nesting_depth:  # called from another collective, which is already being timed
            return call(*args, **kwargs)
        begin()
        self._nesting_depth += 1
        try:
            work = call(*args, **kwargs)
        finally:
            self._nesting_depth -= 1
        end()
        self._saw_async |= hasattr(work, "wait")  # an asynchronous collective goes on after the call returns
        return work

    def remove_hooks(self, step: Step) -> None:
        self._patcher.undo()

    def close(self) -> None:
        self._patcher.undo()

    def step_end(self, step: Step) -> None:
        spans, hidden, self._spans, self._saw_async = self._spans, self._saw_async, [], False

        def finish(metrics: RankMetrics) -> None:
            metrics.scalars["time/comm_ms"] = sum(span.ms for span in spans)

        if hidden:
            self.mark_unavailable("Some collectives ran asynchronously, out of sight.")
        elif spans and self.context.state.device.times_phases:
            self.when_readable(step, finish)
