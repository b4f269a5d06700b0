"""Each layer's gradient norm."""

from __future__ import annotations

from ..core.rank_metrics import RankMetrics
from ..instrument.context import RunContext
from ..instrument.step import Amount, Cadence, Step, number
from ..torch_utils.hooks import in_backward
from .base import Probe
from .squares import SquaredNorms


class Gradients(Probe):
    """Measures each layer's gradient norm, before clipping and without the loss scale.

    Which backward is a step's last is not always known, so the norms are taken at every `gradients_ready`. For each
    optimizer the probe reports the last reading before that optimizer's update, or the step's last reading if the
    optimizer made no update.
    """

    name = "gradient"
    keys = ("grad_norm",)
    cadence = Cadence.DEEP

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        # Both map an optimizer's index to its gradients' norms, and the loss scale to divide them by.
        self._latest: dict[int, tuple[SquaredNorms, Amount]] = {}
        self._used: dict[int, tuple[SquaredNorms, Amount]] = {}  # as they were at the optimizer's update
        self._updated_in_backward = False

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
        elif not readings or (layout.holds_whole_tensors and not any(norms for norms, _ in readings)):
            # With sharding, an empty reading is normal: this rank's shard may be empty.
            reason = reason or f"No gradient was seen at step {step.number}. One possible cause is compiled autograd."
        if reason:
            self.mark_unavailable(reason)
            return

        def finish(metrics: RankMetrics) -> None:
            for norms, divisor in readings:
                norms.add_to(metrics.squares.setdefault("gradient", {}), number(divisor))

        self.when_readable(step, finish)
