"""The loss scale of fp16 training, and the updates that the scaler skips."""

from __future__ import annotations

from ..core.rank_metrics import RankMetrics
from ..instrument.step import Cadence, Step, number
from .base import Probe


class LossScale(Probe):
    """Runs on every step of a job that scales its loss."""

    name = "loss scale"
    keys = ("train/loss_scale", "train/skipped")

    def gradients_ready(self, step: Step) -> None:
        if (scale := self.context.layout.loss_scale()) is not None:
            step.report("train/loss_scale", scale)

    def step_end(self, step: Step) -> None:
        layout = self.context.layout
        self.cadence = Cadence.EVERY_STEP if layout.scales_loss else Cadence.DEEP
        overflows = [step.read_later(flag) for flag in layout.overflows()]

        def finish(metrics: RankMetrics) -> None:
            metrics.scalars["train/skipped"] = float(any(map(number, overflows)))

        if overflows:
            self.when_readable(step, finish)
