"""The first NaN or infinity."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ..core.schema import Record
from .rule import Context, Episodes, Rule, Signals

_CLEAN_STEPS = 50  # end an episode

_FORWARD = (
    "Look in that layer for a division, log, sqrt or softmax that can meet 0 or a fully masked row, or for an fp16 "
    "overflow. If it is the first layer, check the batch and the previous update."
)
_LOSS = "Check the loss function and the labels: a log of 0, a division by 0, or a batch with every label ignored."
_UNSEEN = "The layers could not be watched, as inside torch.compile. Run this step without it to get the layer."
_BACKWARD = (
    "Look there for an operation whose derivative is infinite: sqrt, norm, pow or log at 0, or a NaN behind "
    "torch.where. torch.autograd.detect_anomaly() will name it."
)
_ROUGH = " This was not a deep step, so it may have begun in the layer after; every=1 makes sure."


class NonFinite(Rule):
    kind = "non_finite"

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._episodes = Episodes(1, _CLEAN_STEPS)

    def examine(self, record: Record, signals: Signals) -> None:
        scalars = record.scalars
        healthy = math.isfinite(scalars.get("train/loss", 0.0) + scalars.get("train/grad_norm", 0.0))
        if healthy and not signals and self._episodes.at_rest:
            return
        findings = {
            rank: finding
            for rank, said in signals.items()
            if (finding := said.get("non_finite") or said.get("skipped_non_finite"))
        }
        skipped = bool(scalars.get("train/skipped", "train/loss_scale" in scalars))
        if not findings:
            if not math.isfinite(scalars.get("train/loss", 0.0)):
                losses = self.run.by_rank(record, "train/loss")
                ranks = [rank for rank, loss in losses.items() if not math.isfinite(loss)] or list(losses)
                findings = {rank: {"phase": "loss"} for rank in ranks}
            elif not skipped and not math.isfinite(scalars.get("train/grad_norm", 0.0)):
                findings = {0: {"phase": "backward"}}
            elif "train/loss" not in scalars and "time/step_ms" not in scalars:
                return
        # A skipped step has harmed nothing, so it must not use up the alert for one that does.
        if findings and self._episodes.begins(True, skipped) and not (skipped and self._episodes.is_open(False)):
            self._name(record, findings, skipped)
        elif not findings:
            self._episodes.begins(False, False)
            self._episodes.begins(False, True)

    def _order(self, finding: Mapping[str, Any]) -> tuple[int, int]:
        """Earliest first. Gradients that are bad only after averaging come last."""
        place = self.run.places.get(finding.get("layer") or "", -1)
        if finding["phase"] == "backward":
            return (2 if finding.get("own") else 3, -place)
        return (0 if finding["phase"] == "forward" else 1, place)

    def _name(self, record: Record, findings: Mapping[int, Mapping[str, Any]], skipped: bool) -> None:
        first = min(map(self._order, findings.values()))
        ranks = sorted(rank for rank, finding in findings.items() if self._order(finding) == first)
        finding = findings[ranks[0]]
        averaged = finding["phase"] == "backward" and not finding.get("own")
        rank = None if averaged or len(ranks) == self.run.world_size else ranks[0]
        where = "" if self.run.world_size == 1 or averaged else ", every rank" if rank is None else f", rank {rank}"
        layer, loss = finding.get("layer"), record.scalars.get("train/loss")
        if finding["phase"] == "forward":
            message, hint = f"first non-finite value in the output of {layer} (forward{where})", _FORWARD
        elif finding["phase"] == "loss":
            message, hint = f"the loss is {loss} (forward{where})", _UNSEEN
            if finding.get("layers_seen"):
                message, hint = f"{message}, although every layer's output is finite", _LOSS
        else:
            place = f" from the loss into {layer}" if finding.get("at_loss") else f" in {layer}" if layer else ""
            message = f"first non-finite gradient{place} (backward{where})"
            message += "" if loss is None else f", although the loss is {loss:.4g}"
            hint = _BACKWARD + (_ROUGH if finding.get("rough") and layer else "")
        if skipped:
            message += "; the loss scaler skipped the update, but a lower scale cannot mend a forward"
        self.alert(record.step, message, hint, severity="warning" if skipped else "error", layer=layer, rank=rank)
