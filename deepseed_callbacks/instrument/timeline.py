"""Splits a step's time into phases, on one device's clock."""

from __future__ import annotations

from ..torch_utils.devices import Device, TimingEvent
from .step import Step

DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER = "data", "forward", "backward", "optimizer", "other"
IDLE = "idle"  # evaluation and saving, which are not training time
_KEYS = {phase: f"time/{phase}_ms" for phase in (DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER)}
TIME_KEYS = ("time/step_ms", *_KEYS.values())

_MOST_MARKS = 20_000  # reached only when forwards go on and no step ever ends


class Timeline:
    """Each mark ends one phase and begins the next, so the phases add up to the step exactly."""

    __slots__ = ("_interrupted", "_marks", "device", "phase", "seen_ms", "was_idle", "whole")

    def __init__(self, device: Device, start: TimingEvent, phase: str) -> None:
        self.device = device
        self.whole = True  # False once some training time could not be told from idle time
        self.was_idle = False
        self.phase = self._interrupted = phase
        self.seen_ms = 0.0
        self._marks: list[tuple[str, TimingEvent]] = [(phase, start)]

    def enter(self, phase: str) -> None:
        if phase == self.phase:
            return
        if len(self._marks) >= _MOST_MARKS:
            self.whole = False
            del self._marks[1:]
        self.phase = phase
        self._marks.append((phase, self.device.mark()))

    def split(self) -> None:
        """End the stretch under way, and go on in the same phase."""
        if self.phase != IDLE:
            self._marks.append((self.phase, self.device.mark()))

    def relabel(self, phase: str) -> None:
        self.phase, self._marks[-1] = phase, (phase, self._marks[-1][1])

    def turn_idle(self) -> None:
        """The gap under way turns out not to be training time."""
        if self.phase in (DATA, OTHER):
            self.was_idle, self.phase, (self._interrupted, mark) = True, IDLE, self._marks.pop()
            if not self._marks or self._marks[-1][0] != IDLE:
                self._marks.append((IDLE, mark))

    def end_idle(self) -> None:
        if self.phase == IDLE:
            self.enter(self._interrupted)

    def end(self, step: Step) -> TimingEvent:
        last = self.device.mark()
        self._marks.append((IDLE, last))
        if self.device.is_async:
            step.wait_for(self.device, (mark for _, mark in self._marks))
        return last

    def scalars(self, skipped: bool) -> dict[str, float]:
        """The step's times, once its marks are reached. A phase that was not seen is absent."""
        ms: dict[str, float] = {}
        elapsed_ms, (phase, start) = self.device.elapsed_ms, self._marks[0]
        for following, end in self._marks[1:]:
            if phase != IDLE:
                key = _KEYS[phase]
                ms[key] = ms.get(key, 0.0) + elapsed_ms(start, end)
            phase, start = following, end
        self.seen_ms = sum(ms.values())
        if not self.device.times_phases:
            ms = {}
        elif len(ms) < len(_KEYS) or not self.whole:
            if skipped:
                ms.setdefault(_KEYS[OPTIMIZER], 0.0)
            if _KEYS[FORWARD] not in ms or not self.whole:
                ms.pop(_KEYS[DATA], None)
            if not all(_KEYS[phase] in ms for phase in (FORWARD, BACKWARD, OPTIMIZER)):
                ms.pop(_KEYS[OTHER], None)  # it holds the phase that was missed
        return {"time/step_ms": self.seen_ms, **ms} if self.whole else ms

    def why_missing(self, whole: bool) -> str:
        if not self.device.times_phases:
            return f"Phases are not timed on {self.device.where.type} devices."
        if not whole:
            return "On some steps the wait for data could not be told from saving a checkpoint, or a batch failed."
        return "On some steps this phase was not seen: the model was not called as model(...), or the step is compiled."
