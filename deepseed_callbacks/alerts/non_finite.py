"""The alert for the first NaN or infinity."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ..core.schema import Record, Severity
from ..core.signals import NonFiniteOrigin
from .checks.labels import is_loss_without_labels
from .rule import Episodes, Rule, RuleContext, SignalsByRank

_CLEAN_STEPS = 50  # in a row, to end an episode

_FORWARD = (
    "Look in that layer for a division, log, sqrt or softmax that can meet 0 or a fully masked row, or for an fp16 "
    "overflow. If it is the first layer, check the batch and the previous update."
)
_LOSS = "Check the loss function and the labels: a log of 0, a division by 0, or a batch with every label ignored."
_COMPILED = "The layers could not be watched, as inside torch.compile. Run this step without it to get the layer."
_NOT_WATCHED = (
    "The layers were not watched when it appeared, as happens late in a run whose steps take under 20 ms. Pass "
    "every=1000, or any fixed interval, to watch them on every step."
)
_BACKWARD = (
    "Look there for an operation whose derivative is infinite: sqrt, norm, pow or log at 0, or a NaN behind "
    "torch.where. torch.autograd.detect_anomaly() will name it."
)
_APPROXIMATE = " This was not a deep step, so it may have begun in the layer after; every=1 makes sure."


class NonFinite(Rule):
    """Names the step, layer and rank where a non-finite value began, from the non-finite probe's signals.

    Without such a signal it falls back on the loss and the gradient norm, which give the step alone.
    """

    kind = "non_finite"

    def __init__(self, run: RuleContext) -> None:
        super().__init__(run)
        self._episodes = Episodes(1, _CLEAN_STEPS)  # keyed by whether the loss scaler skipped the update

    def examine(self, record: Record, signals: SignalsByRank) -> None:
        scalars = record.scalars
        skipped = bool(scalars.get("train/skipped", "train/loss_scale" in scalars))
        signalled = {rank: each.non_finite for rank, each in signals.items() if each.non_finite}
        if origins := signalled or self._origins_from_scalars(record, skipped):
            if is_loss_without_labels(signals):  # the weights are unharmed, and `no_labels` names the cause
                return
            # A skipped step has harmed nothing, so it must not use up the alert for one that does.
            if self._episodes.begins(True, skipped) and not (skipped and self._episodes.is_open(False)):
                self._raise(record, origins, skipped, watched=bool(signalled))
        elif not self._episodes.is_idle and ("train/loss" in scalars or "time/step_ms" in scalars):
            self._episodes.begins(False, False)
            self._episodes.begins(False, True)

    def _origins_from_scalars(self, record: Record, skipped: bool) -> dict[int, NonFiniteOrigin]:
        if not math.isfinite(record.scalars.get("train/loss", 0.0)):
            losses = self.run.by_rank(record, "train/loss")
            ranks = [rank for rank, loss in losses.items() if not math.isfinite(loss)] or list(losses)
            return dict.fromkeys(ranks, NonFiniteOrigin("loss"))
        if not skipped and not math.isfinite(record.scalars.get("train/grad_norm", 0.0)):
            return {0: NonFiniteOrigin("backward")}
        return {}

    def _order(self, origin: NonFiniteOrigin) -> tuple[int, int]:
        """A sort key that puts the earliest origin first. Gradients that are bad only after averaging come last."""
        index = self.run.layer_indices.get(origin.layer or "", -1)
        if origin.phase == "backward":
            return (2 if origin.on_this_rank else 3, -index)
        return (1 if origin.phase == "loss" else 0, index)

    def _raise(self, record: Record, origins: Mapping[int, NonFiniteOrigin], skipped: bool, watched: bool) -> None:
        first = min(map(self._order, origins.values()))
        ranks = sorted(rank for rank, origin in origins.items() if self._order(origin) == first)
        origin = origins[ranks[0]]
        averaged = origin.phase == "backward" and not origin.on_this_rank
        rank = None if averaged or len(ranks) == self.run.world_size else ranks[0]
        where = "" if self.run.world_size == 1 or averaged else ", every rank" if rank is None else f", rank {rank}"
        message, hint = _describe(origin, where, record.scalars.get("train/loss"))
        if not watched and self.run.world_size == 1:
            hint = _NOT_WATCHED
        if skipped:
            message += "; the loss scaler skipped the update, but a lower scale cannot fix a NaN in the forward pass"
        severity: Severity = "warning" if skipped else "error"
        self.alert(record.step, message, hint, severity=severity, layer=origin.layer, rank=rank)


def _describe(origin: NonFiniteOrigin, where: str, loss: float | None) -> tuple[str, str]:
    """The alert's message and hint. ``where`` names the rank."""
    layer = origin.layer
    if origin.phase == "weights":
        return "the weights were already not finite when this step began", _NOT_WATCHED
    if origin.phase == "forward":
        return f"first non-finite value in the output of {layer} (forward{where})", _FORWARD
    if origin.phase == "loss":
        message = f"the loss is {loss} (forward{where})"
        return (
            (f"{message}, although every layer's output is finite", _LOSS)
            if origin.outputs_finite
            else (message, _COMPILED)
        )
    place = f" from the loss into {layer}" if origin.from_loss else f" in {layer}" if layer else ""
    message = f"first non-finite gradient{place} (backward{where})"
    message += "" if loss is None else f", although the loss is {loss:.4g}"
    return message, _BACKWARD + (_APPROXIMATE if origin.approximate and layer else "")
