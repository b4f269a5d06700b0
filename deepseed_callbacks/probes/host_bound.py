"""Whether the host or the accelerator limits a step's speed."""

from __future__ import annotations

from collections import defaultdict
from functools import partial

from ..core.rank_metrics import RankMetrics
from ..core.speed_limit import HOST_BOUND
from ..instrument.backlog import Backlog
from ..instrument.context import RunContext
from ..instrument.step import Cadence, Step
from ..instrument.timeline import BACKWARD, FORWARD, OPTIMIZER, Timeline
from .base import Probe

_SAMPLED_EVENTS = 64  # of a deep step's layer events


class HostBound(Probe):
    """Records the share of the forward, backward and optimizer time in which the host was the limit.

    A phase counts if the device had no work left when the host finished launching it. The device then ran no faster
    than the host could feed it, and the phase's time, like its layers' times, includes the device's idle gaps.

    A phase that ends by waiting for the device, as with ``loss.item()``, also leaves no work. So a phase does not count
    if, on the latest deep step, the device was behind at most of its layers.
    """

    name = "host-bound"
    keys = (HOST_BOUND,)
    reads_times = True
    cadence = Cadence.SAMPLED  # or deep steps only, on a device without a queue

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._busy_phases: set[str] = set()

    def step_end(self, step: Step) -> None:
        device = self.context.state.device
        if step.deep:
            self.cadence = Cadence.SAMPLED if device.is_async else Cadence.DEEP
            self.mark_unavailable(None if device.is_async else device.why_untimed or "The model is on the CPU.")
        if device.is_async:
            self.when_readable(step, partial(self._record, step, self.context.state.timeline))

    def _record(self, step: Step, timeline: Timeline, metrics: RankMetrics) -> None:
        backlog = Backlog(timeline)
        if not backlog.is_known:
            self.mark_unavailable("On some steps the device's clock could not be matched with the host's.")
            return
        phases = {
            index: interval
            for index, interval in enumerate(timeline.intervals)
            if interval.label in (FORWARD, BACKWARD, OPTIMIZER)
        }
        if step.deep:
            events = [event for device, event in step.events if device is timeline.device]
            sample, behind = events[:: len(events) // _SAMPLED_EVENTS + 1], defaultdict[str, list[bool]](list)
            for index, interval in phases.items():
                behind[interval.label] += backlog.was_behind(index, sample)
            self._busy_phases = {phase for phase, flags in behind.items() if 2 * sum(flags) > len(flags)}
        if total_ms := sum(interval.ms for interval in phases.values()):
            host_bound = (each for index, each in phases.items() if backlog.caught_up(index))
            metrics.scalars[HOST_BOUND] = (
                sum(each.ms for each in host_bound if each.label not in self._busy_phases) / total_ms
            )
