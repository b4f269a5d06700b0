"""Metrics that arrive after a run has closed, such as a final evaluation."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.guard import Guard
from ..core.heartbeat import Pulse
from ..core.metadata import Facts
from ..instrument.step import Step
from ..pipeline.alert_handler import Responder
from ..pipeline.metrics_worker import CLOSE_WAIT_S
from ..pipeline.record_pipeline import Pipeline
from ..sinks.group import SinkGroup
from ..torch_utils.devices import Machine
from .pending_steps import Outbox
from .step_monitor import Cycle


@dataclass(frozen=True)
class Annex:
    """Adds to a closed run, in a segment that replaces nothing. It holds no model."""

    log_dir: Path
    step: int
    sinks: SinkGroup
    guard: Guard
    rank: int

    @classmethod
    def of(cls, cycle: Cycle) -> Annex:
        # Built-in sinks can be opened again, with a first step of None. The user's own have been closed for good.
        delivery = cycle.delivery
        sinks = delivery.sinks.reopenable()
        return cls(delivery.outlet.log_dir, cycle.done, sinks, cycle.guard, delivery.rank)

    def log(self, metrics: Mapping[str, Any]) -> None:
        if self.rank == 0:
            self.guard.attempt("logging after the run's end", self._log, metrics)
        self.guard.raise_held()

    def _log(self, metrics: Mapping[str, Any]) -> None:
        step = Step(self.step, False, Machine())
        step.reading.trained = False
        step.report_all(metrics, self.guard)
        facts = Facts(log_dir=str(self.log_dir), first_step=None, layers=[])
        pipeline = Pipeline(facts, self.sinks.reopenable(), self.guard, Pulse(time.perf_counter), Responder("warn"))
        outbox = Outbox(lambda ready: pipeline.submit(ready.reading))
        outbox.post(step)
        outbox.drain(time.monotonic() + CLOSE_WAIT_S)
        pipeline.start()
        pipeline.wait()
