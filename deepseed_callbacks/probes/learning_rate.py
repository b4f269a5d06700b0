"""The learning rate and the loss scale."""

from __future__ import annotations

from functools import partial

from ..core.rank_metrics import Reading
from ..instrument.step import Amount, Step, number
from .base import Probe


class Schedule(Probe):
    name = "learning rate"
    keys = ("train/lr", "train/loss_scale", "train/skipped")

    def gradients_ready(self, step: Step) -> None:
        if (scale := self.site.layout.loss_scale()) is not None:
            step.report("train/loss_scale", scale)
        self.update_begin(step, 0)  # in case the update is skipped

    def update_begin(self, step: Step, optimizer: int) -> None:
        if optimizer == 0 and (rate := self.site.layout.learning_rate()) is not None:
            step.report("train/lr", rate)

    def step_end(self, step: Step) -> None:
        if flags := self.site.layout.overflows():
            self.later(step, partial(_mark_skipped, [step.keep_number(flag) for flag in flags]))


def _mark_skipped(flags: list[Amount], reading: Reading) -> None:
    reading.scalars["train/skipped"] = float(any(map(number, flags)))
