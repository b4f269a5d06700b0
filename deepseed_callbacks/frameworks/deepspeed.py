"""A DeepSpeed engine's backward and update, under whichever framework drives it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..engine.step_monitor import Cycle
from ..sharding.zero import ZeroLayout
from ..torch_utils.hooks import Wraps
from ..torch_utils.wrappers import is_a


class EngineWatch:
    """The engine steps inside Accelerate's ``backward``, and clears its gradients, before any callback is called."""

    def __init__(self, cycle: Cycle, engine: Any, on_update: Callable[[], object] = lambda: None) -> None:
        self.in_backward = False
        self._cycle, self._engine, self._on_update = cycle, engine, on_update
        wraps = Wraps()
        cycle.on_close.append(wraps.undo)
        wraps.wrap(engine, "backward", self._backward)
        if hasattr(engine, "_take_model_step"):
            wraps.wrap(engine, "_take_model_step", self._update)
            return
        wraps.wrap(engine, "step", self._step)
        if not getattr(engine, "managed_gradient_accumulation", lambda: True)():
            cycle.site.layout.limit = "This version of DeepSpeed reduces the gradients where they cannot be read."

    @classmethod
    def of(cls, cycle: Cycle, on_update: Callable[[], object] = lambda: None) -> EngineWatch | None:
        model = cycle.site.layout.model
        return cls(cycle, model, on_update) if is_a(model, "DeepSpeedEngine") else None

    def _backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        self._cycle.enter(self._cycle.backward_begin)
        self.in_backward = True
        try:
            result = backward(*args, **kwargs)
        finally:
            self.in_backward = False
        self._cycle.enter(self._cycle.backward_end)
        return result

    def _step(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        updates = self._engine.is_gradient_accumulation_boundary()
        return self._update(step, *args, **kwargs) if updates else step(*args, **kwargs)

    def _update(self, update: Any, *args: Any, **kwargs: Any) -> Any:
        self._cycle.enter(self._before_update)
        result = update(*args, **kwargs)
        self._cycle.enter(self._after_update)
        return result

    def _before_update(self) -> None:
        self._cycle.gradients_ready()
        self._cycle.update_begin()

    def _after_update(self) -> None:
        self._on_update()
        self._cycle.update_end()
        layout = self._cycle.site.layout
        if isinstance(layout, ZeroLayout) and (norm := layout.total_norm()) is not None:
            self._cycle.step.report("train/grad_norm", norm)
