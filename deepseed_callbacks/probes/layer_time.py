"""Each layer's forward and backward time."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..core.rank_metrics import RankMetrics
from ..instrument.context import RunContext
from ..instrument.graph import Graph, LayerCall
from ..instrument.step import Cadence, Step
from ..torch_utils.devices import TimingEvent
from ..torch_utils.patching import MethodPatcher
from .base import Probe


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
    """

    name = "layer time"
    keys = ("forward_ms", "backward_ms")
    cadence = Cadence.DEEP

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._patcher = MethodPatcher()
        self._reset()

    def _reset(self) -> None:
        self._spans: dict[str, list[tuple[LayerCall, TimingEvent, TimingEvent]]] = {key: [] for key in self.keys}
        self._running_forwards: set[LayerCall] = set()  # including replays
        self._backward_starts: dict[LayerCall, TimingEvent] = {}  # of the calls whose backward is running
        self._unfinished: set[str] = set()  # layers that get no backward time in this step

    def layer_begin(self, step: Step, call: LayerCall) -> None:
        if call.replay:  # a replay counts toward the replayed layer, even when another layer's node triggered it
            self._pause_backward_timers(step)
        self._running_forwards.add(call)

    def layer_end(self, step: Step, call: LayerCall, output: Any) -> None:
        self._running_forwards.discard(call)
        self._spans["backward_ms" if call.replay else "forward_ms"].append((call, call.start, call.end))
        if call.replay:
            self._resume_backward_timers(step)

    def _pause_backward_timers(self, step: Step) -> None:
        if not self._running_forwards:
            for call, start in self._backward_starts.items():
                self._spans["backward_ms"].append((call, start, step.record_event(call.device)))

    def _resume_backward_timers(self, step: Step) -> None:
        if not self._running_forwards:
            self._backward_starts = {call: step.record_event(call.device) for call in self._backward_starts}

    def attach_hooks(self, step: Step) -> None:
        """Pause the timers while ZeRO reduces a full bucket, which holds the gradients of many layers.

        Otherwise the whole reduction would count toward the layer that happened to fill the bucket.
        """
        for owner, name in self.context.layout.bucket_flush_methods():
            pause, resume = (
                partial(self.callback(each), step)
                for each in (self._pause_backward_timers, self._resume_backward_timers)
            )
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
        if not step.ended and call not in self._backward_starts:
            self._backward_starts[call] = step.record_event(call.device)

    def _stop_backward_timer(self, step: Step, call: LayerCall, *gradients: Any) -> None:
        if call in self._backward_starts:
            self._spans["backward_ms"].append((call, self._backward_starts.pop(call), step.record_event(call.device)))

    def backward_end(self, step: Step) -> None:
        # A backward that needed only part of a layer never reaches its last node.
        self._unfinished.update(call.layer.name for call in self._backward_starts)
        self._backward_starts, self._running_forwards = {}, set()

    def step_end(self, step: Step) -> None:
        self.backward_end(step)
        spans, unfinished = self._spans, self._unfinished
        self._reset()

        def finish(metrics: RankMetrics) -> None:
            for key, parts in spans.items():
                times = metrics.layers[key] = {}
                for call, start, end in parts:
                    times[call.layer.name] = times.get(call.layer.name, 0.0) + call.device.elapsed_ms(start, end)
            for name in unfinished:
                metrics.layers["backward_ms"].pop(name, None)

        if self.context.state.device.times_phases:
            self.when_readable(step, finish)
        else:
            self.mark_unavailable(f"Times are not measured on {self.context.state.device.torch_device.type} devices.")
