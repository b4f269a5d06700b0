"""Detects the backward passes of a plain training loop, and the moment when all their gradients are in place."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ..engine.step_monitor import StepMonitor
from ..torch_utils.compat import has_accumulation_hooks, never_compile, reset_accumulation_hooks
from ..torch_utils.hooks import at_backward_end, call_uncompiled, output_nodes
from .deepspeed import DeepSpeedEvents


class BackwardDetector:
    """Sees a backward begin through a hook on the model's output, and end through autograd's queue of callbacks.

    On deep steps every parameter also has a hook. Those detect a backward that does not pass through the output, such
    as a weight penalty's, and tell `backward()` from `autograd.grad()`, which leaves the parameters' gradients alone.
    """

    def __init__(self, monitor: StepMonitor, deepspeed: DeepSpeedEvents | None) -> None:
        self._monitor, self._deepspeed = monitor, deepspeed
        self._running = False
        self._accumulated = False  # whether the running backward has added to a parameter's gradient
        self._hooks_have_run = False  # whether a parameter hook has run in any backward so far
        self._parameter_hooks: list[RemovableHandle] = []
        self._first_hooked: list[torch.Tensor] = []  # the parameters that had no hooks before ours
        self._on_output = partial(monitor.run_event, self._begin_at_output)
        self._on_end = partial(monitor.run_event, self._end)
        monitor.on_close(self._unhook_parameters)

    def hook_output(self, output: Any) -> None:
        """Called after each training forward, with the model's output."""
        self._running = False
        if self._deepspeed is not None or self._monitor.request_backward_events():
            for node in output_nodes(output):
                node.register_prehook(self._on_output)
        if self._monitor.step.deep:  # the loop may have unfrozen or replaced some parameters since the step began
            self.hook_parameters()

    def hook_parameters(self) -> None:
        """Hook the parameters that train now, in place of any that were hooked before."""
        self._running = False
        if self._deepspeed is not None:
            return
        self._unhook_parameters()
        hook = partial(_on_gradient_accumulated, weakref.ref(self))
        for parameter in self._monitor.layout.gradient_leaves():
            if not has_accumulation_hooks(parameter):
                self._first_hooked.append(parameter)
            self._parameter_hooks.append(parameter.register_post_accumulate_grad_hook(hook))

    def step_end(self) -> None:
        # Hooks that have never run may have been traced by compiled autograd, which would recompile without them.
        if self._hooks_have_run:
            self._unhook_parameters()

    def pop_backward_failed(self) -> bool:
        """Whether the last backward began and never ended, which means that it raised. Asking resets this."""
        failed, self._running = self._running, False
        return failed

    def _unhook_parameters(self) -> None:
        while self._parameter_hooks:
            self._parameter_hooks.pop().remove()
        while self._first_hooked:
            reset_accumulation_hooks(self._first_hooked.pop())

    def _begin_at_output(self, gradients: Any) -> None:
        if not self._running and not (self._deepspeed is not None and self._deepspeed.in_backward):
            self._begin()
            self._monitor.backward_begin()

    def _begin(self) -> None:
        at_backward_end(self._on_end)
        self._running = True

    def _end(self) -> None:
        # Sharded gradients are written by FSDP, and need not pass a parameter's hook.
        hooks_see_gradients = bool(self._parameter_hooks) and self._monitor.layout.holds_whole_tensors
        changed_gradients = self._accumulated or not hooks_see_gradients
        self._running = self._accumulated = False
        self._monitor.backward_end()
        if self._deepspeed is None and changed_gradients:
            self._monitor.gradients_ready()


def _on_gradient_accumulated(reference: weakref.ref[BackwardDetector], parameter: torch.Tensor) -> None:
    """The parameters' hook. The garbage collector cannot see into such hooks, so it holds the detector weakly."""
    if not torch.compiler.is_compiling() and (detector := reference()) is not None:
        detector._accumulated = detector._hooks_have_run = True
        if not detector._running:
            call_uncompiled(detector._monitor.run_event, detector._begin)


never_compile(_on_gradient_accumulated.__code__)  # a backward inside a compiled function must run it too
