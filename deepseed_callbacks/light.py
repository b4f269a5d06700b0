"""What a light step hands to the background, and the scalars that come of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .probes.loss import Parts, fold
from .probes.phases import DATA, FORWARD, IDLE
from .probes.throughput import Counts, add_up
from .step import Amount, number

LIGHT_SIZE = 16  # about how many numbers one holds
Tick = tuple[int, float, float, float, float, int | None]  # a terse step's number, time, clock, loss, seconds, samples


class LightStep(NamedTuple):
    """A `Reading` with its arithmetic left undone: on the training thread that would cost several times as much."""

    step: int
    time: float
    clock: float
    marks: Sequence[tuple[str, float]]  # where each phase began, in seconds; none if the time is unknown
    loss: float | Parts
    counts: Counts
    reported: Mapping[str, Amount] | None
    signals: dict[str, Any] | None

    def measures(self) -> tuple[dict[str, float], dict[str, float]]:
        """Its scalars and its sums, as in a `Reading`."""
        scalars: dict[str, float] = {}
        sums: dict[str, float] = {}
        if isinstance(self.loss, float):
            scalars["train/loss"] = self.loss
        elif self.loss:
            fold(self.loss, sums)
        if self.marks:
            step_s = data_s = start = 0.0
            phase, forward_seen = IDLE, False
            for following, end in self.marks:
                if phase != IDLE:
                    step_s += end - start
                    if phase == DATA:
                        data_s += end - start
                    elif phase == FORWARD:
                        forward_seen = True
                phase, start = following, end
            scalars["time/step_ms"] = step_s * 1000
            if forward_seen:
                scalars["time/data_ms"] = data_s * 1000
        if self.reported:
            scalars.update((key, number(amount)) for key, amount in self.reported.items())
        if self.counts:
            add_up(self.counts, sums)
        return scalars, sums
