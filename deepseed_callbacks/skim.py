"""Follows light steps: their loss, their time and wait for data, their samples and their tokens."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor

from .hooks import Attachment
from .light import LightStep
from .options import Options
from .probes.base import Outcome
from .probes.finite import Finite
from .probes.finite_light import Finding, LightWatch
from .probes.loss import Loss, Parts
from .probes.phases import FORWARD, IDLE, OTHER, SAMPLED_KEYS, UNSEEN, UNSPLIT
from .probes.throughput import Throughput
from .sharding.layout import Layout
from .step import Amount, Step, number

if TYPE_CHECKING:
    from .cycle import Cycle

_LONGEST_STRETCH_S = 2.0  # so that the governor soon hears of steps that have become longer
_SEND_EVERY_S = 0.1
_NOTHING = Outcome()
_UNWATCHED: Finding = {"phase": "loss", "unwatched": True}
_SAMPLED = "Steps are short, so to stay within the budget only some are split into phases."


class Skim:
    """Stands in for the `Cycle` during a stretch of light steps, and is written flat: each call costs microseconds.

    The stretch shares one `Timeline`, and one `Step`, which brings its tensors and marks from a device in one copy.
    """

    def __init__(self, cycle: Cycle) -> None:
        self._cycle, self._site, probes = cycle, cycle.site, cycle.site.probes
        self._sound = {Loss, Throughput, Finite} <= probes.keys()
        if self._sound:
            self._loss, self._throughput = cast(Loss, probes[Loss]), cast(Throughput, probes[Throughput])
            self._finite = cast(Finite, probes[Finite])
        self._watch: LightWatch | None = None
        self._clock = self._site.machine.clock
        self._outlet = cycle.delivery.outlet
        self._parts: Parts = []
        self._unweighed = self._explained = False
        self.follows_forward = False  # whether the end of a forward is of any use
        self.terse = False  # whether this stretch has no wait for data, and nothing to do after a forward
        self.spare_hooks: set[Attachment] = set()  # of no use then, and seen to run outside any compiled region

    @staticmethod
    def suits(layout: Layout, options: Options) -> bool:
        """Ranks would have to agree on which steps are light, and an engine keeps its loss scale its own way.

        An ``on_alert`` that acts must hear of a bad gradient before a checkpoint saves what it has done.
        """
        return layout.world_size == 1 and type(layout) is Layout and options.on_alert == "warn"

    def begin(self, last: int) -> bool:
        """Start a stretch that lasts until step ``last`` at most, if no probe stands in the way."""
        site, now = self._site, self._clock()
        if not self._sound or site.insistent or not self._loss.was_given:  # only a loss shows harm on a light step
            return False
        self._first, self._last = self._cycle.done, last
        self._ends_at = now + min(_LONGEST_STRETCH_S, site.next_reading_s)
        self._ended_at, self._send_at = now, now + _SEND_EVERY_S
        self._timed, self._timed_s = 0, 0.0  # the steps without a pause, on the host's clock
        self._finite.lighten()
        self._watch = self._finite.light if site.governor.watches else None
        if self._watch is None:
            self._finite.light.rest()
        else:
            self._watch.begin()
        self._weighs = self._loss.has_weighed
        self.follows_forward = self._watch is not None or self._weighs
        self._scaled = site.layout.scaler is not None
        self._hooks_s = 2 * site.dispatch_s  # for the two that do too little to time it
        self._at_hand, site.governor.device_overlaps = site.device.at_hand, site.device.runs_ahead
        self.terse = not (self.follows_forward or self._throughput.has_tokens or self._scaled)
        for hook in self.spare_hooks if self.terse else ():
            hook.pause()
        if not self._explained:
            self._explained = True
            site.facts.explain(SAMPLED_KEYS, _SAMPLED)
            self._outlet.relax()
        return True

    def forward_begin(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        cycle = self._cycle
        cycle.under_way = cycle.forward_seen = True
        if self.terse:
            cycle.timeline.phase = UNSEEN
            self._throughput.forward_begin(cycle.step, cycle.batches.read(args, kwargs))
            return
        if cycle.timeline.phase == IDLE:
            cycle.timeline.whole = False
        cycle.timeline.enter(FORWARD)
        if self._scaled and (scale := self._site.layout.loss_scale()) is not None:
            cycle.step.report("train/loss_scale", scale)
        batch = None if self._weighs else cycle.batches.plain_text(args, kwargs)
        self._site.batch = batch = batch or cycle.batches.read(args, kwargs)
        self._throughput.forward_begin(cycle.step, batch)
        if batch.positions > cycle.settings.positions:
            cycle.settings.forward(first_step=False)
        if self._weighs:
            self._loss.forward_begin(cycle.step, batch)
        if self._watch is not None:
            self._watch.forward_begin()

    def glance(self, args: Sequence[Any]) -> bool:
        """`forward_begin` for a terse step whose first input is a plain batch, or else False. It needs no guard."""
        if not args or type(first := args[0]) is not Tensor:
            return False
        try:
            self._throughput.micro.setdefault("samples", [first.shape[0]])
        except (IndexError, RuntimeError):  # a scalar, or nested
            return False
        cycle = self._cycle
        cycle.under_way = cycle.forward_seen = True
        cycle.timeline.phase = cycle.pulse.phase = UNSEEN
        cycle.pulse.at = self._clock()
        return True

    def forward_end(self, output: Any) -> None:
        if self._cycle.timeline.phase == FORWARD:
            self._cycle.timeline.phase = UNSPLIT
        if self._weighs:
            self._loss.forward_end(self._cycle.step, output)
        self._site.batch = None
        if self._watch is not None:
            self._watch.forward_end(output)

    def micro_end(self, outcome: Outcome) -> None:
        if self._site.guard.attempt("following a light step", self._take, self._cycle.step, outcome):
            self._sound, self._last = False, 0  # on ordinary steps, the probe at fault can be turned off alone

    def _take(self, step: Step, outcome: Outcome) -> None:
        if self._site.batch is not None:  # the forward's end was missed
            self.forward_end(None)
        self._throughput.micro_end(step, outcome)
        if self._weighs:
            self._loss.micro_end(step, outcome)
        elif outcome.loss is not None:
            self._unweighed |= bool(self._parts) and not outcome.loss_is_share
            self._parts.append((step.keep_number(outcome.loss), None))

    def only_micro_batch(self, loss: Any) -> None:
        """`micro_end` and `step_end` at once, for the commonest step: one micro-batch, which counts for itself."""
        if self._weighs or not self._at_hand or self._site.batch is not None or (value := _finite_number(loss)) is None:
            self._cycle.micro_end(Outcome(loss), last=True)
            self.step_end()
            return
        self._throughput.micro_end(self._cycle.step, _NOTHING)
        self.step_end(value)

    def tick(self, loss: Any) -> bool:
        """`only_micro_batch` for a terse step with nothing unusual in it, or else False. It needs no guard."""
        now, cycle, outlet = self._clock(), self._cycle, self._outlet
        step, pulse, took_s, counts = cycle.step, cycle.pulse, now - self._ended_at, self._throughput.micro
        if step.number >= self._last or now >= self._ends_at or step.reported or outlet.alarming:
            return False
        if not (self._at_hand and cycle.timeline.whole) or cycle.timeline.was_idle or "tokens" in counts:
            return False
        value, samples = _finite_number(loss), counts["samples"][0] if counts else None
        if value is None or not outlet.offer((step.number, time.time(), now, value, took_s, samples)):
            return False
        counts.clear()
        self._ended_at, self._timed_s, self._timed = now, self._timed_s + took_s, self._timed + 1
        if outlet.follows_steps:
            outlet.at_light_step_end(step.number)
        cycle.done = pulse.done = step.number
        cycle.under_way = cycle.forward_seen = False
        step.number += 1
        pulse.at = self._clock()
        self._site.cost_s += pulse.at - now + self._hooks_s
        return True

    def step_end(self, only_loss: float | None = None) -> None:
        cycle = self._cycle
        step, timeline, now = cycle.step, cycle.timeline, self._clock()
        cycle.done = cycle.pulse.done = done = step.number
        if timeline.whole and not timeline.was_idle:
            self._timed_s, self._timed = self._timed_s + now - self._ended_at, self._timed + 1
        if self.terse:
            marks = timeline.lap_unseen(step, self._ended_at if self._at_hand else timeline.start)  # ticks make no mark
        else:
            marks = timeline.lap(step, cycle.forward_seen, cycle.gap)
        self._ended_at, cycle.under_way, cycle.forward_seen = now, False, False
        try:
            counts = self._throughput.take()
            finding = _UNWATCHED if self._watch is None else self._watch.step_end(step)
            plain = marks and self._at_hand and not (self._scaled or self._unweighed or step.awaits_device)
            if plain and self._parts and math.isfinite(total := sum(number(share) for share, _ in self._parts)):
                only_loss, self._parts = total, []
            if plain and only_loss is not None:
                reported = step.take_reported() if step.reported else None
                light = tuple.__new__(LightStep, (done, time.time(), now, marks, only_loss, counts, reported, None))
                cycle.delivery.submit_light(light)
            else:
                self._record(step, LightStep(done, time.time(), now, marks, [], counts, None, None), only_loss, finding)
        finally:
            step.number += 1
            if done >= self._last or now >= self._ends_at:
                self._end()
            elif step.finishers and now >= self._send_at:
                self._send_at = now + _SEND_EVERY_S
                self.send()
        self._site.cost_s += self._hooks_s
        if self._outlet.follows_steps:
            self._outlet.at_light_step_end(done)

    def send(self) -> None:
        """Start bringing in the ended steps that await the device. A step under way cannot be parted from them."""
        cycle = self._cycle
        if cycle.step.finishers and (cycle.closed or not cycle.under_way):
            carrier, cycle.step = cycle.step, Step(cycle.step.number, False, self._site.machine)
            carrier.take_reported()
            cycle.delivery.post(carrier)
        cycle.delivery.poll()

    def _end(self) -> None:
        cycle, site = self._cycle, self._site
        try:
            self.send()
        finally:
            terse, self.terse = self.terse, False
            for hook in self.spare_hooks if terse else ():
                hook.resume()
            cycle.end_stretch()
        self._finite.light.resume()
        steps, cost_s, self._site.cost_s = cycle.done - self._first, self._site.cost_s, 0.0
        trained_s = self._timed_s + (steps - self._timed) * site.governor.typical_s
        site.governor.observe_light(steps, cost_s, trained_s, self._watch is not None)

    def _record(
        self, step: Step, light: LightStep, only_loss: float | None, finding: Callable[[], Finding] | Finding
    ) -> None:
        site = self._site
        parts, self._parts = self._loss.take() if self._weighs else self._parts, []
        if not light.marks:
            site.facts.explain(["time/step_ms", "time/data_ms"], self._cycle.timeline.why_missing(whole=False))
        unweighed, self._unweighed = self._unweighed, False
        if unweighed:  # the job has begun to accumulate
            site.facts.explain(["train/loss"], f"The micro-batches of step {light.step} came unforeseen, unweighted.")
            self._loss.has_weighed, self._last = True, 0
        flags = [step.keep_number(flag) for flag in site.layout.overflows()]
        light = light._replace(loss=parts if only_loss is None else [(only_loss, None)], reported=step.take_reported())
        finish = partial(self._finish, light, flags, unweighed, finding)
        if step.awaits_device:
            step.finishers.append((None, finish))
            step.carries += 1
        else:
            finish(None)

    def _finish(
        self, light: LightStep, flags: list[Amount], unweighed: bool, finding: Callable[[], Finding] | Finding, _: Any
    ) -> None:
        """Once the step's slots and marks can be read."""
        device, marks, reported = self._site.device, light.marks, dict(light.reported or {})
        if flags:
            reported["train/skipped"] = float(any(map(number, flags)))
        if marks and device.runs_ahead:
            marks = [(phase, device.elapsed_ms(marks[0][1], mark) / 1000) for phase, mark in marks]
        elif not device.times_phases:
            marks = [(phase if phase == IDLE else OTHER, mark) for phase, mark in marks]
        parts, signals = cast(Parts, light.loss), None
        if not math.isfinite(sum(number(loss) for loss, _ in parts)):
            skipped = reported.get("train/skipped", "train/loss_scale" in reported)
            signals = {"skipped_non_finite" if skipped else "non_finite": finding() if callable(finding) else finding}
        elif unweighed:
            parts = []
        self._cycle.delivery.submit_light(light._replace(marks=marks, loss=parts, reported=reported, signals=signals))


def _finite_number(loss: Any) -> float | None:
    """None for a loss that needs more care."""
    if type(loss) is Tensor and loss.is_cpu:
        try:
            loss = loss.item()
        except RuntimeError:  # it has several elements, or no values
            return None
    return loss if type(loss) is float and -inf < loss < inf else None
