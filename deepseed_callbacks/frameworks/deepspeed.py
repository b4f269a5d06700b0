"""Reports a DeepSpeed engine's backward and update, under whichever framework drives the engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..engine.step_monitor import StepMonitor
from ..sharding.zero import ZeroLayout, update_method
from ..torch_utils.wrappers import is_a


class DeepSpeedEvents:
    """Wraps the engine's own methods, because callbacks come too late to see its gradients.

    Under Accelerate the engine takes its step, and clears the gradients, inside ``backward``.
    """

    def __init__(self, monitor: StepMonitor, engine: Any, on_update: Callable[[], object]) -> None:
        self.in_backward = False
        self._monitor, self._engine, self._on_update = monitor, engine, on_update
        monitor.patcher.wrap(engine, "backward", self._backward)
        if method := update_method(engine):
            monitor.patcher.wrap(engine, method, self._update)
        else:
            monitor.patcher.wrap(engine, "step", self._step)

    @classmethod
    def if_engine(cls, monitor: StepMonitor, on_update: Callable[[], object] = lambda: None) -> DeepSpeedEvents | None:
        """Follow the monitor's model if it is a DeepSpeed engine. ``on_update`` is called after each update."""
        model = monitor.layout.model
        return cls(monitor, model, on_update) if is_a(model, "DeepSpeedEngine") else None

    def _backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        self._monitor.run_event(self._monitor.backward_begin)
        self.in_backward = True
        try:
            result = backward(*args, **kwargs)
        finally:
            self.in_backward = False
        self._monitor.run_event(self._monitor.backward_end)
        return result

    def _step(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        updates = self._engine.is_gradient_accumulation_boundary()
        return self._update(step, *args, **kwargs) if updates else step(*args, **kwargs)

    def _update(self, update: Any, *args: Any, **kwargs: Any) -> Any:
        self._monitor.run_event(self._before_update)
        result = update(*args, **kwargs)
        self._monitor.run_event(self._after_update)
        return result

    def _before_update(self) -> None:
        self._monitor.gradients_ready()
        self._monitor.update_begin()

    def _after_update(self) -> None:
        self._on_update()
        self._monitor.update_end()
        layout = self._monitor.layout
        if isinstance(layout, ZeroLayout) and (norm := layout.total_norm()) is not None:
            self._monitor.report_gradient_norm(norm)
