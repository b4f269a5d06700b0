"""Notices the forwards that a plain loop runs, and tells training from evaluation."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from torch import nn
from torch._C import _is_tracing, is_grad_enabled
from torch.compiler import is_compiling

from ..engine.step_monitor import StepMonitor
from ..instrument.graph import in_backward
from ..torch_utils.hooks import HookHandle, MethodPatcher
from ..torch_utils.wrappers import compiles_itself, is_a, unwrap_model
from .adapter import root_modules
from .backward import BackwardDetector


class ForwardDetector:
    def __init__(self, step_monitor: StepMonitor, backward: BackwardDetector) -> None:
        self.inside: nn.Module | None = None  # the entrance whose forward is running
        self.evaluated = False  # since the last training forward
        self.seen = False
        self.trains_in_eval_mode = True  # until a step shows otherwise
        self._step_monitor, self._backward = step_monitor, backward
        self._hooked: set[int] = set()  # module ids; `nn.DataParallel` replicas share its hooks
        self._handled = 0  # the id of what the caller was already handling when the forward began
        self._evaluating = False
        self._no_grad_steps: set[int] = set()  # the latest with a forward in training mode without gradients

    def hook(self, model: nn.Module) -> None:
        step_monitor = self._step_monitor
        for module in root_modules(model):
            step_monitor.tracer.leave_to_adapter(module)
            if is_a(module, "RecursiveScriptModule"):  # it takes no hooks
                continue
            if compiles_itself(module):  # its hooks would be compiled with it
                patcher = MethodPatcher()
                patcher.wrap(module, "_compiled_call_impl", partial(self._around_compiled, module))
                step_monitor.on_close.append(patcher.undo)
            else:
                self._hooked.add(id(module))
                before = module.register_forward_pre_hook(self._before_hook, with_kwargs=True, prepend=True)
                after = module.register_forward_hook(self._after_hook, always_call=True)
                step_monitor.on_close += [HookHandle(before).remove, HookHandle(after).remove]

    def _around_compiled(self, module: nn.Module, call: Any, *args: Any, **kwargs: Any) -> Any:
        self._step_monitor.enter(self._before, module, args, kwargs)
        output = None
        try:
            output = call(*args, **kwargs)
        finally:
            self._step_monitor.enter(self._after, module, output)
        return output

    def _before_hook(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not is_compiling() and id(module) in self._hooked and not _is_tracing():
            self._step_monitor.enter(self._before, module, args, kwargs)

    def _after_hook(self, module: nn.Module, args: Any, output: Any) -> None:
        if not is_compiling() and module is self.inside and not _is_tracing():
            self._step_monitor.enter(self._after, module, output)

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        step_monitor = self._step_monitor
        if in_backward() or self.inside not in (None, module):
            return
        self.inside, self._handled = module, id(sys.exc_info()[1])
        self._evaluating = not is_grad_enabled() or not (self.trains_in_eval_mode or unwrap_model(module).training)
        if self._backward.running:  # the last one raised
            self._backward.running = False
            step_monitor.micro_batch_failed()
        routine = False
        if self._evaluating and unwrap_model(module).training:
            # Without gradients but in training mode, step after step: a target, or a GAN's fakes.
            routine = step_monitor.step.number - 1 in self._no_grad_steps
            self._no_grad_steps = {step_monitor.step.number} | (self._no_grad_steps & {step_monitor.step.number - 1})
        self.evaluated = self._evaluating = self._evaluating and not routine
        if routine:
            step_monitor.forward_resume()
        elif self._evaluating:
            step_monitor.idle(ended=False)
        else:
            self.seen = True
            step_monitor.forward_begin(args, kwargs, module)

    def _after(self, module: nn.Module, output: Any) -> None:
        step_monitor = self._step_monitor
        if self.inside is not module or in_backward():
            return
        self.inside = None
        if output is None and (error := sys.exc_info()[1]) is not None and id(error) != self._handled:
            if not self._evaluating:
                step_monitor.micro_batch_failed()
            step_monitor.report_error(error)  # the program may catch it, and never close the run with it
        if self._evaluating:
            step_monitor.idle(ended=True)
        else:
            step_monitor.forward_end(output)
            self._backward.follow(output)
