"""Attention gates and expert routers that have stopped choosing."""

from __future__ import annotations

from ..core.schema import GATE_CLOSED, GATE_OPEN, Record
from .rule import Episodes, Rule, RuleContext, SignalsByRank
from .words import first_few


def _likewise_in(layers: list[str]) -> str:
    return f"; likewise in {first_few(layers)}" if layers else ""


class GateSaturation(Rule):
    kind = "gate_saturation"
    deep_only = finite_only = True

    SATURATED_SHARE = 0.95

    def __init__(self, run: RuleContext) -> None:
        super().__init__(run)
        self._episodes = Episodes(2, 3)

    def examine(self, record: Record, signals: SignalsByRank) -> None:
        for key, state, effect in (
            ("gate_closed", f"closed (under {GATE_CLOSED})", "Attention there is switched off, and hardly learns."),
            ("gate_open", f"open (over {GATE_OPEN})", "The gate there does nothing, and hardly learns."),
        ):
            shares = record.layers.get(key, {})
            affected = [
                layer
                for layer, share in shares.items()
                if self._episodes.begins(share >= self.SATURATED_SHARE, (key, layer))
            ]
            if affected:
                layer = max(affected, key=shares.__getitem__)
                self.alert(
                    record.step,
                    f"{shares[layer]:.0%} of the attention gates in {layer} are {state}"
                    + _likewise_in([other for other in affected if other != layer]),
                    f"{effect} Lower the gate's learning rate or give it weight decay, and check its input's scale.",
                    layer=layer,
                )


class ExpertCollapse(Rule):
    kind = "expert_collapse"
    deep_only = finite_only = True

    IDLE_LOAD = 0.05  # of an even share
    FEW_EXPERTS = 16  # with more experts than this, many are idle on any one subject
    LEAST_MEAN_LOAD = 8  # tokens; below it, counts are pooled over deep steps

    def __init__(self, run: RuleContext) -> None:
        super().__init__(run)
        self._episodes = Episodes(2, 3)
        self._pooled: dict[str, list[float]] = {}

    def examine(self, record: Record, signals: SignalsByRank) -> None:
        affected: dict[str, tuple[int, list[float]]] = {}
        for layer, counts in record.bins.get("expert_load", {}).items():
            earlier = self._pooled.pop(layer, [0.0] * len(counts))
            load = [a + b for a, b in zip(earlier, counts, strict=False)]
            mean = sum(load) / len(load)
            if mean < self.LEAST_MEAN_LOAD:
                self._pooled[layer] = load
                continue
            idle = sum(count < self.IDLE_LOAD * mean for count in load)
            if self._episodes.begins(idle >= len(load) * (0.5 if len(load) <= self.FEW_EXPERTS else 0.75), layer):
                affected[layer] = (idle, load)
        if affected:
            layer = max(affected, key=lambda name: affected[name][0])
            idle, load = affected.pop(layer)
            self.alert(
                record.step,
                f"{idle} of the {len(load)} experts in {layer} get almost no tokens, and expert "
                f"{load.index(max(load))} gets {max(load) * len(load) / sum(load):.1f} times an even share"
                + _likewise_in(list(affected)),
                "Turn on or raise the load-balancing loss (output_router_logits=True and router_aux_loss_coef in "
                "transformers), or lower the router's learning rate.",
                layer=layer,
            )
