"""Steps that have ended on the host, and wait for the device to catch up with them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

from ..instrument.step import Step

_CAPACITY = 1024  # steps


class PendingSteps:
    """A bounded queue of ended steps. It is polled from the training thread, and keeps the steps in order."""

    def __init__(self) -> None:
        self._steps: deque[tuple[Step, Callable[[Step], None]]] = deque()

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, step: Step, on_readable: Callable[[Step], None]) -> bool:
        """Start the step's device-to-host copies and queue it. Returns whether there was room."""
        if len(self._steps) >= _CAPACITY:
            return False
        step.start_copies()
        self._steps.append((step, on_readable))
        return True

    def poll(self) -> None:
        """Call ``on_readable`` for each step at the front of the queue that the device has finished."""
        while self._steps and self._steps[0][0].is_readable():
            step, on_readable = self._steps.popleft()
            step.read_copies()
            on_readable(step)

    def drain(self, seconds: float) -> None:
        """Poll until the queue is empty, for at most ``seconds``. Only for when training is over or waits anyway."""
        deadline = time.monotonic() + seconds
        self.poll()
        while self._steps and time.monotonic() < deadline:
            time.sleep(0.002)
            self.poll()
