"""Ended steps, waiting for the device to catch up with them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

from ..instrument.step import Step

_CAPACITY = 1024


class PendingSteps:
    def __init__(self, deliver: Callable[[Step], None]) -> None:
        self._deliver = deliver
        self._steps: deque[Step] = deque()

    def __len__(self) -> int:
        return len(self._steps)

    def post(self, step: Step) -> bool:
        """Whether there was room."""
        if len(self._steps) >= _CAPACITY:
            return False
        step.send()
        self._steps.append(step)
        return True

    def poll(self) -> None:
        """Deliver, in order, the steps that are ready."""
        while self._steps and self._steps[0].ready():
            step = self._steps.popleft()
            step.receive()
            self._deliver(step)

    def drain(self, deadline: float) -> None:
        """Wait for the device, until ``deadline`` on `time.monotonic`. Only for when training is over."""
        self.poll()
        while self._steps and time.monotonic() < deadline:
            time.sleep(0.002)
            self.poll()
