"""Each layer's forward and backward time."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..core.rank_metrics import RankMetrics
from ..instrument.context import RunContext
from ..instrument.graph import Graph, LayerCall
from ..instrument.step import Cadence, Step
from ..instrument.timeline import BACKWARD, FORWARD, Timeline
from ..torch_utils.devices import TimingEvent
from ..torch_utils.patching import MethodPatcher
from .base import Probe

_UNATTRIBUTED = "time/unattributed_ms"
_ROUNDING = 0.01  # the share by which the layers' times may exceed the phases', since each has its own timing events

_Timer = tuple[str, LayerCall]  # the metric that the time counts for, and the call


def _forward_timer(call: LayerCall) -> _Timer:
    return "backward_ms" if call.replay else "forward_ms", call


def _call_between(before: Any, after: Any, call: Any, *args: Any, **kwargs: Any) -> Any:
    before()
    try:
        return call(*args, **kwargs)
    finally:
        after()


class LayerTime(Probe):
    """Measures each layer's forward and backward time. A replay by activation checkpointing counts as backward.

    Backward is timed with hooks on autograd nodes. Autograd runs the newest ready node first, so the nodes of one layer
    call run consecutively: from whichever of its entry nodes backward reaches first, to its oldest node.

    No time counts twice. A layer's timer stops while another layer runs inside it, and during a named phase.
    The statistics that DeepSeed takes inside a layer, such as its gates', are subtracted.
    """

    name = "layer time"
    keys = ("forward_ms", "backward_ms", _UNATTRIBUTED)
    reads_times = True
    cadence = Cadence.DEEP

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._patcher = MethodPatcher()
        self._reset()

    def _reset(self) -> None:
        self._spans: list[tuple[_Timer, TimingEvent, TimingEvent]] = []
        self._running_forwards: list[LayerCall] = []  # a stack, including replays
        self._running_backwards: list[LayerCall] = []
        self._started: dict[_Timer, TimingEvent] = {}  # the timers that are running
        self._unfinished: set[str] = set()  # layers that get no backward time in this step
        self._ran_outside_phases = False  # whether any layer ran while the step was in neither forward nor backward

    def _stop_timer(self, timer: _Timer, end: TimingEvent) -> None:
        self._spans.append((timer, self._started.pop(timer), end))
        self._ran_outside_phases |= self.context.state.timeline.phase not in (FORWARD, BACKWARD)

    def _pause_timers(self, step: Step) -> None:
        for timer in list(self._started):
            self._stop_timer(timer, step.record_event(timer[1].device))

    def _resume_timers(self, step: Step) -> None:
        """Time the innermost forward, or else the backwards. A replay counts toward the layer that is replayed."""
        if self.context.state.named_phase is None:
            timers = [_forward_timer(call) for call in self._running_forwards[-1:]]
            for timer in timers or [("backward_ms", call) for call in self._running_backwards]:
                if timer not in self._started:
                    self._started[timer] = step.record_event(timer[1].device)

    def layer_begin(self, step: Step, call: LayerCall) -> None:
        self._pause_timers(step)
        self._running_forwards.append(call)
        if self.context.state.named_phase is None:
            self._started[_forward_timer(call)] = call.start

    def layer_end(self, step: Step, call: LayerCall, output: Any) -> None:
        if _forward_timer(call) in self._started:
            self._stop_timer(_forward_timer(call), call.end)
        self._running_forwards = [other for other in self._running_forwards if other is not call]
        self._resume_timers(step)

    def named_phase_changed(self, step: Step) -> None:
        self._pause_timers(step)
        self._resume_timers(step)

    def attach_hooks(self, step: Step) -> None:
        """Pause the timers while ZeRO reduces a full bucket, which holds the gradients of many layers.

        Otherwise the whole reduction would count toward the layer that happened to fill the bucket.
        """
        for owner, name in self.context.layout.bucket_flush_methods():
            pause, resume = (partial(self.callback(each), step) for each in (self._pause_timers, self._resume_timers))
            self._patcher.wrap(owner, name, partial(_call_between, pause, resume))

    def remove_hooks(self, step: Step) -> None:
        self._patcher.undo()

    def close(self) -> None:
        self._patcher.undo()

    def graph(self, step: Step, graph: Graph) -> None:
        for call, (entry_nodes, last_node) in graph.boundary_nodes.items():
            enter = self.callback(partial(self._start_backward_timer, step, call))
            for node in entry_nodes:
                node.register_prehook(enter)
            last_node.register_hook(self.callback(partial(self._stop_backward_timer, step, call)))

    def _start_backward_timer(self, step: Step, call: LayerCall, gradients: Any) -> None:
        if not step.ended and call not in self._running_backwards:
            self._running_backwards.append(call)
            self._resume_timers(step)

    def _stop_backward_timer(self, step: Step, call: LayerCall, *gradients: Any) -> None:
        if call in self._running_backwards:
            self._running_backwards.remove(call)
            if ("backward_ms", call) in self._started:
                self._stop_timer(("backward_ms", call), step.record_event(call.device))

    def backward_end(self, step: Step) -> None:
        # A backward that needed only part of a layer never reaches its last node.
        self._unfinished.update(call.layer.name for call in self._running_backwards)
        self._running_backwards, self._running_forwards, self._started = [], [], {}

    def step_end(self, step: Step) -> None:
        self.backward_end(step)
        spans, unfinished, timeline = self._spans, self._unfinished, self.context.state.timeline
        any_compiled = any(layer.compiled for layer in self.context.layers.layers)
        is_complete = bool(spans) and not (unfinished or any_compiled or self._ran_outside_phases)
        self._reset()

        def finish(metrics: RankMetrics) -> None:
            metrics.layers.update(forward_ms={}, backward_ms={})
            for (key, call), start, end in spans:
                ms = call.device.elapsed_ms(start, end) - step.own_work.ms_between(call.device, start, end)
                times = metrics.layers[key]
                times[call.layer.name] = times.get(call.layer.name, 0.0) + max(ms, 0.0)
            for name in unfinished:
                metrics.layers["backward_ms"].pop(name, None)
            if is_complete and (unattributed := _unattributed_ms(step, timeline, metrics)) is not None:
                metrics.scalars[_UNATTRIBUTED] = unattributed
            else:
                reason = "On some deep steps a layer was not timed, or ran outside the model's forward and backward."
                self.context.metadata.mark_unavailable([_UNATTRIBUTED], reason)

        if self.context.state.device.times_phases:
            self.when_readable(step, finish)
        else:
            self.mark_unavailable(self.context.state.device.why_untimed)


def _unattributed_ms(step: Step, timeline: Timeline, metrics: RankMetrics) -> float | None:
    """The forward and backward time that is in no layer, or None if the layers do not fit into those phases."""
    phases, _ = timeline.times(update_skipped=False, own_work=step.own_work)
    if "time/forward_ms" not in phases or "time/backward_ms" not in phases:
        return None
    total = phases["time/forward_ms"] + phases["time/backward_ms"]
    rest = total - sum(metrics.layers["forward_ms"].values()) - sum(metrics.layers["backward_ms"].values())
    return max(rest, 0.0) if rest >= -_ROUNDING * total else None
