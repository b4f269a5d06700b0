"""A tracker's thread during training."""

from __future__ import annotations

import math
import shlex
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ...core.guard import Guard
from ...core.metadata import RunMetadata
from ...core.schema import Record
from ..worker import SinkWorker
from .base import Tracker
from .record_source import Feed
from .uploader import Courier

_SEND_EVERY_S = 3.0
_FIRST_CHARTS_S = 60.0
_CHARTS_SHARE = 0.2  # of the overhead budget
_CHARTS_SPACING = 0.1  # of the time so far, so that a long run does not pile up images
_LAST_CALL_S = 14.0
_LAST_RECORDS_S = 5.0  # of the last call, for the run log to pass on what it holds


class Relay(SinkWorker):
    """Has no inbox to overflow: what it has not kept up with, it reads from the run log."""

    def __init__(
        self,
        sink: Tracker,
        meta: Mapping[str, Any],
        guard: Guard,
        metadata: RunMetadata,
        catch_up: Callable[[float], None],
    ) -> None:
        """``catch_up`` is a method that waits, some seconds at most, for all ended steps to be sent here."""
        super().__init__(sink, meta, guard, metadata)
        self._catch_up = weakref.WeakMethod(catch_up)  # the tracker keeps this relay, and outlives the run
        self._tracker = sink
        self._feed = Feed()
        self._courier: Courier | None = None
        self._is_annex = meta["first_step"] is None
        self._decided = self._is_annex  # until a step has ended, the user may yet open the run
        self._last_step = math.inf  # that had ended when the user ended the tracker's run
        self._owed = 0  # the records up to that step
        self._deadline = math.inf
        self._called = False
        self._completed = threading.Event()
        self._whole = False
        self._started = self._send_at = time.monotonic()
        self._draw_at = self._started + _FIRST_CHARTS_S
        sink.guard, sink.last_call = guard, self._last_call
        self._look()

    @property
    def wanted(self) -> bool:
        return self._tracker.joined or (self._tracker.named and self._decided)

    @property
    def unfinished(self) -> int:
        if not self.wanted:
            return 0
        if self._courier is None:
            return self._owed
        too_late = self._owed - self._feed.taken
        return max(self._courier.unsent, too_late) + self._feed.lost

    def send(self, record: Record, size: int) -> None:
        if self._tracker.joined or self._tracker.named:
            self._feed.add(record, size)
        else:
            self._feed.skip(1)
        self._owed += record.step <= self._last_step

    def wake(self) -> None:
        if self.wanted:
            super().wake()

    def at_step_end(self, step: int) -> None:
        self._tracker.step = step
        if not self._tracker.settled:
            self._look()
            self._tracker.settled |= self._tracker.named
        self._decided = True

    def _look(self) -> None:
        tracker = self._tracker
        if not (tracker.settled or self._is_annex):
            fault = self._guard.attempt(f"looking for the {tracker.title} run", tracker.look)
            tracker.settled |= tracker.joined or fault is not None

    def finish(self, deadline: float) -> None:
        self._deadline = min(self._deadline, deadline)
        self._tracker.hosts = ()  # they can lead to the model, and the tracker outlives the run
        self._decided |= self._feed.total > 0
        self.stop()

    def join(self, deadline: float) -> bool:
        """Always true, since it says itself what is unsent and how to send it."""
        super().join(deadline)
        title, unsent = self._tracker.title, self.unfinished
        if unsent:
            self._metadata.count_dropped(self.name, unsent)
        if unsent or (self.wanted and self._feed.total and not self._whole):
            lacking = f"{unsent} records are unsent" if unsent else "the last charts are unsent"
            command = f"deepseed sync {shlex.quote(self._meta['log_dir'])} --to {self._tracker.key}"
            self._guard.warn(f"{title} did not get the whole run: {lacking}. To send them: {command}", command)
        return True

    def _last_call(self) -> None:
        """On the user's thread, as it ends its run."""
        deadline = time.monotonic() + _LAST_CALL_S
        if not self._stopping and (catch_up := self._catch_up()) is not None:
            catch_up(_LAST_RECORDS_S)
        self._last_step = self._tracker.step
        if self._thread.is_alive():
            self._deadline, self._called = min(self._deadline, deadline), True
            self.wake()
            self._completed.wait(deadline - time.monotonic())

    def begin(self) -> None:
        """Wait to learn whose run it is. The import and the opening then count as start-up, not as a step's cost."""
        while not (self.wanted or self._stopping):
            self._wake.wait(self._period_s)
        self.handle([])

    def handle(self, items: list[Record]) -> None:
        if self.wanted and not self._completed.is_set():
            with self._tracker.in_use:  # an earlier opening may still be stuck in a call
                self._guard.attempt(str(self._topic), self._turn, hold=True)

    def end(self) -> None:
        self.handle([])

    def _turn(self) -> None:
        if self._tracker.gone:
            return
        if self._courier is None:
            self._courier = Courier(self._tracker, self._meta, self._guard, self._feed)
        courier = self._courier
        if self._stopping or self._called:
            failed = None if self._is_annex else self._metadata.snapshot().get("state") == "failed"
            try:
                self._whole = courier.complete(self._deadline, failed, charts=not self._is_annex)
            finally:
                self._completed.set()
            return
        if time.monotonic() >= self._send_at:
            self._send_at = time.monotonic() + _SEND_EVERY_S
            courier.deliver(lambda: self._stopping or self._called)
        courier.tick()
        if time.monotonic() >= self._draw_at and courier.is_current:
            self._draw(courier)

    def _draw(self, courier: Courier) -> None:
        cpu_s = time.thread_time()
        courier.draw()
        cpu_s, now = time.thread_time() - cpu_s, time.monotonic()
        budget = _CHARTS_SHARE * self._meta.get("options", {}).get("overhead_budget", 0.01)
        self._draw_at = now + max(_FIRST_CHARTS_S, cpu_s / budget, (now - self._started) * _CHARTS_SPACING)
