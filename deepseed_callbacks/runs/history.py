"""A run's values in memory, stored by column so that long runs stay small."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.schema import Alert
from .failures import Failure
from .series import Floats, Series, Steps
from .shelf import Shelved

__all__ = ["DAMAGE", "Bins", "Floats", "Grid", "History", "Series", "Steps"]

DAMAGE = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)  # what a bad line raises


@cache
def _rank_numbers(count: int) -> range:
    return range(count)  # one object for all rows, since `Grid.arrays` tells labels apart by identity


def _row(labels: Sequence[Hashable], cells: Sequence[Any]) -> Floats:
    row = np.array(cells, dtype=np.float64)
    if row.shape != (len(labels),):
        raise ValueError("a row does not match the header's layers")
    return row


def _narrowed(row: Floats) -> NDArray[np.floating]:
    """In single precision, unless that would turn a value into zero or infinity."""
    sizes = np.abs(row)
    return row if ((sizes > 1e38) | ((sizes < 1e-37) & (sizes > 0))).any() else row.astype(np.float32)


def _bin_rows(layers: Sequence[str], rows: Sequence[Any]) -> dict[str, Floats]:
    return {name: _row(row, row) for name, row in zip(layers, rows, strict=True) if row is not None}


class Grid:
    """One metric over time and over labels, which are layers or ranks."""

    def __init__(self, compact: bool = False) -> None:
        self._compact = compact
        self._rows: dict[int, tuple[Sequence[Hashable], NDArray[np.floating]]] = {}
        self._shelved: dict[int, tuple[Sequence[str] | None, Shelved]] = {}  # newer than a row at the same step
        self._key = ""
        self._measured_nan: dict[int, list[Hashable]] = {}

    def __len__(self) -> int:
        return len(self._rows.keys() | self._shelved.keys())

    @property
    def measured_nan(self) -> dict[int, list[Hashable]]:
        """In a row NaN stands for absent, so the cells where NaN was measured are listed apart, by step."""
        self._fetch()
        return self._measured_nan

    def put(self, step: int, labels: Sequence[Hashable], cells: Sequence[float | str | None]) -> None:
        row = _row(labels, cells)
        self._rows[step] = (labels, _narrowed(row) if self._compact else row)
        self._shelved.pop(step, None)
        self._measured_nan.pop(step, None)
        if np.isnan(row).any() and "nan" in cells:
            self._measured_nan[step] = [label for label, cell in zip(labels, cells, strict=True) if cell == "nan"]

    def shelve(self, step: int, key: str, place: tuple[Sequence[str] | None, Shelved]) -> None:
        """Note a row's layers, or None for ranks, and where it lies."""
        self._key, self._shelved[step] = key, place

    def cut(self, first_step: int) -> None:
        self._rows = {step: row for step, row in self._rows.items() if step < first_step}
        self._shelved = {step: row for step, row in self._shelved.items() if step < first_step}
        self._measured_nan = {step: row for step, row in self._measured_nan.items() if step < first_step}

    def _fetch(self) -> None:
        if not self._shelved:
            return
        for step, (layers, shelved) in list(self._shelved.items()):
            try:
                cells = shelved.read(self._key)
                self.put(step, _rank_numbers(len(cells)) if layers is None else layers, cells)
            except DAMAGE:
                shelved.report_damage()
        self._shelved = {}  # an emptied dict keeps its size

    def arrays(self) -> tuple[Steps, list[Hashable], Floats]:
        """Steps, the labels that have any value, and a step × label matrix with NaN where a value is absent."""
        self._fetch()
        steps = sorted(self._rows)
        columns: dict[Hashable, int] = {}
        places: dict[int, list[int]] = {}
        for labels, _ in map(self._rows.__getitem__, steps):
            if id(labels) not in places:
                places[id(labels)] = [columns.setdefault(label, len(columns)) for label in labels]
        indexers = {key: np.array(place, dtype=np.intp) for key, place in places.items()}
        matrix = np.full((len(steps), len(columns)), np.nan)
        start = 0
        for labels_id, alike in groupby(map(self._rows.__getitem__, steps), key=lambda row: id(row[0])):
            rows = [cells for _, cells in alike]
            matrix[start : start + len(rows), indexers[labels_id]] = rows
            start += len(rows)
        used = ~np.isnan(matrix).all(axis=0)
        used[[columns[label] for row in self.measured_nan.values() for label in row]] = True
        return (
            np.array(steps, dtype=np.int64),
            [label for label, at in columns.items() if used[at]],
            matrix if used.all() else matrix[:, used],
        )


