"""Trainable parameters that get no gradient."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import compress
from typing import Any

from torch import Tensor

from ..core.rank_metrics import RankMetrics
from ..core.signals import ParametersWithoutGradient
from ..instrument.context import RunContext
from ..instrument.graph import LayerCall
from ..instrument.step import Cadence, Step
from ..sharding.layout import Layout
from .base import Probe
from .squares import Squares

_EXPERTS = re.compile(r".*?experts?(?![a-z])", re.IGNORECASE)
_MOST_NAMES = 4  # for each layer, in a signal

# Steps in a row before it counts. Layers are dropped at random, and zero-initialised branches take a while to open.
_CUT_OFF, _ZERO_OR_LAPSED, _NEVER_CALLED, _NO_LONGER_CALLED = 5, 10, 20, 50


@dataclass(slots=True)
class _Suspect:
    layer: str
    since: int
    patience: int
    zero: bool
    steps: int = 0


@dataclass(slots=True)
class _Look:
    """One optimizer's parameters, as it was about to use their gradients."""

    layers: dict[str, str]  # parameter → layer
    squares: Squares


class MissingGradients(Probe):
    """Looks at every parameter on deep steps, and then at the suspects on every step until they are cleared or named.

    Deep steps alone would mislead, since they fall on powers of two and a model may use its heads in turn.
    """

    name = "missing gradient"
    keys = ("no_gradient",)
    cadence = Cadence.DEEP

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._suspects: dict[str, _Suspect] = {}
        self._fed: set[str] = set()  # have had a gradient
        self._ran: set[str] = set()
        self._reported = False
        self._gradients_ready = False  # in this step
        self._looks: dict[int, _Look] = {}  # by optimizer

    def layer_end(self, step: Step, call: LayerCall, output: Any) -> None:
        self._ran.add(call.layer.name)

    def gradients_ready(self, step: Step) -> None:
        self._gradients_ready = True

    def update_begin(self, step: Step, optimizer: int) -> None:
        if not self._gradients_ready:
            return
        layout = self.context.layout
        gradients = layout.gradients(optimizer)
        if not gradients and type(layout) is not Layout:
            return  # an engine may keep them where they cannot be read
        weights = layout.weights(optimizer)
        layers = dict(compress(zip(weights.names, weights.layers, strict=True), map(Tensor.numel, weights.tensors)))
        layers.pop("", None)  # those outside the model
        if not step.deep:
            layers = {name: layers[name] for name in self._suspects if name in layers}
        squares = Squares.of(gradients.where([name in layers for name in gradients.names]))
        self._looks[optimizer] = _Look(layers, squares)

    def step_end(self, step: Step) -> None:
        looks, ran = list(self._looks.values()), self._ran
        self._looks, self._ran, self._gradients_ready = {}, set(), False
        for look in looks:
            look.squares.copy_to_host(step)

        def finish(metrics: RankMetrics) -> None:
            if metrics.scalars.get("train/skipped"):
                return
            layers: dict[str, str] = {}
            squares: dict[str, float] = {}
            for look in looks:
                layers.update(look.layers)
                look.squares.add_to(squares, by_name=True)
            self._update(metrics, layers, squares, ran if step.deep else None)

        if looks:
            self.when_complete(step, finish)

    def _update(
        self, metrics: RankMetrics, layers: dict[str, str], squares: dict[str, float], ran: set[str] | None
    ) -> None:
        fed = {name for name, square in squares.items() if square != 0}
        cleared = fed | _excused(layers.keys() - fed, fed, squares)
        if ran is not None:
            for name in self._suspects.keys() - layers.keys():  # frozen since
                del self._suspects[name]
            for name in layers.keys() - cleared - self._suspects.keys():
                zero = name in squares
                patience = self._patience(name, zero, called=layers[name] in ran)
                self._suspects[name] = _Suspect(layers[name], metrics.step, patience, zero)
        self._fed |= fed
        moving = metrics.scalars.get("train/lr") != 0  # a zero-initialised branch opens only once weights move
        ripe = False
        for name, suspect in list(self._suspects.items()):
            if name in cleared:
                del self._suspects[name]
            elif name in layers and (moving or not suspect.zero):
                suspect.steps += 1
                ripe |= suspect.steps == suspect.patience
        undecided = any(suspect.steps < suspect.patience for suspect in self._suspects.values())
        self.cadence = Cadence.EVERY_STEP if undecided else Cadence.DEEP
        if ripe or (ran is not None and self._reported):
            report = self._report()
            metrics.signals.missing_gradients, self._reported = report, bool(report)

    def _patience(self, name: str, zero: bool, called: bool) -> int:
        if zero or called:
            return _ZERO_OR_LAPSED if zero or name in self._fed else _CUT_OFF
        return _NO_LONGER_CALLED if name in self._fed else _NEVER_CALLED

    def _report(self) -> dict[str, ParametersWithoutGradient]:
        by_layer: dict[str, list[str]] = {}
        for name, suspect in sorted(self._suspects.items()):
            if suspect.steps >= suspect.patience:
                by_layer.setdefault(suspect.layer, []).append(name)
        return {
            layer: ParametersWithoutGradient(
                names[:_MOST_NAMES], len(names), self._suspects[names[0]].since, self._suspects[names[0]].zero
            )
            for layer, names in by_layer.items()
        }


def _excused(starved: set[str], fed: set[str], squares: dict[str, float]) -> set[str]:
    """Idle experts beside busy ones, and biases whose gradient is zero by design: a key's, or one before a norm."""
    if not starved:
        return set()
    busy = {match[0] for name in fed if (match := _EXPERTS.match(name))}
    idle = {name for name in starved if (match := _EXPERTS.match(name)) and match[0] in busy}
    return idle | {name for name in starved if name in squares and name.endswith("bias")}
