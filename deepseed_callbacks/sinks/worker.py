"""Gives each sink its own thread, so that a slow one holds up nothing else."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..core.guard import Guard
from ..core.metadata import RunMetadata
from ..core.schema import Record
from ..core.sink import Sink
from ..core.worker import Worker
from .factory import is_built_in

_CAPACITY = 250_000  # numbers
_PERIOD_S = 3.0


class SinkWorker(Worker[Record]):
    def __init__(self, sink: Sink, meta: Mapping[str, Any], guard: Guard, metadata: RunMetadata) -> None:
        self.name = type(sink).__name__
        super().__init__(self.name, _CAPACITY, _PERIOD_S)
        self._sink, self._meta, self._guard, self._metadata = sink, meta, guard, metadata
        self._topic = getattr(sink, "topic", None) if is_built_in(sink) else None
        self._topic = self._topic or f"the sink {self.name}"
        # Waking a thread costs as much as ten records, so a patient sink is woken only for an alert.
        self.patient = is_built_in(sink) and getattr(sink, "patient", False)
        self._opened = False

    def send(self, record: Record, size: int) -> None:
        if not self.offer(record, size):
            self._drop()

    def _drop(self) -> None:
        self._metadata.count_dropped(self.name)
        self._guard.warn(f"the sink {self.name} cannot keep up, and is missing records. The run log has them all.")

    def finish(self, deadline: float) -> None:
        """Ask for the end. After ``deadline``, on `time.monotonic`, nobody waits for it."""
        self.stop()

    def _call(self, method: str, *args: Any) -> bool:
        work = getattr(self._sink, method, None)  # any object with `write` will do
        return work is None or self._guard.attempt(str(self._topic), work, *args, hold=True) is None

    def begin(self) -> None:
        self._opened = self._call("open", self._meta)

    def handle(self, items: list[Record]) -> None:
        write, attempt, topic = self._sink.write, self._guard.attempt, str(self._topic)
        for record in items:
            if not self._opened or attempt(topic, write, record, hold=True):
                self._metadata.count_dropped(self.name)
            self.count_done += 1
        if self._opened and items:
            self._call("flush")

    def end(self) -> None:
        if self._opened:
            self._call("close")
