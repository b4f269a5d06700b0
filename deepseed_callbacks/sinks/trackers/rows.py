"""From records to the rows that a tracker gets. The same records always give the same rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ...core.schema import CATALOGUE, Alert, Record, tracker_name
from ..downsampler import Point, Thinner
from .rate_limit import Allowance, Limits

ALL_LAYERS_MAX = "all_layers_max"

_MOST_LAYERS = 40  # up to here, every layer has a curve of its own
_SOME_LAYERS = 16
_MOST_KEYS = 5000


@dataclass
class Row:
    """One step's values, by their names in a tracker."""

    step: int
    time: float
    values: dict[str, float] = field(default_factory=dict)
    alerts: tuple[Alert, ...] = ()


def _largest(values: Iterable[float]) -> float:
    return max(values, key=lambda value: (math.isnan(value), math.isinf(value), value))


class Sampler:
    """Thins by the run's length, by its depth, and to ``limits`` on the records' own clock."""

    def __init__(self, layers: Sequence[str], limits: Limits) -> None:
        self._layers = layers
        self._allowance = Allowance(limits)
        self._scalars: Thinner[str] = Thinner(per_doubling=128, longest_gap_s=30)
        self._by_layer: Thinner[str] = Thinner(per_doubling=32, longest_gap_s=600)
        self._chosen: dict[str, list[str]] = {}

    def take(self, record: Record) -> list[Row]:
        """The rows to send now, in step order."""
        step, time = record.step, round(record.time, 3)  # as the run log has it
        for key, value in record.scalars.items():
            name = tracker_name(key)
            if len(self._scalars) < _MOST_KEYS or name in self._scalars or key in CATALOGUE:
                self._scalars.hold(step, time, {name: value})
        for key, values in record.layers.items():
            self._by_layer.hold(step, time, {tracker_name(key, layer): each for layer, each in self._few(key, values)})
        rows = []
        if self._allowance.is_open(time):
            rows = _as_rows([*self._scalars.release(), *self._by_layer.release()])
            self._allowance.spend(len(rows), sum(len(row.values) for row in rows))
        return [*rows, Row(step, time, alerts=record.alerts)] if record.alerts else rows

    def rest(self) -> list[Row]:
        """What is still held, so that every curve ends at its true last point."""
        return _as_rows([*self._scalars.rest(), *self._by_layer.rest()])

    def _few(self, key: str, values: Mapping[str, float]) -> Iterator[tuple[str, float]]:
        """A deep model is shown by evenly spaced layers, and by its largest value, so that no spike is missed."""
        if len(values) <= _MOST_LAYERS and key not in self._chosen:
            yield from values.items()
        elif values:
            if key not in self._chosen:
                names = [name for name in self._layers if name in values]
                self._chosen[key] = [names[at * (len(names) - 1) // (_SOME_LAYERS - 1)] for at in range(_SOME_LAYERS)]
            yield from ((name, values[name]) for name in self._chosen[key] if name in values)
            yield ALL_LAYERS_MAX, _largest(values.values())


def _as_rows(points: Iterable[tuple[str, Point]]) -> list[Row]:
    rows: dict[tuple[int, float], Row] = {}
    for name, (step, time, value) in points:
        if (step, time) not in rows:
            rows[step, time] = Row(step, time)
        rows[step, time].values[name] = value
    return [rows[at] for at in sorted(rows)]
