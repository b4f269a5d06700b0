"""The training thread's last part in a step: once the device is done, finish its metrics and hand them over."""

from __future__ import annotations

import time
from functools import partial

from ..core.ending import MAX_ERROR_CHARACTERS
from ..core.rank_metrics import RankMetrics
from ..core.signals import Signals, StepError
from ..instrument.context import RunContext
from ..instrument.step import Step
from ..instrument.timeline import TIME_KEYS, Timeline
from ..pipeline.metrics_worker import MetricsWorker
from .overhead import OverheadController
from .pending_steps import PendingSteps
from .probe_runner import ProbeRunner
from .step_cost import Cost, StepCost


class StepFinalizer:
    """Queues ended steps until they are readable, runs their finishers, and submits them to the background worker."""

    def __init__(
        self,
        context: RunContext,
        probes: ProbeRunner,
        controller: OverheadController,
        worker: MetricsWorker,
        steps_done: int,
        tokens_done: float | None,
    ) -> None:
        # The last step that was finalized, and this rank's tokens up to it. None once a step's tokens were unknown.
        self.last_step, self.total_tokens = steps_done, tokens_done
        self._context, self._probes, self._controller, self._worker = context, probes, controller, worker
        self._pending = PendingSteps()
        self._cost = StepCost()
        self.poll = self._pending.poll
        self._reported_error_id = 0
        self._knows_overhead = True  # it is a total over the run, so it needs the times of every step

    def add_training_step(self, step: Step, timeline: Timeline, host_cost_s: float) -> None:
        """Take a step that has ended, with the time that DeepSeed has spent on it on the training thread."""
        timeline.device.step_ended()
        step.wait_for(timeline.device, timeline.events)
        if not self._pending.add(step, partial(self._finalize, timeline, host_cost_s)):
            self._context.metadata.count_dropped("device")

    def add_logged_metrics(self, step: Step) -> None:
        """Take what was logged between two steps. It queues behind the steps that came before it."""
        step.metrics.trained = False
        if not self._pending.add(step, lambda readable: self._worker.submit(readable.metrics)):
            self._context.metadata.count_dropped("device")
        self.poll()

    def report_error(self, step_number: int, error: BaseException) -> None:
        """Tell the alert rules, once, of an exception that a step raised. This does not wait for the device."""
        if id(error) != self._reported_error_id:
            self._reported_error_id = id(error)
            signals = Signals(error=StepError(type(error).__name__, str(error)[:MAX_ERROR_CHARACTERS]))
            clock = self._context.machine.clock()
            self._worker.submit(RankMetrics(step_number, time.time(), clock, trained=False, signals=signals))

    def wait_for_device(self, seconds: float) -> None:
        """Finalize the pending steps, waiting at most ``seconds`` for the device."""
        self._pending.drain(seconds)

    def close(self, seconds: float) -> None:
        """`wait_for_device`, and count the steps that the device never finished as dropped."""
        if not self._context.guard.device_failed:
            self._context.guard.attempt("reading the last steps", self._pending.drain, seconds)
        if self._pending:
            self._context.metadata.count_dropped("device", len(self._pending))

    def _finalize(self, timeline: Timeline, host_cost_s: float, step: Step) -> None:
        metrics = step.metrics
        why_lost = timeline.device.why_times_are_lost(timeline.events) if timeline.device.is_async else None
        for probe, finish in (*step.finishers, *step.late_finishers):
            if why_lost and probe.reads_times:
                probe.mark_unavailable(why_lost)
            elif probe not in step.failed_probes:
                self._probes.call(probe, finish, metrics)
        step.finishers.clear()  # they refer to the step, and the cycle would wait for the garbage collector
        step.late_finishers.clear()

        if why_lost:  # the host's clock is good enough to space the deep steps, but not to be shown
            times: dict[str, float] = {}
            step_ms, cost = timeline.host_ms, Cost(host_cost_s)
            self._knows_overhead = False
            self._context.metadata.mark_unavailable(["monitor/overhead"], why_lost)
        else:
            times, step_ms = timeline.times(bool(metrics.scalars.get("train/skipped")), step.own_work)
            cost = self._cost.of(step, timeline, host_cost_s)
        metrics.scalars.update(times)
        if missing := [key for key in TIME_KEYS if key not in times]:
            self._context.metadata.mark_unavailable(missing, why_lost or timeline.why_times_are_missing())

        tokens, total = metrics.sums.get("tokens"), self.total_tokens
        self.last_step, self.total_tokens = step.number, None if tokens is None or total is None else total + tokens

        background_s = self._worker.background_cpu_s + self._probes.background_cpu_s
        self._controller.observe(step.cadence, cost.seconds, step_ms / 1000, background_s, cost.kernels_s)
        if self._knows_overhead and (overhead := self._controller.overhead) is not None:
            metrics.scalars["monitor/overhead"] = overhead
        self._worker.submit(metrics)
