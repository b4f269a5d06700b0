"""A training loop of the user's own, followed through hooks on the model and the optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from ..engine.describe import Host
from ..engine.step_monitor import Cycle
from ..instrument.graph import in_backward
from ..instrument.timeline import IDLE
from ..pipeline.ranks.job import in_a_job
from ..probes.base import Outcome
from ..sharding.choose import engine_of
from ..torch_utils.hooks import Attachment, Hook, Wraps, compiler_listens, eagerly
from ..torch_utils.wrappers import bare, compiles_itself, is_a, outermost
from . import accelerate
from .adapter import Adapter, entrances
from .backward import BackwardWatch
from .deepspeed import EngineWatch
from .forwards import ForwardWatch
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
        if model is bare(model) and (_anything_compiled() or in_a_job()):
            model = outermost(model)
        scaler = scaler or getattr(accelerator, "scaler", None)
        scaler = scaler or next((each.scaler for each in optimizers if is_a(each, "AcceleratedOptimizer")), None)
        engine = engine_of(model)
        host = Host("loop") if engine is None else Host("deepspeed", start_step=engine.global_steps)
        if accelerator is not None:
            host = accelerate.host(accelerator, host.start_step)
        cycle = self.open(model, optimizers, host, scaler)
        self._optimizers = len(cycle.site.layout.optimizers)
        self._engine = EngineWatch.of(cycle, partial(self._stepped.add, 0))
        self._backward = BackwardWatch(cycle, self._engine)
        self._forwards = ForwardWatch(cycle, self._backward)
        wraps = Wraps()
        cycle.on_close.append(wraps.undo)
        if engine is not None:
            wraps.wrap(engine, "save_checkpoint", self.while_idle)
        if accelerator is not None:
            wraps.wrap(accelerator, "save_state", self.while_idle)
            cycle.site.autocast = accelerate.autocast_dtype(accelerator)
        cycle.on_close.append(partial(self._warn_if_no_step, cycle))
        self._forwards.hook(model)
        if model is not bare(model) and not compiles_itself(bare(model)):
            self._forwards.hook(bare(model))  # evaluation often calls it without its wrapper
        saving = Hook(bare(model), lambda *_: self.event(self._on_state_dict))
        if not is_a(bare(model), "ScriptModule"):
            cycle.on_close.append(Attachment(bare(model).register_state_dict_pre_hook(saving)).remove)
        for index, optimizer in enumerate(() if self._engine else cycle.site.layout.optimizers):
            before, after = (partial(hook, cycle, index, optimizer) for hook in (self._update_hook, self._updated_hook))
            cycle.on_close.append(optimizer.register_step_pre_hook(before).remove)
            cycle.on_close.append(optimizer.register_step_post_hook(after).remove)
        self._prepare_step(cycle)

    def _on_state_dict(self, cycle: Cycle) -> None:
        """A checkpoint is being saved. Nothing will say when it is done, so the whole gap is left out."""
        if self._forwards.inside is None and not in_backward():
            cycle.idle(ended=False)

    def _update_hook(self, cycle: Cycle, index: int, owner: Any, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_compiling() and optimizer is owner:
            cycle.enter(self._before_update, cycle, index)

    def _updated_hook(self, cycle: Cycle, index: int, owner: Any, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_compiling() and optimizer is owner:
            self._stepped.add(index)
            cycle.enter(cycle.update_end, index)

    def _before_update(self, cycle: Cycle, index: int) -> None:
        layout = cycle.site.layout
        if layout.scaler is None and not cycle.steps_taken and (scaler := caller("GradScaler")) is not None:
            layout.use_scaler(scaler)  # the user forgot to pass it
            cycle.step.scale_unknown = layout.scaler is not None
        cycle.update_begin(index)

    def step(self, loss: Any, samples: Any, tokens: Any, updated: bool | None) -> None:
        # In a compiled training step this is the one graph break: the step's end must not be compiled away.
        if is_compiling() or compiler_listens():
            eagerly(self._step, Outcome(loss, samples, tokens), updated)
        else:
            self._step(Outcome(loss, samples, tokens), updated)

    def _step(self, outcome: Outcome, updated: bool | None) -> None:
        if (cycle := self.cycle) is None:
            return
        cycle.enter(self._end_micro_batch, cycle, outcome, updated)
        if self._micro_batches > _MOST_MICRO_BATCHES:
            self.close()  # the step would grow without bound
        if not cycle.under_way and cycle.delivery.responder.acts:
            self.respond()

    def _end_micro_batch(self, cycle: Cycle, outcome: Outcome, updated: bool | None) -> None:
        layout = cycle.site.layout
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
                cycle
            )
        elif updated and not cycle.forward_seen:
            self._forwards.trains_in_eval_mode = True  # what looked like evaluation has just trained the model
        cycle.micro_end(outcome, last=updated)
        if updated:
            self._stepped.clear()
            self._micro_batches, self._most_micro_batches = 0, max(self._most_micro_batches, self._micro_batches)
            cycle.step_end()
        elif self._micro_batches > _OVERDUE + 2 * self._most_micro_batches:
            self._warn_if_no_step(cycle)
        self._prepare_step(cycle)

    @staticmethod
    def _all_in_training_mode(cycle: Cycle) -> bool:
        return all(bare(module).training for module in entrances(cycle.site.layout.model))

    def _prepare_step(self, cycle: Cycle) -> None:
        if not cycle.step.deep:
            self._backward.release()
            return
        layout = cycle.site.layout
        self._backward.hold(each for index in range(len(layout.optimizers)) for each in layout.trainable(index))
        if not self._forwards.seen:  # the layers may be called without the model
            cycle.attach()

    def log(self, metrics: Mapping[str, Any]) -> bool:
        self.event(self._end_evaluation)
        return super().log(metrics)

    def _end_evaluation(self, cycle: Cycle) -> None:
        """What lies between an evaluation or a save and its metrics is part of it."""
        if self._forwards.evaluated or cycle.timeline.phase == IDLE:
            cycle.idle(ended=True)

    def epoch_end(self) -> None:
        self.event(self._end_evaluation)
        self.event(Cycle.epoch_end)

    def _warn_if_no_step(self, cycle: Cycle) -> None:
        if self._micro_batches > max(2 * self._most_micro_batches, 1):
            cycle.guard.warn(
                "steps are not being recorded, since the optimizer is not seen to step. If it was replaced, call "
                "watch() again with the new one. If its step is compiled, pass updated=True to monitor.step()."
            )

    def _let_go(self) -> None:
        super()._let_go()
        for name in ("_backward", "_forwards"):
            vars(self).pop(name, None)
