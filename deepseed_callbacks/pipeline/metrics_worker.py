"""Where a rank's readings leave the training thread."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..core.guard import Guard
from ..core.metadata import RunMetadata
from ..core.rank_metrics import RankMetrics
from ..core.schema import Alert
from ..core.worker import Worker
from ..sinks.appendfile import DISK_TOPIC
from .alert_handler import AlertHandler

CLOSE_WAIT_S = 15.0
_CAPACITY = 500_000  # numbers
_PERIOD_S = 1.0
_SETTLE_S = 1.0


class MetricsWorker(Worker[Any]):
    """Rank 0's is the `RecordPipeline`, and every other rank's a `Reporter`."""

    def __init__(self, metadata: RunMetadata, guard: Guard, alert_handler: AlertHandler) -> None:
        super().__init__("log", _CAPACITY, _PERIOD_S)
        self._metadata, self._guard, self._alert_handler = metadata, guard, alert_handler
        self._meta = metadata.snapshot()
        self.log_dir = Path(self._meta["log_dir"])
        self._deadline = 0.0
        self.alarming = self._orphaned = False
        self._alerts_offered = 0
        self.others: Sequence[Worker[Any]] = ()  # the probes' threads
        self.collector: Callable[[], Callable[[], None] | None] = lambda: (
            None
        )  # a weak reference to `StepMonitor.collect`
        self.background_s = 0.0  # the CPU time of all our threads, as of this one's last turn

    def _account(self, cpu_s: float) -> None:
        super()._account(cpu_s)
        self.background_s = sum(worker.cpu_s for worker in self._workers())

    def _workers(self) -> list[Worker[Any]]:
        return [self, *self.others]

    def submit(self, metrics: RankMetrics) -> None:
        alarming = "non_finite" in metrics.signals or not math.isfinite(metrics.sums.get("loss", 0))
        was_alarming, self.alarming = self.alarming, alarming if metrics.trained else self.alarming
        offered = self._alerts_offered
        if not self.offer(metrics, metrics.size()):
            self._drop()
        if alarming and not was_alarming:
            self.wake()
        if self._alert_handler.acts and alarming and not was_alarming:
            # The one wait on the training thread: on_alert must have its say before a checkpoint saves these weights.
            self.flush(_SETTLE_S, lambda: self._alerts_offered != offered)

    def flush(self, seconds: float, enough: Callable[[], bool] = lambda: False) -> None:
        """Wait, at most ``seconds``, for what was submitted to be dealt with."""
        until = time.monotonic() + seconds
        while not self._settled() and not enough() and time.monotonic() < until:
            self.wake()
            time.sleep(0.005)

    def _offer_alert(self, alert: Alert, announce: bool) -> None:
        self._alert_handler.offer(alert, announce)
        self._alerts_offered += 1

    def _settled(self) -> bool:
        """Whether all that was submitted has been examined."""
        return not self.unfinished

    def at_step_end(self, step: int) -> None:
        """On the training thread."""

    def finish(self, deadline: float | None = None) -> None:
        """Ask for the end, by ``deadline`` on `time.monotonic`, without waiting for it."""
        self._deadline = self._deadline or deadline or time.monotonic() + CLOSE_WAIT_S
        self.stop()

    def orphan(self) -> None:
        """The monitor has been collected. This may run on any thread, even one that holds a lock of ours."""
        self._orphaned = not self._deadline
        self.finish()

    def wait(self) -> None:
        self.finish()
        if not self.join(self._deadline):
            self._guard.warn(f"closing timed out, and {self.unfinished} records were not written.", DISK_TOPIC)

    def _drop(self, count: int = 1) -> None:
        self._metadata.count_dropped("run log", count)
        self._guard.warn("the run log cannot be written as fast as steps end, so records are dropped.", DISK_TOPIC)
