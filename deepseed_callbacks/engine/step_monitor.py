"""The step life cycle. Adapters report events to it; it knows no framework and no tracker."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from ..core import shutdown
from ..core.guard import Guard
from ..core.heartbeat import Heartbeat
from ..core.options import Options, misspelt_variables
from ..instrument.batch import Batch, BatchReader
from ..instrument.step import Span, Step
from ..instrument.timeline import BACKWARD, DATA, FORWARD, IDLE, OPTIMIZER, OTHER, Timeline
from ..instrument.tracer import Tracer
from ..pipeline.metrics_worker import CLOSE_WAIT_S
from ..pipeline.ranks.job import Job
from ..probes.base import MicroBatchResult, Probe, RunContext
from ..sharding.layout import Layout
from ..torch_utils.devices import Machine, TimingEvent
from ..torch_utils.hooks import MethodPatcher, call_uncompiled, compiler_is_active
from .describe import FrameworkInfo, describe, describe_hardware, describe_model
from .finalizer import StepFinalizer
from .overhead import OverheadController
from .planner_config import Settings
from .probe_runner import ProbeRunner

_DEVICE_WAIT_S = 5.0


class StepMonitor:
    """One run of one model. Call its events through `enter`, which guards them and counts their cost."""

    step: Step
    timeline: Timeline
    step_has_started: bool  # whether this step has done any training yet
    forward_seen: bool

    def __init__(
        self, layout: Layout, options: Options, framework: FrameworkInfo, job: Job, guard: Guard, machine: Machine
    ) -> None:
        self.closed = False
        self.guard = guard
        self.on_close: list[Callable[[], None]] = []  # how adapters undo their hooks and wraps
        self.after_close: Callable[[], None] = lambda: None
        device = machine.device(layout.device())
        metadata = describe(layout, device, options, framework)
        self.done: int = metadata.snapshot()["first_step"] - 1  # the last step that has ended
        self._start = self.done
        overhead = OverheadController(options.every, options.overhead_budget)
        self.context = RunContext(layout.layers, layout, options, metadata, guard, machine, device, overhead)
        self.context.callback = self._callback
        self.batches, self.settings = BatchReader(layout.model), Settings(self.context)
        self._probes = ProbeRunner(self.context, guard)
        self.tracer = Tracer(self.context, self._probes.emit, self.run)
        self._clock = machine.clock
        self._busy = False
        self.gap = DATA  # the phase that follows a step
        self._updating: int | None = None
        self._attached = False
        self._batch: Batch | None = None
        self.heartbeat = Heartbeat(machine.clock, machine.clock(), self.done)
        self.finalizer = StepFinalizer(self.context, self._probes, framework, job, self.heartbeat)
        self._begin_step(None)
        for message in misspelt_variables():
            guard.warn(message)
        self._probes.create()
        patcher = MethodPatcher()
        self.on_close.append(patcher.undo)
        layout.hook(patcher, self.enter)
        self.finalizer.worker.start()
        shutdown.register(self, self.finalizer.worker)
        self.finalizer.worker.collector = weakref.WeakMethod(self.collect)
        weakref.finalize(self, self.finalizer.worker.orphan).atexit = False

    @property
    def in_forward(self) -> bool:
        return self.timeline.phase == FORWARD

    @property
    def steps_taken(self) -> int:
        """Since this start."""
        return self.done - self._start

    def enter(self, event: Callable[..., object], *args: Any) -> None:
        """Run an event. It never raises unless strict, and a compiler sees nothing of it."""
        if is_compiling():
            return
        if compiler_is_active():
            call_uncompiled(self.run, event, *args)
        else:
            self.run(event, *args)

    def run(self, event: Callable[..., object], *args: Any) -> None:
        """`enter`, for a caller that knows that no compiler is at work."""
        if self.closed or self._busy:  # busy: a function mode has seen our own torch calls
            return
        self._busy, started, heartbeat = True, self._clock(), self.heartbeat
        try:
            if not ((device := self.context.device).is_async and device.capturing()):
                event(*args)
        except Exception as error:  # noqa: BLE001
            self.guard.caught("following the training step", error)
        finally:
            self._busy = False
            heartbeat.at, heartbeat.phase = self._clock(), self.timeline.phase
            self.context.cost_s += heartbeat.at - started

    def _callback(self, probe: Probe, work: Callable[..., object]) -> Callable[..., None]:
        return partial(self.enter, self._probes.call, probe, work)

    # Events, in the order of a step.

    def begin_gap(self, phase: str) -> None:
        """Time between phases is data time by default. An adapter that sees the fetch says which is which."""
        self.gap = OTHER
        self.timeline.enter(phase)

    def idle(self, ended: bool) -> None:
        """The gap under way is evaluation or saving. Training time starts again now if ``ended``."""
        self._remove_hooks()
        self.timeline.turn_idle()
        if ended:
            self.timeline.end_idle()
        self.finalizer.poll()

    def pause(self) -> None:
        """Evaluation or saving begins now. `idle` says when it has ended."""
        self.timeline.split()
        self.idle(ended=False)

    def attach_hooks(self) -> None:
        """Hook the layers if this step is deep."""
        if self.step.deep and not self._attached:
            self._attached = True
            self.tracer.attach_hooks(self.step)
            self._probes.emit("attach_hooks", self.step)

    def forward_begin(self, args: Sequence[Any], kwargs: Mapping[str, Any], module: nn.Module | None = None) -> None:
        if self.timeline.phase == IDLE:  # nothing marked where the idle time ended and the fetch began
            self.timeline.whole = False
        if self.done == self._start:
            self._follow_device()
        self.step_has_started = self.forward_seen = True
        self.timeline.enter(OTHER if self.step.deep else FORWARD)
        if self.step.deep:
            self.attach_hooks()
        self.context.batch = self._batch = self.batches.read(args, kwargs)
        kind = self.context.device.kind
        if torch.is_autocast_enabled(kind):
            self.context.autocast = torch.get_autocast_dtype(kind)
        self._probes.emit("forward_begin", self.step, self.context.batch)
        self.settings.forward(first_step=self.done == self._start)
        if self.step.deep:
            self.tracer.forward_begin(module)
            self.timeline.enter(FORWARD)

    def forward_resume(self) -> None:
        """A forward that brings no samples of its own."""
        if not self.in_forward:
            self.attach_hooks()
            self.context.batch = self._batch
            self.tracer.forward_begin(None)
            self.timeline.enter(FORWARD)

    def forward_end(self, output: Any) -> None:
        self._between_phases()
        if self.step.deep:
            self.tracer.forward_end(self.step, output)
        self._probes.emit("forward_end", self.step, output)
        self.context.batch = None
        self.finalizer.poll()

    def backward_begin(self) -> None:
        self.step_has_started = True
        self.timeline.enter(BACKWARD)

    def backward_end(self) -> None:
        if self.timeline.phase == BACKWARD:
            self._between_phases()
        self._probes.emit("backward_end", self.step)
        self.finalizer.poll()

    def gradients_ready(self) -> None:
        self._emit_timed("gradients_ready")
        if self._updating is not None:  # in an optimizer's closure, the update has yet to come
            self._emit_timed("update_begin", self._updating)

    def update_begin(self, optimizer: int = 0) -> None:
        self.step_has_started = True
        if self.step.deep:
            self.timeline.enter(OTHER)
        self._emit_timed("update_begin", optimizer)
        self._updating = optimizer
        self.timeline.enter(OPTIMIZER)

    def update_end(self, optimizer: int = 0) -> None:
        self._updating = None
        self.timeline.enter(OTHER)
        self._emit_timed("update_end", optimizer)

    def micro_batch_failed(self) -> None:
        """A forward or backward has raised. What it had counted is dropped, and the step's time is in doubt."""
        self.timeline.whole = False
        self._probes.emit("micro_batch_failed", self.step)

    def micro_batch_end(self, result: MicroBatchResult, last: bool) -> None:
        if self.timeline.phase == FORWARD:  # its end was missed, so it has run on through backward
            self.timeline.relabel(OTHER)
        self.step.last_micro_batch = last
        self._probes.emit("micro_batch_end", self.step, result)
        self.context.batch, self._batch, self.step_has_started = None, None, True
        if not last:
            self.timeline.enter(self.gap)

    def step_end(self) -> None:
        step, started = self.step, self._clock()
        if self.done == self._start:  # lazy modules have their parameters by now
            self._follow_device()
            self.context.metadata.set("model", describe_model(self.context.layout))
        timeline = self.timeline
        self.done, boundary = step.number, None
        try:
            timeline.enter(OTHER)
            timeline.whole &= self.forward_seen or not timeline.was_idle  # or training was taken for evaluation
            self._probes.emit("step_end", step)
            if step.deep:
                self.tracer.step_end()
            self._remove_hooks()
            boundary = timeline.end(step)
            self.finalizer.post(step, timeline)
            so_far = self._clock() - started  # `enter` is about to add this again
            step.cost_s, self.context.cost_s = self.context.cost_s + so_far, -so_far
        finally:  # whatever went wrong with this step, the next starts clean
            self._begin_step(boundary)
        self.heartbeat.done, self.heartbeat.thread_id = self.done, threading.get_ident()
        self.finalizer.poll()
        self.finalizer.worker.at_step_end(self.done)
        self.timeline.enter(self.gap)
        self.guard.raise_held()

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Record the user's scalars: with the step under way, or else with the one that last ended."""
        self.finalizer.poll()
        step = self.step if self.step_has_started else Step(self.done, False, self.context.machine)
        step.report_all(metrics, self.guard)
        if step is not self.step:
            self.finalizer.post(step)
            self.finalizer.poll()

    def epoch_end(self) -> None:
        """For a framework that does not count epochs itself."""
        self.finalizer.poll()
        step = Step(self.done, False, self.context.machine)
        step.metrics.ends_epoch = True
        self.finalizer.post(step)
        self.finalizer.poll()

    def flush(self) -> None:
        self.finalizer.poll()
        self.finalizer.flush()

    def collect(self) -> None:
        """Hand over the ended steps, waiting a moment for the device. Only for when the user ends a tracker's run."""
        self.enter(self.finalizer.poll)
        self.enter(self.finalizer.await_device)

    def report_error(self, error: BaseException) -> None:
        self.finalizer.report_error(self.step.number, error)

    def close(self, error: BaseException | None = None) -> None:
        if self.closed:
            return
        self.closed = True
        deadline = time.monotonic() + CLOSE_WAIT_S
        try:
            for undo in (*self.on_close, self.tracer.close):
                self.guard.attempt("removing the hooks", undo)
            self.guard.attempt("reading the last steps", self.finalizer.poll)
            self.finalizer.drain(_DEVICE_WAIT_S)
            self._probes.close()
            if error is not None:
                self.guard.attempt("recording the error", self.report_error, error)
        finally:
            if error is not None:
                self.context.metadata.set("error", f"{type(error).__name__}: {error}"[:2000])
            self.context.metadata.set("state", "finished" if error is None else "failed")
            self.finalizer.worker.finish(deadline)
            self.finalizer.worker.wait()
            self.after_close()
        self.finalizer.alert_handler.respond(may_stop=False)
        self.guard.raise_held()

    def _begin_step(self, boundary: TimingEvent | None) -> None:
        device = self.context.device
        self.step = Step(self.done + 1, self.context.overhead.is_deep(self.steps_taken), self.context.machine)
        self.step_has_started, self.forward_seen, self._updating = False, False, None
        # What we do between two steps is not the wait for data.
        self.timeline = Timeline(device, device.mark(), DATA) if boundary is None else Timeline(device, boundary, OTHER)

    def _follow_device(self) -> None:
        """A model may be moved between being watched and its first step."""
        device = self.context.machine.device(self.context.layout.device())
        if device is not self.context.device:
            self.context.device, self.timeline = device, Timeline(device, device.mark(), OTHER)
            self.timeline.whole = False
            self.context.metadata.set("hardware", describe_hardware(device, self.context.layout.world_size))

    def _between_phases(self) -> None:
        self.timeline.enter(OTHER if self._updating is None else OPTIMIZER)

    def _remove_hooks(self) -> None:
        if self._attached:
            self._attached = False
            self.tracer.remove_hooks()
            self._probes.remove_hooks()

    def _emit_timed(self, event: str, *args: Any) -> None:
        """For the events on which a deep step gives an accelerator real work, whose time is part of our cost."""
        step, device = self.step, self.context.device
        start = step.mark(device) if step.deep and device.is_async else None
        self._probes.emit(event, step, *args)
        if start is not None:
            step.device_cost.append(Span(device, start, step.mark(device)))
