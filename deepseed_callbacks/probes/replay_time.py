"""The time that activation checkpointing costs."""

from __future__ import annotations

from typing import Any

from ..core.rank_metrics import RankMetrics
from ..instrument.context import RunContext
from ..instrument.graph import LayerCall
from ..instrument.step import Cadence, Step
from .base import Probe


class ReplayTime(Probe):
    """Signals how long the layers' forwards take when backward runs them again, for the advice on checkpointing.

    Newer versions of transformers checkpoint inside a layer's forward, where a replay runs no hook. The layer's first
    forward then stands for its replay.
    """

    name = "replay time"
    keys = ("advice.checkpointing",)
    reads_times = True
    cadence = Cadence.DEEP
    every_rank = False

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._replays: list[LayerCall] = []
        self._checkpointed: list[LayerCall] = []  # first forwards

    def layer_end(self, step: Step, call: LayerCall, output: Any) -> None:
        if not call.device.times_phases:
            return
        if call.replay:
            self._replays.append(call)
        elif call.grad_enabled and getattr(call.layer.module, "gradient_checkpointing", None) is True:
            self._checkpointed.append(call)

    def step_end(self, step: Step) -> None:
        replays, self._replays, self._checkpointed = self._replays or self._checkpointed, [], []

        def finish(metrics: RankMetrics) -> None:
            metrics.signals.replay_ms = sum(call.device.elapsed_ms(call.start, call.end) for call in replays)

        if replays:
            self.when_readable(step, finish)
