"""A DeepSpeed engine's backward and update, under whichever framework drives it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..engine.step_monitor import StepMonitor
from ..sharding.zero import ZeroLayout
from ..torch_utils.hooks import MethodPatcher
from ..torch_utils.wrappers import is_a


class DeepSpeedEvents:
    """The engine steps inside Accelerate's ``backward``, and clears its gradients, before any callback is called."""

    def __init__(self, step_monitor: StepMonitor, engine: Any, on_update: Callable[[], object] = lambda: None) -> None:
        self.in_backward = False
        self._step_monitor, self._engine, self._on_update = step_monitor, engine, on_update
        patcher = MethodPatcher()
        step_monitor.on_close.append(patcher.undo)
        patcher.wrap(engine, "backward", self._backward)
        if hasattr(engine, "_take_model_step"):
            patcher.wrap(engine, "_take_model_step", self._update)
            return
        patcher.wrap(engine, "step", self._step)
        if not getattr(engine, "managed_gradient_accumulation", lambda: True)():
            step_monitor.context.layout.limit = (
                "This version of DeepSpeed reduces the gradients where they cannot be read."
            )

    @classmethod
    def of(cls, step_monitor: StepMonitor, on_update: Callable[[], object] = lambda: None) -> DeepSpeedEvents | None:
        model = step_monitor.context.layout.model
        return cls(step_monitor, model, on_update) if is_a(model, "DeepSpeedEngine") else None

    def _backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        self._step_monitor.enter(self._step_monitor.backward_begin)
        self.in_backward = True
        try:
            result = backward(*args, **kwargs)
        finally:
            self.in_backward = False
        self._step_monitor.enter(self._step_monitor.backward_end)
        return result

    def _step(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        updates = self._engine.is_gradient_accumulation_boundary()
        return self._update(step, *args, **kwargs) if updates else step(*args, **kwargs)

    def _update(self, update: Any, *args: Any, **kwargs: Any) -> Any:
        self._step_monitor.enter(self._before_update)
        result = update(*args, **kwargs)
        self._step_monitor.enter(self._after_update)
        return result

    def _before_update(self) -> None:
        self._step_monitor.gradients_ready()
        self._step_monitor.update_begin()

    def _after_update(self) -> None:
        self._on_update()
        self._step_monitor.update_end()
        layout = self._step_monitor.context.layout
        if isinstance(layout, ZeroLayout) and (norm := layout.total_norm()) is not None:
            self._step_monitor.step.report("train/grad_norm", norm)
