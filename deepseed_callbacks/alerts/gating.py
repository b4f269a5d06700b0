"""Attention gates and expert routers that have stopped choosing."""

from __future__ import annotations

from ..core.schema import GATE_CLOSED, GATE_OPEN, Record
from .rule import Episodes, Rule, RuleContext, SignalsByRank
from .words import some


def _also(layers: list[str]) -> str:
    return f"; likewise in {some(layers)}" if layers else ""


class GateSaturation(Rule):
    kind = "gate_saturation"
    deep_only = finite_only = True

    SHARE = 0.95

    def __init__(self, run: RuleContext) -> None:
        super().__init__(run)
        self._episodes = Episodes(2, 3)

    def examine(self, record: Record, signals: SignalsByRank) -> None:
        for key, state, effect in (
            ("gate_closed", f"closed (under {GATE_CLOSED})", "Attention there is switched off, and hardly learns."),
            ("gate_open", f"open (over {GATE_OPEN})", "The gate there does nothing, and hardly learns."),
        ):
            shares = record.layers.get(key, {})
            new = [layer for layer, share in shares.items() if self._episodes.begins(share >= self.SHARE, (key, layer))]
            if new:
                layer = max(new, key=shares.__getitem__)
                self.alert(
                    record.step,
                    f"{shares[layer]:.0%} of the attention gates in {layer} are {state}"
                    + _also([other for other in new if other != layer]),
                    f"{effect} Lower the gate's learning rate or give it weight decay, and check its input's scale.",
                    layer=layer,
                )


class ExpertCollapse(Rule):
    kind = "expert_collapse"
    deep_only = finite_only = True

    IDLE = 0.05  # of an even share
    FEW = 16  # with more experts than this, many are idle on any one subject
    LEAST_MEAN_LOAD = 8  # tokens; below it, counts are pooled over deep steps

    def __init__(self, run: RuleContext) -> None:
        super().__init__(run)
        self._episodes = Episodes(2, 3)
        self._pooled: dict[str, list[float]] = {}

    def examine(self, record: Record, signals: SignalsByRank) -> None:
        new: dict[str, tuple[int, list[float]]] = {}
        for layer, counts in record.bins.get("expert_load", {}).items():
            earlier = self._pooled.pop(layer, [0.0] * len(counts))
            load = [a + b for a, b in zip(earlier, counts, strict=False)]
            mean = sum(load) / len(load)
            if mean < self.LEAST_MEAN_LOAD:
                self._pooled[layer] = load
                continue
            idle = sum(count < self.IDLE * mean for count in load)
            if self._episodes.begins(idle >= len(load) * (0.5 if len(load) <= self.FEW else 0.75), layer):
                new[layer] = (idle, load)
        if new:
            layer = max(new, key=lambda name: new[name][0])
            idle, load = new.pop(layer)
            self.alert(
                record.step,
                f"{idle} of the {len(load)} experts in {layer} get almost no tokens, and expert "
                f"{load.index(max(load))} gets {max(load) * len(load) / sum(load):.1f} times an even share"
                + _also(list(new)),
                "Turn on or raise the load-balancing loss (output_router_logits=True and router_aux_loss_coef in "
                "transformers), or lower the router's learning rate.",
                layer=layer,
            )
