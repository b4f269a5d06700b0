"""The forward and backward time of each layer's parts, which are its child modules."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from ..core.parts import KINDS_KEY, OTHER, UNAVAILABLE_KEY, part_key
from ..core.rank_metrics import RankMetrics
from ..instrument.context import RunContext
from ..instrument.graph import Graph, LayerCall
from ..instrument.step import Cadence, Step
from ..instrument.tracer import takes_fast_path
from ..torch_utils.compat import next_node_number
from ..torch_utils.devices import TimingEvent
from ..torch_utils.hooks import ForwardHooks
from ..torch_utils.layer_parts import part_kinds, parts_of
from ..torch_utils.layers import Layer
from ..torch_utils.patching import MethodPatcher
from ..torch_utils.wrappers import unwrap_model
from .base import Probe
from .part_schedule import PartSchedule


@dataclass(frozen=True, slots=True)
class _Timer:
    """What an interval of time counts for."""

    metric: str
    layer: str
    call: LayerCall  # of the part, so that its `layer` has the part's name and module


@dataclass(slots=True)
class _RunningLayer:
    """A layer's forward, or its replay, that has not returned yet."""

    call: LayerCall
    part_calls: list[LayerCall] = field(default_factory=list)  # those that have returned
    part: LayerCall | None = None  # the one that is running


