"""The training thread's last part in a step: once the device is done, finish its numbers and hand them over."""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from ..core.heartbeat import Pulse
from ..core.rank_metrics import Reading
from ..instrument.step import Step
from ..instrument.timeline import TIME_KEYS, Timeline
from ..pipeline.alert_handler import Responder
from ..pipeline.metrics_worker import Outlet
from ..pipeline.ranks.gatherer import StoreGatherer
from ..pipeline.ranks.job import Job
from ..pipeline.ranks.reporter import Reporter
from ..pipeline.record_pipeline import Pipeline
from ..probes.base import Site
from ..sinks.group import SinkGroup
from .describe import Host
from .pending_steps import Outbox
from .probe_runner import Roster

_FLUSH_WAIT_S = 2.0


class Delivery:
    def __init__(self, site: Site, roster: Roster, host: Host, job: Job, pulse: Pulse) -> None:
        self._site, self._roster = site, roster
        self._outbox = Outbox(self._deliver)
        self.poll = self._outbox.poll
        self.rank = job.rank
        self.responder = Responder(site.options.on_alert)
        self.sinks = SinkGroup()
        saved: Mapping[str, Any] = host.saved if host.saved and host.saved.get("step") == pulse.done else {}
        self._tokens: tuple[int, float | None] = (pulse.done, saved.get("tokens") if pulse.done else 0)
        self._reported_error = 0
        self.outlet = self._open_outlet(host, job, pulse)
        self.outlet.others = site.workers

    def _open_outlet(self, host: Host, job: Job, pulse: Pulse) -> Outlet:
        layout, facts, guard = self._site.layout, self._site.facts, self._site.guard
        if job.rank:
            return Reporter(job, layout.whole, facts, guard, self.responder)
        chosen = self._site.options.sinks
        guard.attempt("starting the sinks", lambda: setattr(self, "sinks", SinkGroup.create(chosen, host.trackers)))
        gatherer = None
        if job.world_size > 1:
            replicas = host.batch_replicas or layout.batch_replicas
            gatherer = StoreGatherer(job, facts.snapshot(), replicas, layout.whole, facts, guard)
        return Pipeline(facts, self.sinks, guard, pulse, self.responder, self._tokens[1], gatherer)

    def post(self, step: Step, timeline: Timeline | None = None) -> None:
        """Take a training step with its timeline, or with none, what was logged between two."""
        step.reading.trained = timeline is not None
        if timeline is not None:
            step.finishers.append((None, partial(self._account, step, timeline)))
        if not self._outbox.post(step):
            self._site.facts.count_dropped("device")

    def report_error(self, step: int, error: BaseException) -> None:
        """Tell the alert rules what a step has raised. This does not wait for the device."""
        if id(error) != self._reported_error:
            self._reported_error = id(error)
            reading = Reading(step, time.time(), self._site.machine.clock(), trained=False)
            reading.signals["error"] = {"type": type(error).__name__, "message": str(error)[:2000]}
            self.outlet.submit(reading)

    def await_device(self) -> None:
        self._outbox.drain(time.monotonic() + _FLUSH_WAIT_S)

    def flush(self) -> None:
        """Wait a moment for the run log to hold every ended step. Only for when the user asks to see it."""
        self.await_device()
        self.outlet.flush(_FLUSH_WAIT_S)

    def drain(self, seconds: float) -> None:
        """Wait for the device at the end, and count the steps that it never finished."""
        self._site.guard.attempt("reading the last steps", self._outbox.drain, time.monotonic() + seconds)
        if self._outbox:
            self._site.facts.count_dropped("device", len(self._outbox))

    def state(self) -> dict[str, Any]:
        """What a checkpoint needs, so that a resumed job continues this run."""
        step, tokens = self._tokens  # this rank's alone; a whole job's total is read back from the run log
        alone = self._site.layout.world_size == 1
        return {"log_dir": str(self.outlet.log_dir), "step": step, "tokens": tokens if alone else None}

    def _deliver(self, step: Step) -> None:
        for probe, finish in step.finishers:
            if probe is None:
                finish(step.reading)
            else:
                self._roster.call(probe, finish, step.reading)
        step.finishers = []
        self.outlet.submit(step.reading)

    def _count_tokens(self, step: int, sums: Mapping[str, float]) -> None:
        tokens, total = sums.get("tokens"), self._tokens[1]
        self._tokens = (step, None if tokens is None or total is None else total + tokens)

    def _account(self, step: Step, timeline: Timeline, reading: Reading) -> None:
        """A step's last finisher: its times, and our cost."""
        site = self._site
        times = timeline.scalars(skipped=bool(reading.scalars.get("train/skipped")))
        reading.scalars.update(times)
        if len(times) < len(TIME_KEYS):
            site.facts.explain([key for key in TIME_KEYS if key not in times], timeline.why_missing(timeline.whole))
        self._count_tokens(step.number, reading.sums)
        cost_s = step.cost_s
        if step.device_cost:  # our kernels and our Python overlap, so the longer of the two is what training can lose
            cost_s = max(cost_s, sum(span.ms for span in step.device_cost) / 1000)
        site.governor.observe(step.deep, cost_s, timeline.seen_ms / 1000, self.outlet.background_s)
        if (overhead := site.governor.overhead) is not None:
            reading.scalars["monitor/overhead"] = overhead
