"""The learning rate and the loss scale."""

from __future__ import annotations

from functools import partial

from ..core.rank_metrics import RankMetrics
from ..instrument.step import Amount, Step, number
from .base import Probe


class LearningRate(Probe):
    name = "learning rate"
    keys = ("train/lr", "train/loss_scale", "train/skipped")

    def gradients_ready(self, step: Step) -> None:
        if (scale := self.context.layout.loss_scale()) is not None:
            step.report("train/loss_scale", scale)
        self.update_begin(step, 0)  # in case the update is skipped

    def update_begin(self, step: Step, optimizer: int) -> None:
        if optimizer == 0 and (rate := self.context.layout.learning_rate()) is not None:
            step.report("train/lr", rate)

    def step_end(self, step: Step) -> None:
        if flags := self.context.layout.overflows():
            self.when_readable(step, partial(_mark_skipped, [step.read_later(flag) for flag in flags]))


def _mark_skipped(flags: list[Amount], metrics: RankMetrics) -> None:
    metrics.scalars["train/skipped"] = float(any(map(number, flags)))
