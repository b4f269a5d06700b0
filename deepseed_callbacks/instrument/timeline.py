"""Splits a step's time into phases, on one device's clock."""

from __future__ import annotations

from ..torch_utils.devices import Device, TimingEvent

DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER = "data", "forward", "backward", "optimizer", "other"
IDLE = "idle"  # evaluation and checkpoint saving, which are not training time
_KEYS = {phase: f"time/{phase}_ms" for phase in (DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER)}
TIME_KEYS = ("time/step_ms", *_KEYS.values())

_MAX_EVENTS = 20_000  # reached only when forwards go on and no step ever ends


class Timeline:
    """The phases of one step. Each timing event ends one phase and begins the next, so they add up to the step."""

    def __init__(self, device: Device, start: TimingEvent, phase: str) -> None:
        self.device = device
        self.phase = phase
        self.was_idle = False
        self._phase_before_idle = phase
        self._is_reliable = True
        self.backward_is_untimed = False
        self._starts: list[tuple[str, TimingEvent]] = [(phase, start)]  # each phase, and the event that began it

    @property
    def events(self) -> list[TimingEvent]:
        return [event for _, event in self._starts]

    def enter(self, phase: str) -> None:
        """Begin a phase now."""
        if phase == self.phase:
            return
        if len(self._starts) >= _MAX_EVENTS:
            self.mark_unreliable()
            del self._starts[1:]
        self.phase = phase
        self._starts.append((phase, self.device.record_event()))

    def split(self) -> None:
        """End the current interval and begin another of the same phase, so that only the new one can turn idle."""
        if self.phase != IDLE:
            self._starts.append((self.phase, self.device.record_event()))

    def relabel(self, phase: str) -> None:
        """Count the current interval, from its start, as another phase."""
        self.phase, self._starts[-1] = phase, (phase, self._starts[-1][1])

    def mark_unreliable(self) -> None:
        """Some training time cannot be told from idle time, so the step gets no total."""
        self._is_reliable = False

    def mark_backward_untimed(self) -> None:
        """Nothing will report this step's backward, so its time lies in an "other" interval."""
        self.backward_is_untimed = True

    def relabel_as_idle(self) -> None:
        """The current gap between phases, from its start, turns out to be evaluation or saving."""
        if self.backward_is_untimed and self.phase == OTHER and self._last_busy_phase() == FORWARD:
            self.mark_unreliable()  # the gap may hold the backward
        if self.phase in (DATA, OTHER):
            self._phase_before_idle, start = self._starts.pop()
            self.was_idle, self.phase = True, IDLE
            if not self._starts or self._starts[-1][0] != IDLE:
                self._starts.append((IDLE, start))

    def _last_busy_phase(self) -> str | None:
        return next((phase for phase, _ in reversed(self._starts) if phase not in (OTHER, IDLE)), None)

    def end_idle(self) -> None:
        if self.phase == IDLE:
            self.enter(self._phase_before_idle)

    def end(self) -> TimingEvent:
        """End the step, and return the event at which the next one begins."""
        last = self.device.record_event()
        self._starts.append((IDLE, last))
        return last

    def times(self, update_skipped: bool) -> tuple[dict[str, float], float]:
        """The step's time metrics, and all the training time seen, in ms. The device must have passed the events.

        A phase that was not seen is absent, and so is any other whose interval would hold that phase's time.
        """
        ms: dict[str, float] = {}
        elapsed_ms, (phase, start) = self.device.elapsed_ms, self._starts[0]
        for following, end in self._starts[1:]:
            if phase != IDLE:
                key = _KEYS[phase]
                ms[key] = ms.get(key, 0.0) + elapsed_ms(start, end)
            phase, start = following, end
        total_ms = sum(ms.values())
        if update_skipped:
            ms.setdefault(_KEYS[OPTIMIZER], 0.0)
        if _KEYS[FORWARD] not in ms or not self._is_reliable:
            ms.pop(_KEYS[DATA], None)
        if not self.device.times_phases:
            ms = {}
        elif self.backward_is_untimed:
            ms = {key: value for key, value in ms.items() if key == _KEYS[DATA]}
        elif not (_KEYS[FORWARD] in ms and _KEYS[BACKWARD] in ms and _KEYS[OPTIMIZER] in ms):
            ms.pop(_KEYS[OTHER], None)
        return {"time/step_ms": total_ms, **ms} if self._is_reliable else ms, total_ms

    def why_times_are_missing(self) -> str:
        if not self.device.times_phases:
            return f"Phases are not timed on {self.device.torch_device.type} devices."
        if not self._is_reliable:
            return "On some steps the wait for data could not be told from saving a checkpoint, or a batch failed."
        if self.backward_is_untimed:
            return "Steps are short, so to save time only some are split into phases. A fixed every= splits them all."
        return "On some steps this phase was not seen: the model was not called as model(...), or the step is compiled."
