"""Notices a backward pass that the user starts, and the moment when all its gradients are in place."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch.utils.hooks import RemovableHandle

from ..engine.step_monitor import StepMonitor
from ..torch_utils.hooks import at_backward_end, call_uncompiled, output_nodes
from .deepspeed import DeepSpeedEvents


class _State:
    """What the parameters' hooks need. The garbage collector cannot see through those, so it holds nothing strongly."""

    __slots__ = ("_watch", "accumulated", "running")

    def __init__(self, watch: BackwardDetector) -> None:
        self._watch = weakref.ref(watch)
        self.running = self.accumulated = False

    def on_parameter(self, parameter: torch.Tensor) -> None:
        if self.running and self.accumulated:  # as for all but a backward's first, so no call comes before this
            return
        if not torch.compiler.is_compiling() and (watch := self._watch()) is not None:
            self.accumulated = True
            if not self.running:
                call_uncompiled(watch._at_parameter, parameter)


skip_code(_State.on_parameter.__code__)


class BackwardDetector:
    def __init__(self, step_monitor: StepMonitor, engine: DeepSpeedEvents | None) -> None:
        self._step_monitor, self._engine = step_monitor, engine
        self._state = _State(self)
        self._handles: list[RemovableHandle] = []
        self._at_output = partial(step_monitor.enter, self._begin, True)
        self._at_parameter = partial(step_monitor.enter, self._begin, False)
        self._at_end = partial(step_monitor.enter, self._end)
        step_monitor.on_close.append(self.release)

    @property
    def running(self) -> bool:
        return self._state.running

    @running.setter
    def running(self, value: bool) -> None:
        self._state.running = value

    def follow(self, output: Any) -> None:
        """Backward begins when it reaches a model's output."""
        self.running = False  # a backward that raised never said that it had ended
        for node in output_nodes(output):
            node.register_prehook(self._at_output)

    def hold(self, parameters: Iterable[torch.Tensor]) -> None:
        """Also notice a backward that does not pass through the output. This costs a call per parameter."""
        self.running = False
        self.release()
        if self._engine is None:
            hook = self._state.on_parameter
            self._handles = [each.register_post_accumulate_grad_hook(hook) for each in parameters]

    def release(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _begin(self, at_start: bool, _: Any) -> None:
        if self.running or (self._engine is not None and self._engine.in_backward):
            return
        self.running = True
        if at_start:
            self._step_monitor.backward_begin()
        at_backward_end(self._at_end)

    def _end(self) -> None:
        self.running = False
        self._step_monitor.backward_end()
        # After `autograd.grad`, what the parameters hold is not this backward's gradient.
        stale = bool(self._handles) and self._step_monitor.context.layout.whole and not self._state.accumulated
        self._state.accumulated = False
        if self._engine is None and not stale:
            self._step_monitor.gradients_ready()
