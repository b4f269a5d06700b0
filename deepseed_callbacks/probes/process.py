"""What the kernel knows of the training process, in step with the records."""

from __future__ import annotations

import threading

from ..core.signals import CpuWait
from ..instrument.context import RunContext
from ..instrument.step import Step
from .base import Probe
from .procfs import CounterFile, ProcessMemory

_SPACING_S = 0.2


def spacing_s(world_size: int) -> float:
    """Rank 0 examines every rank's signals, so in a large job each sends them less often."""
    return _SPACING_S * max(world_size / 16, 1)


class Process(Probe):
    """Signals ``heap_bytes``, and ``waited``: [seconds without a core, seconds in all] since the last time.

    Resident memory will not do for finding leaks: it grows steadily as a memory-mapped data set is read.
    """

    name = "process"
    keys = ("memory_leak",)

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._memory = ProcessMemory()
        self._track_current_thread()

    def _track_current_thread(self) -> None:
        self._thread, self._schedstat = threading.get_ident(), CounterFile("/proc/thread-self/schedstat")
        self._previous = (self.context.machine.clock(), self._waited_s())
        self._next_reading_at = self._previous[0] + spacing_s(self.context.layout.world_size)

    def _waited_s(self) -> float | None:
        """The time that this thread has spent ready to run but not running."""
        times = self._schedstat.read()
        return times[1] / 1e9 if len(times) > 1 else None

    def step_end(self, step: Step) -> None:
        if (now := self.context.machine.clock()) < self._next_reading_at:
            return
        resident, shared = self._memory.read()
        step.metrics.signals.heap_bytes = resident - shared
        if self._thread != threading.get_ident():
            self._track_current_thread()
            return
        (previous_time, previous_waited), waited = self._previous, self._waited_s()
        self._previous, self._next_reading_at = (now, waited), now + spacing_s(self.context.layout.world_size)
        if previous_waited is not None and waited is not None:
            step.metrics.signals.cpu_wait = CpuWait(waited - previous_waited, now - previous_time)
