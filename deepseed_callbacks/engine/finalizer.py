"""The training thread's last part in a step: once the device is done, finish its numbers and hand them over."""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from ..core.heartbeat import Heartbeat
from ..core.rank_metrics import RankMetrics
from ..instrument.step import Step
from ..instrument.timeline import TIME_KEYS, Timeline
from ..pipeline.alert_handler import AlertHandler
from ..pipeline.metrics_worker import MetricsWorker
from ..pipeline.ranks.gatherer import StoreGatherer
from ..pipeline.ranks.job import Job
from ..pipeline.ranks.reporter import Reporter
from ..pipeline.record_pipeline import RecordPipeline
from ..probes.base import RunContext
from ..sinks.group import SinkGroup
from .describe import FrameworkInfo
from .pending_steps import PendingSteps
from .probe_runner import ProbeRunner

_FLUSH_WAIT_S = 2.0


class StepFinalizer:
    def __init__(
        self, context: RunContext, probes: ProbeRunner, framework: FrameworkInfo, job: Job, heartbeat: Heartbeat
    ) -> None:
        self._context, self._probes = context, probes
        self._pending = PendingSteps(self._deliver)
        self.poll = self._pending.poll
        self.rank = job.rank
        self.alert_handler = AlertHandler(context.options.on_alert)
        self.sinks = SinkGroup()
        saved: Mapping[str, Any] = (
            framework.saved if framework.saved and framework.saved.get("step") == heartbeat.done else {}
        )
        self._tokens: tuple[int, float | None] = (heartbeat.done, saved.get("tokens") if heartbeat.done else 0)
        self._reported_error = 0
        self.worker = self._open_outlet(framework, job, heartbeat)
        self.worker.others = context.workers

    def _open_outlet(self, framework: FrameworkInfo, job: Job, heartbeat: Heartbeat) -> MetricsWorker:
        layout, metadata, guard = self._context.layout, self._context.metadata, self._context.guard
        if job.rank:
            return Reporter(job, layout.whole, metadata, guard, self.alert_handler)
        chosen = self._context.options.sinks
        guard.attempt(
            "starting the sinks", lambda: setattr(self, "sinks", SinkGroup.create(chosen, framework.trackers))
        )
        gatherer = None
        if job.world_size > 1:
            replicas = framework.batch_replicas or layout.batch_replicas
            gatherer = StoreGatherer(job, metadata.snapshot(), replicas, layout.whole, metadata, guard)
        return RecordPipeline(metadata, self.sinks, guard, heartbeat, self.alert_handler, self._tokens[1], gatherer)

    def post(self, step: Step, timeline: Timeline | None = None) -> None:
        """Take a training step with its timeline, or with none, what was logged between two."""
        step.metrics.trained = timeline is not None
        if timeline is not None:
            step.finishers.append((None, partial(self._account, step, timeline)))
        if not self._pending.post(step):
            self._context.metadata.count_dropped("device")

    def report_error(self, step: int, error: BaseException) -> None:
        """Tell the alert rules what a step has raised. This does not wait for the device."""
        if id(error) != self._reported_error:
            self._reported_error = id(error)
            metrics = RankMetrics(step, time.time(), self._context.machine.clock(), trained=False)
            metrics.signals["error"] = {"type": type(error).__name__, "message": str(error)[:2000]}
            self.worker.submit(metrics)

    def await_device(self) -> None:
        self._pending.drain(time.monotonic() + _FLUSH_WAIT_S)

    def flush(self) -> None:
        """Wait a moment for the run log to hold every ended step. Only for when the user asks to see it."""
        self.await_device()
        self.worker.flush(_FLUSH_WAIT_S)

    def drain(self, seconds: float) -> None:
        """Wait for the device at the end, and count the steps that it never finished."""
        self._context.guard.attempt("reading the last steps", self._pending.drain, time.monotonic() + seconds)
        if self._pending:
            self._context.metadata.count_dropped("device", len(self._pending))

    def state(self) -> dict[str, Any]:
        """What a checkpoint needs, so that a resumed job continues this run."""
        step, tokens = self._tokens  # this rank's alone; a whole job's total is read back from the run log
        alone = self._context.layout.world_size == 1
        return {"log_dir": str(self.worker.log_dir), "step": step, "tokens": tokens if alone else None}

    def _deliver(self, step: Step) -> None:
        for probe, finish in step.finishers:
            if probe is None:
                finish(step.metrics)
            else:
                self._probes.call(probe, finish, step.metrics)
        step.finishers = []
        self.worker.submit(step.metrics)

    def _count_tokens(self, step: int, sums: Mapping[str, float]) -> None:
        tokens, total = sums.get("tokens"), self._tokens[1]
        self._tokens = (step, None if tokens is None or total is None else total + tokens)

    def _account(self, step: Step, timeline: Timeline, metrics: RankMetrics) -> None:
        """A step's last finisher: its times, and our cost."""
        context = self._context
        times = timeline.scalars(skipped=bool(metrics.scalars.get("train/skipped")))
        metrics.scalars.update(times)
        if len(times) < len(TIME_KEYS):
            context.metadata.mark_unavailable(
                [key for key in TIME_KEYS if key not in times], timeline.why_missing(timeline.whole)
            )
        self._count_tokens(step.number, metrics.sums)
        cost_s = step.cost_s
        if step.device_cost:  # our kernels and our Python overlap, so the longer of the two is what training can lose
            cost_s = max(cost_s, sum(span.ms for span in step.device_cost) / 1000)
        context.overhead.observe(step.deep, cost_s, timeline.seen_ms / 1000, self.worker.background_s)
        if (overhead := context.overhead.overhead) is not None:
            metrics.scalars["monitor/overhead"] = overhead
