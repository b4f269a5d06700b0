"""What all adapters share: starting a run safely, and what remains of it after its end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ..core import shutdown
from ..core.guard import Guard
from ..core.options import Options, disabled
from ..core.schema import TrainingStopped
from ..engine.describe import FrameworkInfo
from ..engine.post_run import PostRunLogger
from ..engine.step_monitor import StepMonitor
from ..instrument.timeline import IDLE
from ..pipeline.ranks.job import Job
from ..sharding.choose import choose_layout
from ..torch_utils.devices import Machine
from ..torch_utils.layers import LayerMap, has_forward
from ..torch_utils.wrappers import children, unwrap_model
from .deepspeed import DeepSpeedEvents


def unwrap_optimizer(optimizer: Any) -> Any:
    """The torch optimizer inside Accelerate's or Lightning's wrapper."""
    while hasattr(inner := getattr(optimizer, "optimizer", None), "param_groups"):
        optimizer = inner
    return optimizer


def root_modules(module: nn.Module) -> Iterator[nn.Module]:
    """The model, or for a container of models such as a GAN's, each of them."""
    if has_forward(module):
        yield module
    else:
        for _, child in children(module):
            yield from root_modules(child)


class Adapter:
    """Holds one run at a time. With no run open, because it is disabled or failed to start, events do nothing."""

    make_machine: Callable[[], Machine] = Machine  # tests put their clock and devices here

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = Options.parse(options)
        self.step_monitor: StepMonitor | None = None
        self._last: PostRunLogger | None = None
        self._engine: DeepSpeedEvents | None = None

    @property
    def log_dir(self) -> Path | None:
        """Other ranks learn rank 0's within a second or so."""
        return (
            self.step_monitor.finalizer.worker.log_dir
            if self.step_monitor
            else self._last.log_dir
            if self._last
            else None
        )

    @classmethod
    def idle_copy(cls, adapter: Adapter) -> Adapter:
        """One with the same options and no run, which can be pickled."""
        copy = cls({})
        copy.options = adapter.options
        return copy

    def check_patterns(self, model: nn.Module) -> None:
        """Raise for a pattern that matches nothing. That is the user's fault, so it is not guarded."""
        if not disabled() and (self.options.layers or self.options.gates):
            LayerMap(model, self.options.layers).match(self.options.gates or (), "gates")

    def start(self, model: nn.Module, setup: Callable[[], None]) -> None:
        """Close any earlier run, and call ``setup``, which calls `open` and then hooks the framework."""
        self.close()
        self._last = None
        if disabled():
            return
        self.check_patterns(model)
        self._guard = Guard(self.options.strict)
        if self._guard.attempt("starting", setup):
            self.close()

    def open(
        self, model: nn.Module, optimizers: Sequence[Any], framework: FrameworkInfo, scaler: Any = None
    ) -> StepMonitor:
        # A notebook cell that is run again leaves its last monitor behind, holding the old optimizer's memory.
        for earlier in shutdown.open_monitors():
            if unwrap_model(earlier.context.layout.model) is unwrap_model(model):
                earlier.close()
        job, layers = Job.current(), LayerMap(model, self.options.layers)
        layout = choose_layout(model, list(map(unwrap_optimizer, optimizers)), layers, scaler, job.world_size)
        if layout.device().type == "xla":
            raise NotImplementedError("XLA devices are not supported, since each reading would cut the graph")
        self.step_monitor = step_monitor = StepMonitor(
            layout, self.options, framework, job, self._guard, self.make_machine()
        )
        step_monitor.after_close = self._let_go
        return step_monitor

    def _let_go(self) -> None:
        """A closed monitor must not keep the model on the GPU."""
        self._engine = None
        if self.step_monitor is not None:
            self._last, self.step_monitor = PostRunLogger.of(self.step_monitor), None

    def event(self, work: Callable[..., object], *args: Any) -> None:
        """Call ``work(cycle, *args)`` as an event of the open run."""
        if self.step_monitor is not None:
            self.step_monitor.enter(work, self.step_monitor, *args)

    def respond(self) -> None:
        """Act on alerts, at a step's end. This is outside the guard, since stopping must get through."""
        if self.step_monitor is not None:
            try:
                self.step_monitor.finalizer.alert_handler.respond()
            except TrainingStopped as stop:
                self.close(stop)
                raise

    def log(self, metrics: Mapping[str, Any]) -> bool:
        """Whether there is a run, open or closed, to take them."""
        if self._last is not None:
            self._last.log(metrics)
        self.event(StepMonitor.log, metrics)
        return self._last is not None or self.step_monitor is not None

    def log_evaluation(self, read: Callable[[], Mapping[str, Any]]) -> None:
        """`log`, where finding the metrics may itself go wrong."""
        if self.step_monitor is not None or self._last is not None:
            self._guard.attempt("reading the evaluation's metrics", lambda: self.log(read()))

    def while_idle(self, work: Any, *args: Any, **kwargs: Any) -> Any:
        """A wrapper for a framework's method that saves a checkpoint."""
        resumes = self.step_monitor is not None and self.step_monitor.timeline.phase != IDLE
        self.event(StepMonitor.pause)
        try:
            return work(*args, **kwargs)
        finally:
            self.event(StepMonitor.idle, resumes)

    def closing_on_error(self, work: Any, *args: Any, **kwargs: Any) -> Any:
        """A wrapper for a framework that tells its callbacks nothing when training dies."""
        try:
            return work(*args, **kwargs)
        except BaseException as error:
            self.close(error)
            raise

    def flush(self) -> None:
        self.event(StepMonitor.flush)

    def close(self, error: BaseException | None = None) -> None:
        if self.step_monitor is not None:
            self.step_monitor.close(error)
