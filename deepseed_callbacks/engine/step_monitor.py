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
from ..core.heartbeat import Pulse
from ..core.options import Options, misspelt_variables
from ..instrument.batch import Batch, BatchReader
from ..instrument.step import Span, Step
from ..instrument.timeline import BACKWARD, DATA, FORWARD, IDLE, OPTIMIZER, OTHER, Timeline
from ..instrument.tracer import Tracer
from ..pipeline.metrics_worker import CLOSE_WAIT_S
from ..pipeline.ranks.job import Job
from ..probes.base import Outcome, Probe, Site
from ..sharding.layout import Layout
from ..torch_utils.devices import Machine, Mark
from ..torch_utils.hooks import Wraps, compiler_listens, eagerly
from .describe import Host, describe, describe_hardware, describe_model
from .finalizer import Delivery
from .overhead import Governor
from .planner_config import Settings
from .probe_runner import Roster

_DEVICE_WAIT_S = 5.0


class Cycle:
    """One run of one model. Call its events through `enter`, which guards them and counts their cost."""

    step: Step
    timeline: Timeline
    under_way: bool  # whether this step has done any training yet
    forward_seen: bool

    def __init__(self, layout: Layout, options: Options, host: Host, job: Job, guard: Guard, machine: Machine) -> None:
        self.closed = False
        self.guard = guard
        self.on_close: list[Callable[[], None]] = []  # how adapters undo their hooks and wraps
        self.after_close: Callable[[], None] = lambda: None
        device = machine.device(layout.device())
        facts = describe(layout, device, options, host)
        self.done: int = facts.snapshot()["first_step"] - 1  # the last step that has ended
        self._start = self.done
        governor = Governor(options.every, options.overhead_budget)
        self.site = Site(layout.layers, layout, options, facts, guard, machine, device, governor)
        self.site.callback = self._callback
        self.batches, self.settings = BatchReader(layout.model), Settings(self.site)
        self._roster = Roster(self.site, guard)
        self.tracer = Tracer(self.site, self._roster.emit, self.run)
        self._clock = machine.clock
        self._busy = False
        self.gap = DATA  # the phase that follows a step
        self._updating: int | None = None
        self._attached = False
        self._batch: Batch | None = None
        self.pulse = Pulse(machine.clock, machine.clock(), self.done)
        self.delivery = Delivery(self.site, self._roster, host, job, self.pulse)
        self._begin_step(None)
        for message in misspelt_variables():
            guard.warn(message)
        self._roster.hire()
        wraps = Wraps()
        self.on_close.append(wraps.undo)
        layout.hook(wraps, self.enter)
        self.delivery.outlet.start()
        shutdown.register(self, self.delivery.outlet)
        self.delivery.outlet.collector = weakref.WeakMethod(self.collect)
        weakref.finalize(self, self.delivery.outlet.orphan).atexit = False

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
        if compiler_listens():
            eagerly(self.run, event, *args)
        else:
            self.run(event, *args)

    def run(self, event: Callable[..., object], *args: Any) -> None:
        """`enter`, for a caller that knows that no compiler is at work."""
        if self.closed or self._busy:  # busy: a function mode has seen our own torch calls
            return
        self._busy, started, pulse = True, self._clock(), self.pulse
        try:
            if not ((device := self.site.device).runs_ahead and device.capturing()):
                event(*args)
        except Exception as error:  # noqa: BLE001
            self.guard.caught("following the training step", error)
        finally:
            self._busy = False
            pulse.at, pulse.phase = self._clock(), self.timeline.phase
            self.site.cost_s += pulse.at - started

    def _callback(self, probe: Probe, work: Callable[..., object]) -> Callable[..., None]:
        return partial(self.enter, self._roster.call, probe, work)

    # Events, in the order of a step.

    def begin_gap(self, phase: str) -> None:
        """Time between phases is data time by default. An adapter that sees the fetch says which is which."""
        self.gap = OTHER
        self.timeline.enter(phase)

    def idle(self, ended: bool) -> None:
        """The gap under way is evaluation or saving. Training time starts again now if ``ended``."""
        self._rest()
        self.timeline.turn_idle()
        if ended:
            self.timeline.end_idle()
        self.delivery.poll()

    def pause(self) -> None:
        """Evaluation or saving begins now. `idle` says when it has ended."""
        self.timeline.split()
        self.idle(ended=False)

    def attach(self) -> None:
        """Hook the layers if this step is deep."""
        if self.step.deep and not self._attached:
            self._attached = True
            self.tracer.attach(self.step)
            self._roster.emit("attach", self.step)

    def forward_begin(self, args: Sequence[Any], kwargs: Mapping[str, Any], module: nn.Module | None = None) -> None:
        if self.timeline.phase == IDLE:  # nothing marked where the idle time ended and the fetch began
            self.timeline.whole = False
        if self.done == self._start:
            self._follow_device()
        self.under_way = self.forward_seen = True
        self.timeline.enter(OTHER if self.step.deep else FORWARD)
        if self.step.deep:
            self.attach()
        self.site.batch = self._batch = self.batches.read(args, kwargs)
        kind = self.site.device.kind
        if torch.is_autocast_enabled(kind):
            self.site.autocast = torch.get_autocast_dtype(kind)
        self._roster.emit("forward_begin", self.step, self.site.batch)
        self.settings.forward(first_step=self.done == self._start)
        if self.step.deep:
            self.tracer.forward_begin(module)
            self.timeline.enter(FORWARD)

    def forward_resume(self) -> None:
        """A forward that brings no samples of its own."""
        if not self.in_forward:
            self.attach()
            self.site.batch = self._batch
            self.tracer.forward_begin(None)
            self.timeline.enter(FORWARD)

    def forward_end(self, output: Any) -> None:
        self._between_phases()
        if self.step.deep:
            self.tracer.forward_end(self.step, output)
        self._roster.emit("forward_end", self.step, output)
        self.site.batch = None
        self.delivery.poll()

    def backward_begin(self) -> None:
        self.under_way = True
        self.timeline.enter(BACKWARD)

    def backward_end(self) -> None:
        if self.timeline.phase == BACKWARD:
            self._between_phases()
        self._roster.emit("backward_end", self.step)
        self.delivery.poll()

    def gradients_ready(self) -> None:
        self._emit_timed("gradients_ready")
        if self._updating is not None:  # in an optimizer's closure, the update has yet to come
            self._emit_timed("update_begin", self._updating)

    def update_begin(self, optimizer: int = 0) -> None:
        self.under_way = True
        if self.step.deep:
            self.timeline.enter(OTHER)
        self._emit_timed("update_begin", optimizer)
        self._updating = optimizer
        self.timeline.enter(OPTIMIZER)

    def update_end(self, optimizer: int = 0) -> None:
        self._updating = None
        self.timeline.enter(OTHER)
        self._emit_timed("update_end", optimizer)

    def abandon(self) -> None:
        """A forward or backward has raised. What it had counted is dropped, and the step's time is in doubt."""
        self.timeline.whole = False
        self._roster.emit("abandon", self.step)

    def micro_end(self, outcome: Outcome, last: bool) -> None:
        if self.timeline.phase == FORWARD:  # its end was missed, so it has run on through backward
            self.timeline.relabel(OTHER)
        self.step.last_micro_batch = last
        self._roster.emit("micro_end", self.step, outcome)
        self.site.batch, self._batch, self.under_way = None, None, True
        if not last:
            self.timeline.enter(self.gap)

    def step_end(self) -> None:
        step, started = self.step, self._clock()
        if self.done == self._start:  # lazy modules have their parameters by now
            self._follow_device()
            self.site.facts.set("model", describe_model(self.site.layout))
        timeline = self.timeline
        self.done, boundary = step.number, None
        try:
            timeline.enter(OTHER)
            timeline.whole &= self.forward_seen or not timeline.was_idle  # or training was taken for evaluation
            self._roster.emit("step_end", step)
            if step.deep:
                self.tracer.step_end()
            self._rest()
            boundary = timeline.end(step)
            self.delivery.post(step, timeline)
            so_far = self._clock() - started  # `enter` is about to add this again
            step.cost_s, self.site.cost_s = self.site.cost_s + so_far, -so_far
        finally:  # whatever went wrong with this step, the next starts clean
            self._begin_step(boundary)
        self.pulse.done, self.pulse.thread_id = self.done, threading.get_ident()
        self.delivery.poll()
        self.delivery.outlet.at_step_end(self.done)
        self.timeline.enter(self.gap)
        self.guard.raise_held()

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Record the user's scalars: with the step under way, or else with the one that last ended."""
        self.delivery.poll()
        step = self.step if self.under_way else Step(self.done, False, self.site.machine)
        step.report_all(metrics, self.guard)
        if step is not self.step:
            self.delivery.post(step)
            self.delivery.poll()

    def epoch_end(self) -> None:
        """For a framework that does not count epochs itself."""
        self.delivery.poll()
        step = Step(self.done, False, self.site.machine)
        step.reading.ends_epoch = True
        self.delivery.post(step)
        self.delivery.poll()

    def flush(self) -> None:
        self.delivery.poll()
        self.delivery.flush()

    def collect(self) -> None:
        """Hand over the ended steps, waiting a moment for the device. Only for when the user ends a tracker's run."""
        self.enter(self.delivery.poll)
        self.enter(self.delivery.await_device)

    def report_error(self, error: BaseException) -> None:
        self.delivery.report_error(self.step.number, error)

    def close(self, error: BaseException | None = None) -> None:
        if self.closed:
            return
        self.closed = True
        deadline = time.monotonic() + CLOSE_WAIT_S
        try:
            for undo in (*self.on_close, self.tracer.close):
                self.guard.attempt("removing the hooks", undo)
            self.guard.attempt("reading the last steps", self.delivery.poll)
            self.delivery.drain(_DEVICE_WAIT_S)
            self._roster.close()
            if error is not None:
                self.guard.attempt("recording the error", self.report_error, error)
        finally:
            if error is not None:
                self.site.facts.set("error", f"{type(error).__name__}: {error}"[:2000])
            self.site.facts.set("state", "finished" if error is None else "failed")
            self.delivery.outlet.finish(deadline)
            self.delivery.outlet.wait()
            self.after_close()
        self.delivery.responder.respond(may_stop=False)
        self.guard.raise_held()

    def _begin_step(self, boundary: Mark | None) -> None:
        device = self.site.device
        self.step = Step(self.done + 1, self.site.governor.is_deep(self.steps_taken), self.site.machine)
        self.under_way, self.forward_seen, self._updating = False, False, None
        # What we do between two steps is not the wait for data.
        self.timeline = Timeline(device, device.mark(), DATA) if boundary is None else Timeline(device, boundary, OTHER)

    def _follow_device(self) -> None:
        """A model may be moved between being watched and its first step."""
        device = self.site.machine.device(self.site.layout.device())
        if device is not self.site.device:
            self.site.device, self.timeline = device, Timeline(device, device.mark(), OTHER)
            self.timeline.whole = False
            self.site.facts.set("hardware", describe_hardware(device, self.site.layout.world_size))

    def _between_phases(self) -> None:
        self.timeline.enter(OTHER if self._updating is None else OPTIMIZER)

    def _rest(self) -> None:
        if self._attached:
            self._attached = False
            self.tracer.rest()
            self._roster.rest()

    def _emit_timed(self, event: str, *args: Any) -> None:
        """For the events on which a deep step gives an accelerator real work, whose time is part of our cost."""
        step, device = self.step, self.site.device
        start = step.mark(device) if step.deep and device.runs_ahead else None
        self._roster.emit(event, step, *args)
        if start is not None:
            step.device_cost.append(Span(device, start, step.mark(device)))
