"""Splits a step's time into phases, on one device's clock."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from ..torch_utils.devices import Device, TimingEvent
from .own_work import OwnWork

DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER = "data", "forward", "backward", "optimizer", "other"
IDLE = "idle"  # evaluation and checkpoint saving, which are not training time
_KEYS = {phase: f"time/{phase}_ms" for phase in (DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER)}
_BUSY = (DATA, FORWARD, BACKWARD, OPTIMIZER)
_BETWEEN_PHASES = (DATA, OTHER, IDLE)
TIME_KEYS = ("time/step_ms", *_KEYS.values())

_MAX_EVENTS = 20_000  # reached only when forwards go on and no step ever ends


def named_phase_key(name: str) -> str:
    return f"phase/{name}_ms"


class Interval(NamedTuple):
    label: str  # a phase, or the key of a named phase
    start: TimingEvent
    end: TimingEvent
    ms: float


class Timeline:
    """The phases of one step. Each timing event ends one phase and begins the next, so they add up to the step.

    While a named phase is open, `phase` goes on following the step's events, but the time counts for the name.
    """

    def __init__(self, device: Device, start: TimingEvent, phase: str) -> None:
        self.device = device
        self.phase = phase
        self.was_idle = False
        self._phase_before_idle = phase
        self._is_reliable = True
        self.backward_is_untimed = False
        # Each interval's phase, or the key of its named phase, and the event that began the interval
        self._starts: list[tuple[str, TimingEvent]] = [(phase, start)]
        self._named: str | None = None  # the key of the named phase that is open
        self._names: Sequence[str] = ()
        self._entered_while_named: set[str] = set()

    @property
    def events(self) -> list[TimingEvent]:
        return [event for _, event in self._starts]

    def enter(self, phase: str) -> None:
        """Begin a phase now."""
        if phase == self.phase:
            return
        self.phase = phase
        if self._named is None:
            self._begin_interval(phase)
        else:
            self._entered_while_named.add(phase)

    def set_named_phase(self, name: str | None, all_names: Sequence[str]) -> None:
        """Count the time from now for this name, or with None for `phase` again. Any of ``all_names`` is reported."""
        named, self._names = None if name is None else named_phase_key(name), all_names
        if named != self._named:
            self._named = named
            self._begin_interval(named or self.phase)

    def _begin_interval(self, label: str) -> None:
        if len(self._starts) >= _MAX_EVENTS:
            self.mark_unreliable()
            del self._starts[1:]
        # When a backward is noticed, its first layer may have begun already.
        if self._starts[-1][0] in _BETWEEN_PHASES and label != BACKWARD:
            self.device.between_phases()
        self._starts.append((label, self.device.record_event()))

    def split(self) -> None:
        """End the current interval and begin another of the same phase, so that only the new one can turn idle."""
        if self.phase != IDLE and self._named is None:
            self._begin_interval(self.phase)

    def relabel(self, phase: str) -> None:
        """Count the current interval, from its start, as another phase."""
        self.phase, self._starts[-1] = phase, (self._named or phase, self._starts[-1][1])

    def mark_unreliable(self) -> None:
        """Some training time cannot be told from idle time, so the step gets no total."""
        self._is_reliable = False

    def mark_backward_untimed(self) -> None:
        """Nothing will report this step's backward, so its time lies in an "other" interval."""
        self.backward_is_untimed = True

    def relabel_as_idle(self) -> None:
        """The current gap between phases, from its start, turns out to be evaluation or saving."""
        if self._named is not None:
            return
        if self.backward_is_untimed and self.phase == OTHER and self._last_busy_phase() == FORWARD:
            self.mark_unreliable()  # the gap may hold the backward
        if self.phase in (DATA, OTHER):
            self._phase_before_idle, start = self._starts.pop()
            self.was_idle, self.phase = True, IDLE
            if not self._starts or self._starts[-1][0] != IDLE:
                self._starts.append((IDLE, start))

    def _last_busy_phase(self) -> str | None:
        return next((phase for phase, _ in reversed(self._starts) if phase in _BUSY), None)

    def end_idle(self) -> None:
        if self.phase == IDLE:
            self.enter(self._phase_before_idle)

    def end(self) -> TimingEvent:
        """End the step, and return the event at which the next one begins."""
        last = self.device.record_event()
        self._starts.append((IDLE, last))
        return last

    @cached_property
    def intervals(self) -> list[Interval]:
        """The whole step, in order. Only once it has ended, and the device has passed its events."""
        elapsed_ms = self.device.elapsed_ms
        return [
            Interval(label, start, end, elapsed_ms(start, end)) for (label, start), (_, end) in pairwise(self._starts)
        ]

    @property
    def host_ms(self) -> float:
        """How long the host took to queue the step on an accelerator, without idle time."""
        pairs = pairwise(self._starts)
        return sum(1000 * (end.recorded_at - start.recorded_at) for (label, start), (_, end) in pairs if label != IDLE)

    def times(self, update_skipped: bool, own_work: OwnWork | None = None) -> tuple[dict[str, float], float]:
        """The step's time metrics, and all the training time seen, in ms. The device must have passed the events.

        A phase that was not seen is absent, and so is any other whose interval would hold that phase's time.
        The statistics that DeepSeed takes during a phase count as "other".
        """
        ms = {_KEYS[phase]: 0.0 for phase in self._entered_while_named}
        named_ms = dict.fromkeys(map(named_phase_key, self._names), 0.0) if self._is_reliable else {}
        for phase, start, end, interval_ms in self.intervals:
            if phase == IDLE:
                continue
            if own_work and own_work.spans and (own_ms := own_work.ms_between(self.device, start, end)):
                ms[_KEYS[OTHER]] = ms.get(_KEYS[OTHER], 0.0) + own_ms
                interval_ms = max(interval_ms - own_ms, 0.0)
            key = _KEYS.get(phase, _KEYS[OTHER])
            ms[key] = ms.get(key, 0.0) + interval_ms
            if phase not in _KEYS:
                named_ms[phase] = named_ms.get(phase, 0.0) + interval_ms
        total_ms = sum(ms.values())
        if update_skipped:
            ms.setdefault(_KEYS[OPTIMIZER], 0.0)
        if _KEYS[FORWARD] not in ms or not self._is_reliable:
            ms.pop(_KEYS[DATA], None)
        if not self.device.times_phases:
            ms, named_ms = {}, {}
        elif self.backward_is_untimed:
            ms = {key: value for key, value in ms.items() if key == _KEYS[DATA]}
        elif not (_KEYS[FORWARD] in ms and _KEYS[BACKWARD] in ms and _KEYS[OPTIMIZER] in ms):
            ms.pop(_KEYS[OTHER], None)
        ms |= named_ms
        return {"time/step_ms": total_ms, **ms} if self._is_reliable else ms, total_ms

    def why_times_are_missing(self) -> str:
        if self.device.why_untimed:
            return self.device.why_untimed
        if not self._is_reliable:
            return "On some steps the wait for data could not be told from saving a checkpoint, or a batch failed."
        if self.backward_is_untimed:
            return "Steps are short, so to save time only some are split into phases. A fixed every= splits them all."
        return "On some steps this phase was not seen: the model was not called as model(...), or the step is compiled."
