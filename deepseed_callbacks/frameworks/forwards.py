"""Notices the forwards that a plain loop runs, and tells training from evaluation."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from torch import nn
from torch._C import _is_tracing, is_grad_enabled
from torch.compiler import is_compiling

from ..engine.step_monitor import Cycle
from ..instrument.graph import in_backward
from ..torch_utils.hooks import Attachment, Wraps
from ..torch_utils.wrappers import bare, compiles_itself, is_a
from .adapter import entrances
from .backward import BackwardWatch


class ForwardWatch:
    def __init__(self, cycle: Cycle, backward: BackwardWatch) -> None:
        self.inside: nn.Module | None = None  # the entrance whose forward is running
        self.evaluated = False  # since the last training forward
        self.seen = False
        self.trains_in_eval_mode = True  # until a step shows otherwise
        self._cycle, self._backward = cycle, backward
        self._hooked: set[int] = set()  # module ids; `nn.DataParallel` replicas share its hooks
        self._handled = 0  # the id of what the caller was already handling when the forward began
        self._evaluating = False
        self._no_grad_steps: set[int] = set()  # the latest with a forward in training mode without gradients

    def hook(self, model: nn.Module) -> None:
        cycle = self._cycle
        for module in entrances(model):
            cycle.tracer.leave_to_adapter(module)
            if is_a(module, "RecursiveScriptModule"):  # it takes no hooks
                continue
            if compiles_itself(module):  # its hooks would be compiled with it
                wraps = Wraps()
                wraps.wrap(module, "_compiled_call_impl", partial(self._around_compiled, module))
                cycle.on_close.append(wraps.undo)
            else:
                self._hooked.add(id(module))
                before = module.register_forward_pre_hook(self._before_hook, with_kwargs=True, prepend=True)
                after = module.register_forward_hook(self._after_hook, always_call=True)
                cycle.on_close += [Attachment(before).remove, Attachment(after).remove]

    def _around_compiled(self, module: nn.Module, call: Any, *args: Any, **kwargs: Any) -> Any:
        self._cycle.enter(self._before, module, args, kwargs)
        output = None
        try:
            output = call(*args, **kwargs)
        finally:
            self._cycle.enter(self._after, module, output)
        return output

    def _before_hook(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not is_compiling() and id(module) in self._hooked and not _is_tracing():
            self._cycle.enter(self._before, module, args, kwargs)

    def _after_hook(self, module: nn.Module, args: Any, output: Any) -> None:
        if not is_compiling() and module is self.inside and not _is_tracing():
            self._cycle.enter(self._after, module, output)

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        cycle = self._cycle
        if in_backward() or self.inside not in (None, module):
            return
        self.inside, self._handled = module, id(sys.exc_info()[1])
        self._evaluating = not is_grad_enabled() or not (self.trains_in_eval_mode or bare(module).training)
        if self._backward.running:  # the last one raised
            self._backward.running = False
            cycle.abandon()
        routine = False
        if self._evaluating and bare(module).training:
            # Without gradients but in training mode, step after step: a target, or a GAN's fakes.
            routine = cycle.step.number - 1 in self._no_grad_steps
            self._no_grad_steps = {cycle.step.number} | (self._no_grad_steps & {cycle.step.number - 1})
        self.evaluated = self._evaluating = self._evaluating and not routine
        if routine:
            cycle.forward_resume()
        elif self._evaluating:
            cycle.idle(ended=False)
        else:
            self.seen = True
            cycle.forward_begin(args, kwargs, module)

    def _after(self, module: nn.Module, output: Any) -> None:
        cycle = self._cycle
        if self.inside is not module or in_backward():
            return
        self.inside = None
        if output is None and (error := sys.exc_info()[1]) is not None and id(error) != self._handled:
            if not self._evaluating:
                cycle.abandon()
            cycle.report_error(error)  # the program may catch it, and never close the run with it
        if self._evaluating:
            cycle.idle(ended=True)
        else:
            cycle.forward_end(output)
            self._backward.follow(output)
