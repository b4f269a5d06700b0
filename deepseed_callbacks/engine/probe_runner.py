"""The probes of a run, and the passing of events to them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..core.guard import Guard
from ..instrument.step import Step
from ..probes.activation_memory import ActivationMemory
from ..probes.activations import Activations
from ..probes.base import Probe, RunContext
from ..probes.comm import Comm
from ..probes.gates import Gates
from ..probes.gradients import Gradients
from ..probes.layer_groups import LayerGroups
from ..probes.layer_time import LayerTime
from ..probes.learning_rate import LearningRate
from ..probes.loss import Loss
from ..probes.memory import Allocator, Buckets, StateMemory
from ..probes.mfu import Mfu
from ..probes.missing_gradients import MissingGradients
from ..probes.non_finite import NonFiniteTracker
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
    LearningRate,
    Throughput,
    Mfu,
    Gradients,
    NonFiniteTracker,
    MissingGradients,
    Allocator,
    StateMemory,
    Buckets,
    Comm,
    Weights,
    Activations,
    ActivationMemory,
    Gates,
    Routers,
    LayerGroups,
    System,
    Process,
)


class ProbeRunner:
    def __init__(self, context: RunContext, guard: Guard) -> None:
        self._context, self._guard = context, guard
        self._topics: dict[Probe, str] = {}  # of those that have not been retired, in order
        self._listeners = context.listeners

    def create(self) -> None:
        for kind in PROBES:
            topic = f"the {kind.name} probe"
            if fault := self._guard.attempt(topic, self._create, kind, topic):
                self._explain(kind, fault)

    def _create(self, kind: type[Probe], topic: str) -> None:
        self._topics[kind(self._context)] = topic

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
                self._disable(probe, error)

    def call(self, probe: Probe, work: Callable[..., object], *args: Any) -> None:
        """Run a probe's code, unless it has been retired."""
        try:
            if probe in self._topics:
                work(*args)
        except Exception as error:  # noqa: BLE001
            self._disable(probe, error)

    def _disable(self, probe: Probe, error: Exception) -> None:
        if topic := self._topics.get(probe):
            self._explain(type(probe), self._guard.caught(topic, error))
            del self._topics[probe]
            self._listeners.clear()
            self._guard.attempt(topic, probe.close)

    def _explain(self, kind: type[Probe], fault: str) -> None:
        self._context.metadata.mark_unavailable(kind.keys, f"The {kind.name} probe failed and was turned off: {fault}")

    def remove_hooks(self) -> None:
        for probe in list(self._topics):
            if type(probe).remove_hooks is not Probe.remove_hooks:
                self.call(probe, probe.remove_hooks)

    def close(self) -> None:
        for probe in list(self._topics):
            self.call(probe, probe.close)
