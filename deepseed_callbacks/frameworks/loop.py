"""A training loop of the user's own, followed through hooks on the model and the optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from ..engine.describe import FrameworkInfo
from ..engine.step_monitor import StepMonitor
from ..instrument.graph import in_backward
from ..instrument.timeline import IDLE
from ..pipeline.ranks.job import in_a_job
from ..probes.base import MicroBatchResult
from ..sharding.choose import engine_of
from ..torch_utils.hooks import Hook, HookHandle, MethodPatcher, call_uncompiled, compiler_is_active
from ..torch_utils.wrappers import compiles_itself, is_a, outermost, unwrap_model
from . import accelerate
from .adapter import Adapter, root_modules
from .backward import BackwardDetector
from .deepspeed import DeepSpeedEvents
from .forwards import ForwardDetector
from .frames import caller

_OVERDUE = 1024  # micro-batches without a step, before we say so
_MOST_MICRO_BATCHES = 20_000


def _anything_compiled() -> bool:
    return bool(getattr(torch._dynamo.eval_frame, "cached_backends", True))


class Loop(Adapter):
    def __init__(
        self, model: nn.Module, optimizers: Sequence[Any], scaler: Any, accelerator: Any, options: Mapping[str, Any]
    ) -> None:
        super().__init__(options)
        self._searched = False
        self._stepped: set[int] = set()
        self._micro_batches = self._most_micro_batches = 0  # in the step under way, and in any that has ended
        self.start(model, partial(self._setup, model, optimizers, scaler, accelerator))

    def _setup(self, model: nn.Module, optimizers: Sequence[Any], scaler: Any, accelerator: Any) -> None:
        if model is unwrap_model(model) and (_anything_compiled() or in_a_job()):
            model = outermost(model)
        scaler = scaler or getattr(accelerator, "scaler", None)
        scaler = scaler or next((each.scaler for each in optimizers if is_a(each, "AcceleratedOptimizer")), None)
        engine = engine_of(model)
        framework = (
            FrameworkInfo("loop") if engine is None else FrameworkInfo("deepspeed", start_step=engine.global_steps)
        )
        if accelerator is not None:
            framework = accelerate.framework(accelerator, framework.start_step)
        step_monitor = self.open(model, optimizers, framework, scaler)
        self._optimizers = len(step_monitor.context.layout.optimizers)
        self._engine = DeepSpeedEvents.of(step_monitor, partial(self._stepped.add, 0))
        self._backward = BackwardDetector(step_monitor, self._engine)
        self._forwards = ForwardDetector(step_monitor, self._backward)
        patcher = MethodPatcher()
        step_monitor.on_close.append(patcher.undo)
        if engine is not None:
            patcher.wrap(engine, "save_checkpoint", self.while_idle)
        if accelerator is not None:
            patcher.wrap(accelerator, "save_state", self.while_idle)
            step_monitor.context.autocast = accelerate.autocast_dtype(accelerator)
        step_monitor.on_close.append(partial(self._warn_if_no_step, step_monitor))
        self._forwards.hook(model)
        if model is not unwrap_model(model) and not compiles_itself(unwrap_model(model)):
            self._forwards.hook(unwrap_model(model))  # evaluation often calls it without its wrapper
        saving = Hook(unwrap_model(model), lambda *_: self.event(self._on_state_dict))
        if not is_a(unwrap_model(model), "ScriptModule"):
            step_monitor.on_close.append(HookHandle(unwrap_model(model).register_state_dict_pre_hook(saving)).remove)
        for index, optimizer in enumerate(() if self._engine else step_monitor.context.layout.optimizers):
            before, after = (
                partial(hook, step_monitor, index, optimizer) for hook in (self._update_hook, self._updated_hook)
            )
            step_monitor.on_close.append(optimizer.register_step_pre_hook(before).remove)
            step_monitor.on_close.append(optimizer.register_step_post_hook(after).remove)
        self._prepare_step(step_monitor)

    def _on_state_dict(self, step_monitor: StepMonitor) -> None:
        """A checkpoint is being saved. Nothing will say when it is done, so the whole gap is left out."""
        if self._forwards.inside is None and not in_backward():
            step_monitor.idle(ended=False)

    def _update_hook(
        self, step_monitor: StepMonitor, index: int, owner: Any, optimizer: Any, args: Any, kwargs: Any
    ) -> None:
        if not is_compiling() and optimizer is owner:
            step_monitor.enter(self._before_update, step_monitor, index)

    def _updated_hook(
        self, step_monitor: StepMonitor, index: int, owner: Any, optimizer: Any, args: Any, kwargs: Any
    ) -> None:
        if not is_compiling() and optimizer is owner:
            self._stepped.add(index)
            step_monitor.enter(step_monitor.update_end, index)

    def _before_update(self, step_monitor: StepMonitor, index: int) -> None:
        layout = step_monitor.context.layout
        if layout.scaler is None and not step_monitor.steps_taken and (scaler := caller("GradScaler")) is not None:
            layout.use_scaler(scaler)  # the user forgot to pass it
            step_monitor.step.scale_unknown = layout.scaler is not None
        step_monitor.update_begin(index)

    def step(self, loss: Any, samples: Any, tokens: Any, updated: bool | None) -> None:
        # In a compiled training step this is the one graph break: the step's end must not be compiled away.
        if is_compiling() or compiler_is_active():
            call_uncompiled(self._step, MicroBatchResult(loss, samples, tokens), updated)
        else:
            self._step(MicroBatchResult(loss, samples, tokens), updated)

    def _step(self, result: MicroBatchResult, updated: bool | None) -> None:
        if (step_monitor := self.step_monitor) is None:
            return
        step_monitor.enter(self._end_micro_batch, step_monitor, result, updated)
        if self._micro_batches > _MOST_MICRO_BATCHES:
            self.close()  # the step would grow without bound
        if not step_monitor.step_has_started and step_monitor.finalizer.alert_handler.acts:
            self.respond()

    def _end_micro_batch(self, step_monitor: StepMonitor, result: MicroBatchResult, updated: bool | None) -> None:
        layout = step_monitor.context.layout
        self._forwards.inside, self._micro_batches = None, self._micro_batches + 1
        if not self._forwards.seen and not self._searched:
            self._searched = True  # the model may have been wrapped or compiled since it was watched
            wrapper = outermost(layout.model)
            if wrapper is not layout.model or compiles_itself(wrapper):
                self._forwards.hook(wrapper)
        if updated is None:
            updated = len(self._stepped) == len(layout.optimizers) or all(
                index in self._stepped or (layout.scaler is not None and layout.scaler.has_stepped(optimizer))
                for index, optimizer in enumerate(layout.optimizers)
            )
        if not self._forwards.evaluated:
            self._forwards.trains_in_eval_mode = self._forwards.trains_in_eval_mode and not self._all_in_training_mode(
                step_monitor
            )
        elif updated and not step_monitor.forward_seen:
            self._forwards.trains_in_eval_mode = True  # what looked like evaluation has just trained the model
        step_monitor.micro_batch_end(result, last=updated)
        if updated:
            self._stepped.clear()
            self._micro_batches, self._most_micro_batches = 0, max(self._most_micro_batches, self._micro_batches)
            step_monitor.step_end()
        elif self._micro_batches > _OVERDUE + 2 * self._most_micro_batches:
            self._warn_if_no_step(step_monitor)
        self._prepare_step(step_monitor)

    @staticmethod
    def _all_in_training_mode(step_monitor: StepMonitor) -> bool:
        return all(unwrap_model(module).training for module in root_modules(step_monitor.context.layout.model))

    def _prepare_step(self, step_monitor: StepMonitor) -> None:
        if not step_monitor.step.deep:
            self._backward.release()
            return
        layout = step_monitor.context.layout
        self._backward.hold(each for index in range(len(layout.optimizers)) for each in layout.trainable(index))
        if not self._forwards.seen:  # the layers may be called without the model
            step_monitor.attach_hooks()

    def log(self, metrics: Mapping[str, Any]) -> bool:
        self.event(self._end_evaluation)
        return super().log(metrics)

    def _end_evaluation(self, step_monitor: StepMonitor) -> None:
        """What lies between an evaluation or a save and its metrics is part of it."""
        if self._forwards.evaluated or step_monitor.timeline.phase == IDLE:
            step_monitor.idle(ended=True)

    def epoch_end(self) -> None:
        self.event(self._end_evaluation)
        self.event(StepMonitor.epoch_end)

    def _warn_if_no_step(self, step_monitor: StepMonitor) -> None:
        if self._micro_batches > max(2 * self._most_micro_batches, 1):
            step_monitor.guard.warn(
                "steps are not being recorded, since the optimizer is not seen to step. If it was replaced, call "
                "watch() again with the new one. If its step is compiled, pass updated=True to monitor.step()."
            )

    def _let_go(self) -> None:
        super()._let_go()
        for name in ("_backward", "_forwards"):
            vars(self).pop(name, None)
