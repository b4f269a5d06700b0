"""Metrics that arrive after a run has closed, such as a final evaluation."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.guard import Guard
from ..core.heartbeat import Heartbeat
from ..core.metadata import RunMetadata
from ..instrument.step import Step
from ..pipeline.alert_handler import AlertHandler
from ..pipeline.metrics_worker import CLOSE_WAIT_S
from ..pipeline.record_pipeline import RecordPipeline
from ..sinks.group import SinkGroup
from ..torch_utils.devices import Machine
from .pending_steps import PendingSteps
from .step_monitor import StepMonitor


@dataclass(frozen=True)
class PostRunLogger:
    """Adds to a closed run, in a segment that replaces nothing. It holds no model."""

    log_dir: Path
    step: int
    sinks: SinkGroup
    guard: Guard
    rank: int

    @classmethod
    def of(cls, step_monitor: StepMonitor) -> PostRunLogger:
        # Built-in sinks can be opened again, with a first step of None. The user's own have been closed for good.
        finalizer = step_monitor.finalizer
        sinks = finalizer.sinks.reopenable()
        return cls(finalizer.worker.log_dir, step_monitor.done, sinks, step_monitor.guard, finalizer.rank)

    def log(self, metrics: Mapping[str, Any]) -> None:
        if self.rank == 0:
            self.guard.attempt("logging after the run's end", self._log, metrics)
        self.guard.raise_held()

    def _log(self, metrics: Mapping[str, Any]) -> None:
        step = Step(self.step, False, Machine())
        step.metrics.trained = False
        step.report_all(metrics, self.guard)
        metadata = RunMetadata(log_dir=str(self.log_dir), first_step=None, layers=[])
        pipeline = RecordPipeline(
            metadata, self.sinks.reopenable(), self.guard, Heartbeat(time.perf_counter), AlertHandler("warn")
        )
        outbox = PendingSteps(lambda ready: pipeline.submit(ready.metrics))
        outbox.post(step)
        outbox.drain(time.monotonic() + CLOSE_WAIT_S)
        pipeline.start()
        pipeline.wait()