class PartTime(Probe):
    """Divides each layer's forward and backward time among its children, on the deep steps that `PartSchedule` picks.

    A part is timed as `LayerTime` times a layer: forward by hooks on the module, and backward by hooks on the autograd
    nodes that it made. What is left of the layer's time is recorded as the part `OTHER`.
    """

    name = "part time"
    keys = (UNAVAILABLE_KEY,)
    reads_times = True
    cadence = Cadence.DEEP

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        found = {layer: parts_of(layer, context.layers) for layer in context.layers.layers}
        self._parts = {layer: parts for layer, parts in found.items() if parts}
        self._schedule = PartSchedule(
            {layer.name: _kind_of(layer.module) for layer in self._parts if layer.module is not None}
        )
        self._hooks: dict[nn.Module, ForwardHooks] = {}  # one for each module, even if several layers share it
        self._patcher = MethodPatcher()
        self._decided_for: int | None = None  # the number of the latest step that the schedule was asked about
        self._step: Step | None = None  # the running step, if its parts are timed
        self._kinds_recorded = False
        self._reset()
        if not self._parts:
            self.mark_unavailable("No layer has child modules that can be timed. Those inside torch.compile cannot.")

    def _reset(self) -> None:
        self._spans: list[tuple[_Timer, TimingEvent, TimingEvent]] = []
        self._current: tuple[_Timer, TimingEvent] | None = None  # the one timer that is running, and its start
        self._forwards: list[_RunningLayer] = []  # a stack
        self._backwards: list[_Timer] = []  # of the parts whose backward has begun and not ended
        self._unfinished: set[str] = set()  # layers whose backward is not divided in this step
        self._follows_buckets = self._reducing_bucket = False

    def attach_hooks(self, step: Step) -> None:
        if step.number != self._decided_for:
            self._decided_for = step.number
            self._step = step if self._schedule.next_step_is_due() and self.context.state.device.times_phases else None
        for layer, parts in self._parts.items() if self._step is not None else ():
            if layer.module is not None and not takes_fast_path(layer.module):
                for module in parts:
                    self._hooks_on(module).attach()

    def _hooks_on(self, module: nn.Module) -> ForwardHooks:
        if module not in self._hooks:
            before, after = (self.callback(partial(each, module)) for each in (self._part_begin, self._part_end))
            self._hooks[module] = ForwardHooks(module, before, after)
        return self._hooks[module]

    def remove_hooks(self, step: Step) -> None:
        for hooks in self._hooks.values():
            hooks.pause()

    def close(self) -> None:
        self._patcher.undo()
        for hooks in self._hooks.values():
            hooks.detach()

    def _timer_to_run(self) -> _Timer | None:
        """The running part of the innermost forward, or else the latest backward. A replay counts as backward."""
        if self._reducing_bucket or self.context.state.named_phase is not None:
            return None
        if not self._forwards:
            return self._backwards[-1] if self._backwards else None
        running = self._forwards[-1]
        metric = "backward_ms" if running.call.replay else "forward_ms"
        return None if running.part is None else _Timer(metric, running.call.layer.name, running.part)

    def _switch_timer(self) -> None:
        """Call after every change to what `_timer_to_run` reads."""
        step, timer = self._step, self._timer_to_run()
        if step is None or timer == (self._current[0] if self._current else None):
            return
        if self._current is not None:
            stopped, start = self._current
            self._spans.append((stopped, start, step.record_event(stopped.call.device)))
        self._current = None if timer is None else (timer, step.record_event(timer.call.device))

    def named_phase_changed(self, step: Step) -> None:
        self._switch_timer()

    # Forward.

    def layer_begin(self, step: Step, call: LayerCall) -> None:
        if self._step is not None:
            self._forwards.append(_RunningLayer(call))
            self._switch_timer()

    def _part_begin(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """A part that is called by another part, or by none of its layer's calls, is ignored."""
        running = self._forwards[-1] if self._forwards else None
        if running is None or running.part is not None:
            return
        layer_call = running.call
        if (name := self._parts.get(layer_call.layer, {}).get(module)) is not None:
            part, grad_enabled = Layer(name, module), torch.is_grad_enabled()
            running.part = LayerCall(part, layer_call.device, layer_call.replay, grad_enabled, next_node_number(), None)
            self._switch_timer()

    def _part_end(self, module: nn.Module, output: Any) -> None:
        running = self._forwards[-1] if self._forwards else None
        if running is not None and (call := running.part) is not None and call.layer.module is module:
            running.part, call.end_node = None, next_node_number()
            running.part_calls.append(call)
            self._switch_timer()

    def layer_end(self, step: Step, call: LayerCall, output: Any) -> None:
        if self._forwards and self._forwards[-1].call is call:
            if part_calls := self._forwards.pop().part_calls:
                self._hook_backward(step, call.layer.name, Graph(output, part_calls, call.first_node))
            self._switch_timer()

    # Backward.

    def _hook_backward(self, step: Step, layer: str, graph: Graph) -> None:
        # A part inside a reentrant checkpoint ran without gradients, and the checkpoint's one node stands for it.
        checkpointed = {call: ([node], node) for node, call in graph.nodes if call and not call.grad_enabled}
        for call, (entry_nodes, last_node) in (graph.boundary_nodes | checkpointed).items():
            timer = _Timer("backward_ms", layer, call)
            begin = self.callback(partial(self._backward_begin, step, timer))
            for node in entry_nodes:
                node.register_prehook(begin)
            last_node.register_hook(self.callback(partial(self._backward_end, timer)))

    def _backward_begin(self, step: Step, timer: _Timer, gradients: Any) -> None:
        if step is self._step and timer not in self._backwards:
            self._follow_buckets()
            self._backwards.append(timer)
            self._switch_timer()

    def _backward_end(self, timer: _Timer, *gradients: Any) -> None:
        if timer in self._backwards:
            self._backwards.remove(timer)
            self._switch_timer()

    def _follow_buckets(self) -> None:
        """Stop the timer while ZeRO reduces a full bucket, which is no layer's time.

        These patches last for one backward only, so that they nest inside those that other probes keep for a step.
        """
        if not self._follows_buckets:
            self._follows_buckets = True
            for owner, name in self.context.layout.bucket_flush_methods():
                self._patcher.wrap(owner, name, self._reduce_bucket)

    def _reduce_bucket(self, reduce: Any, *args: Any, **kwargs: Any) -> Any:
        set_reducing = self.callback(self._set_reducing)
        set_reducing(True)
        try:
            return reduce(*args, **kwargs)
        finally:
            set_reducing(False)

    def _set_reducing(self, reducing: bool) -> None:
        self._reducing_bucket = reducing
        self._switch_timer()

    def backward_end(self, step: Step) -> None:
        self._patcher.undo()
        self._unfinished.update(timer.layer for timer in self._backwards)
        self._forwards, self._backwards, self._current, self._follows_buckets = [], [], None, False

    def step_end(self, step: Step) -> None:
        self.backward_end(step)
        if self._spans:
            self._record_kinds()
            self.after_other_finishers(step, partial(_add_part_times, step, self._spans, self._unfinished))
        self.after_other_finishers(step, lambda metrics: self._schedule.observe(metrics.layers))
        self._step = None
        self._reset()

    def _record_kinds(self) -> None:
        if not self._kinds_recorded:
            self._kinds_recorded = True
            kinds = {layer.name: found for layer, parts in self._parts.items() if (found := part_kinds(parts))}
            self.context.metadata.set(KINDS_KEY, kinds)


def _kind_of(module: nn.Module) -> tuple[type, int]:
    return type(unwrap_model(module)), sum(parameter.numel() for parameter in module.parameters())


def _add_part_times(
    step: Step, spans: list[tuple[_Timer, TimingEvent, TimingEvent]], unfinished: set[str], metrics: RankMetrics
) -> None:
    """Runs after the layers' own times are in ``metrics``. A layer without one gets no parts."""
    times: dict[tuple[str, str], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for timer, start, end in spans:
        device = timer.call.device
        ms = device.elapsed_ms(start, end) - step.own_work.ms_between(device, start, end)
        times[timer.metric, timer.layer][timer.call.layer.name] += max(ms, 0.0)
    for (metric, layer), by_part in times.items():
        layer_ms = metrics.layers.get(metric, {}).get(layer)
        if layer_ms is not None and not (metric == "backward_ms" and layer in unfinished):
            for part, ms in (*by_part.items(), (OTHER, max(layer_ms - sum(by_part.values()), 0.0))):
                metrics.layers.setdefault(part_key(metric, part), {})[layer] = ms