class Bins(Mapping[int, Mapping[str, Floats]]):
    """One binned metric: step → layer → bins. A step that is on disk is read each time, and never kept."""

    def __init__(self) -> None:
        self._rows: dict[int, dict[str, Floats] | tuple[str, Sequence[str], Shelved]] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[int]:
        return iter(self._rows)

    def __getitem__(self, step: int) -> Mapping[str, Floats]:
        row = self._rows[step]
        if isinstance(row, dict):
            return row
        key, layers, shelved = row
        try:
            return _bin_rows(layers, shelved.read(key))
        except DAMAGE:
            shelved.report_damage()
            self._rows[step] = {}
            return {}

    def put(self, step: int, row: dict[str, Floats] | tuple[str, Sequence[str], Shelved]) -> None:
        self._rows[step] = row

    def cut(self, first_step: int) -> None:
        self._rows = {step: row for step, row in self._rows.items() if step < first_step}


class History:
    """Everything read so far from one run's segments.

    A ``compact`` one keeps seven digits of per-layer and per-rank values, in half the room. Charts show five.
    """

    def __init__(self, compact: bool = False) -> None:
        self.meta: dict[str, Any] = {"unavailable": {}}
        self.times = Series()  # when each step's last record was made
        self.scalars: dict[str, Series] = defaultdict(Series)
        self.layers: dict[str, Grid] = defaultdict(partial(Grid, compact))
        self.ranks: dict[str, Grid] = defaultdict(partial(Grid, compact))
        self.bins: dict[str, Bins] = defaultdict(Bins)
        self.alerts: list[Alert] = []
        self.failures: list[Failure] = []  # of ranks other than 0, in this start of the job or an earlier one
        self._layer_names: Sequence[str] = ()

    def start_segment(self, first_step: int, meta: Mapping[str, Any]) -> None:
        """A segment replaces whatever older ones hold from its first step on."""
        self.times.cut(first_step)
        tables: list[dict[str, Any]] = [self.scalars, self.layers, self.ranks, self.bins]
        for table in tables:
            for key, column in list(table.items()):
                column.cut(first_step)
                if not len(column):
                    del table[key]
        self.alerts = [alert for alert in self.alerts if alert.step < first_step]
        self.meta.update(meta)
        self._layer_names = tuple(meta.get("layers", ()))

    def add(self, entry: Mapping[str, Any]) -> None:
        """Take one line of a segment after its header. A malformed one raises before any of it is kept."""
        if "step" not in entry:
            self.meta.update(entry["meta"])
            return
        step, time = int(entry["step"]), float(entry["time"])
        if not 0 <= step < 2**63:
            raise ValueError("the step is out of range")
        scalars = [(key, float(value)) for key, value in entry["scalars"].items()]
        if len(entry) > 3:
            self._add_details(step, entry)
        self.times.append(step, time)
        for key, value in scalars:
            self.scalars[key].append(step, value)

    def shelve(self, step: int, section: str, keys: Sequence[str], shelved: Shelved) -> None:
        """Take one section of a record, "layers", "bins" or "ranks", without reading it."""
        if section == "bins":
            for key in keys:
                self.bins[key].put(step, (key, self._layer_names, shelved))
            return
        grids, place = (
            (self.ranks, (None, shelved)) if section == "ranks" else (self.layers, (self._layer_names, shelved))
        )
        for key in keys:
            grids[key].shelve(step, key, place)

    def _add_details(self, step: int, entry: Mapping[str, Any]) -> None:
        alerts = [_alert(alert) for alert in entry.get("alerts", ())]
        bins = {key: _bin_rows(self._layer_names, rows) for key, rows in entry.get("bins", {}).items()}
        rows: list[tuple[dict[str, Grid], str, Sequence[Hashable], Any]] = [
            *((self.layers, key, self._layer_names, cells) for key, cells in entry.get("layers", {}).items()),
            *((self.ranks, key, _rank_numbers(len(cells)), cells) for key, cells in entry.get("ranks", {}).items()),
        ]
        for _, _, labels, cells in rows:
            _row(labels, cells)
        for grids, key, labels, cells in rows:
            grids[key].put(step, labels, cells)
        for key, row in bins.items():
            self.bins[key].put(step, row)
        self.alerts += alerts


def _alert(fields: Mapping[str, Any]) -> Alert:
    alert = Alert(**fields)
    words = (alert.kind, alert.severity, alert.message, alert.hint, alert.layer or "")
    if not (all(isinstance(word, str) for word in words) and isinstance(alert.step, int)):
        raise TypeError("an alert's field has the wrong type")
    return alert
