"""The probes of a run, and the passing of events to them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..core.guard import Guard
from ..instrument.step import Step
from ..probes.activation_memory import HeldForBackward
from ..probes.activations import Activations
from ..probes.base import Probe, Site
from ..probes.comm import Comm
from ..probes.gates import Gates
from ..probes.gradients import Gradients
from ..probes.layer_groups import Siblings
from ..probes.layer_time import LayerTime
from ..probes.learning_rate import Schedule
from ..probes.loss import Loss
from ..probes.memory import Allocator, Buckets, StateMemory
from ..probes.mfu import Mfu
from ..probes.missing_gradients import Starved
from ..probes.non_finite import Finite
from ..probes.process import Process
from ..probes.routers import Routers
from ..probes.system import System
from ..probes.throughput import Throughput
from ..probes.weights import Weights

# LayerTime is first, so that no other probe's work falls inside its spans. Finite and Starved read what
# Loss, Schedule and Gradients have put in a reading.
PROBES: Sequence[type[Probe]] = (
    LayerTime,
    Loss,
    Schedule,
    Throughput,
    Mfu,
    Gradients,
    Finite,
    Starved,
    Allocator,
    StateMemory,
    Buckets,
    Comm,
    Weights,
    Activations,
    HeldForBackward,
    Gates,
    Routers,
    Siblings,
    System,
    Process,
)


class Roster:
    def __init__(self, site: Site, guard: Guard) -> None:
        self._site, self._guard = site, guard
        self._topics: dict[Probe, str] = {}  # of those that have not been retired, in order
        self._listeners = site.listeners

    def hire(self) -> None:
        for kind in PROBES:
            topic = f"the {kind.name} probe"
            if fault := self._guard.attempt(topic, self._hire, kind, topic):
                self._explain(kind, fault)

    def _hire(self, kind: type[Probe], topic: str) -> None:
        self._topics[kind(self._site)] = topic

    def emit(self, event: str, step: Step, *args: Any) -> None:
        listeners = self._listeners.get((event, step.deep))
        if listeners is None:
            listeners = self._listeners[event, step.deep] = [
                (probe, getattr(probe, event))
                for probe in self._topics
                if getattr(type(probe), event) is not getattr(Probe, event) and (step.deep or not probe.deep_only)
            ]
        for probe, work in listeners:
            try:
                work(step, *args)
            except Exception as error:  # noqa: BLE001
                self._retire(probe, error)

    def call(self, probe: Probe, work: Callable[..., object], *args: Any) -> None:
        """Run a probe's code, unless it has been retired."""
        try:
            if probe in self._topics:
                work(*args)
        except Exception as error:  # noqa: BLE001
            self._retire(probe, error)

    def _retire(self, probe: Probe, error: Exception) -> None:
        if topic := self._topics.get(probe):
            self._explain(type(probe), self._guard.caught(topic, error))
            del self._topics[probe]
            self._listeners.clear()
            self._guard.attempt(topic, probe.close)

    def _explain(self, kind: type[Probe], fault: str) -> None:
        self._site.facts.explain(kind.keys, f"The {kind.name} probe failed and was turned off: {fault}")

    def rest(self) -> None:
        for probe in list(self._topics):
            if type(probe).rest is not Probe.rest:
                self.call(probe, probe.rest)

    def close(self) -> None:
        for probe in list(self._topics):
            self.call(probe, probe.close)
