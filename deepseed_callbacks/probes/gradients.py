"""Each layer's gradient norm."""

from __future__ import annotations

from ..core.rank_metrics import RankMetrics
from ..instrument.context import RunContext
from ..instrument.step import Amount, Cadence, Step, number
from ..torch_utils.hooks import in_backward
from .base import Probe
from .squares import SquaredNorms


class Gradients(Probe):
    """Reads after every backward that may be the last, and keeps what each optimizer then used."""

    name = "gradient"
    keys = ("grad_norm",)
    cadence = Cadence.DEEP

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._latest: dict[int, tuple[SquaredNorms, Amount]] = {}
        self._used: dict[int, tuple[SquaredNorms, Amount]] = {}
        self._updated_in_backward = False  # whether an update came before its backward's end

    def gradients_ready(self, step: Step) -> None:
        layout = self.context.layout
        scale = layout.loss_scale()
        divisor = 1.0 if scale is None else step.read_later(scale)
        self._latest = {}
        for index in range(len(layout.optimizers)):
            self._latest[index] = (SquaredNorms.of(layout.gradients(index)), divisor)

    def update_end(self, step: Step, optimizer: int) -> None:
        self._updated_in_backward |= in_backward()
        if optimizer in self._latest:
            norms, divisor = self._latest[optimizer]
            self._used[optimizer] = (norms, self.context.layout.scale_divided_by() or divisor)

    def step_end(self, step: Step) -> None:
        readings = [(norms.copy_to_host(step), divisor) for norms, divisor in (self._latest | self._used).values()]
        updated_in_backward = self._updated_in_backward
        self._latest, self._used, self._updated_in_backward = {}, {}, False
        layout = self.context.layout
        reason = layout.why_unreadable
        if step.scale_unknown:
            reason = f"The gradients of step {step.number} were scaled. Pass scaler= to watch()."
        elif updated_in_backward:
            reason = "The optimizer steps inside backward, so the gradients are used before they can be read."
        elif not readings or (
            layout.holds_whole_tensors and not any(norms for norms, _ in readings)
        ):  # a shard may be empty
            reason = reason or f"No gradient was seen at step {step.number}."
        if reason:
            self.mark_unavailable(reason)
            return

        def finish(metrics: RankMetrics) -> None:
            for norms, divisor in readings:
                norms.add_to(metrics.squares.setdefault("gradient", {}), number(divisor))

        self.when_readable(step, finish)
