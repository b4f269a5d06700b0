"""Downsamples metrics as they arrive, more strongly the longer a run gets, without losing spikes or NaNs.

`runs.downsample` does a different job: it reduces a finished array to a fixed number of points for a chart.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

Key = TypeVar("Key")
Point = tuple[int, float, float]  # step, time, value

_SPIKE_DEVIATIONS = 8.0  # a spike is this many mean absolute deviations from the moving average
_SMOOTHING = 0.1  # the weight of a new value in both moving averages, which so span about ten points


class _Series:
    """One metric's running statistics, and the candidate points of its window (the points since the last one sent)."""

    __slots__ = ("count", "deviation", "last", "level", "non_finite", "sent_at", "spike", "spike_size", "stride")

    def __init__(self, value: float) -> None:
        self.count, self.stride = 0, 1
        self.level = value if math.isfinite(value) else 0.0  # moving average of the values
        self.deviation = 0.0  # moving average of their distance from `level`
        self.sent_at = -math.inf
        self.last: Point | None = None
        self.non_finite: Point | None = None
        self.spike: Point | None = None
        self.spike_size = 0.0


class Downsampler(Generic[Key]):
    """Keeps each metric's first ``2 * per_doubling`` points, then ``per_doubling`` each time the count doubles.

    From each window of skipped points, the first non-finite value and the largest outlier are kept too. A point is kept
    at least every ``max_gap_s``, so that the curves of a slow run keep updating.
    """

    def __init__(self, per_doubling: int, max_gap_s: float) -> None:
        self._per_doubling = per_doubling
        self._max_gap_s = max_gap_s
        self._series: dict[Key, _Series] = {}
        self._pending: dict[Key, _Series] = {}

    def __len__(self) -> int:
        return len(self._series)

    def __contains__(self, key: Key) -> bool:
        return key in self._series

    def offer(self, step: int, time: float, values: Mapping[Key, float]) -> list[tuple[Key, Point]]:
        """Add one step's values, and return the points to send now. Each metric's points are in step order."""
        points: list[tuple[Key, Point]] = []
        for key, series in self._update(step, time, values):
            if series.spike is None and series.non_finite is None and series.last is not None:
                points.append((key, series.last))
                series.last = None
            else:
                points += ((key, point) for point in self._close_window(series))
        return points

    def add(self, step: int, time: float, values: Mapping[Key, float]) -> None:
        """Like `offer`, for a caller that may not be able to send yet. Windows keep growing until `take_due`."""
        self._pending.update(self._update(step, time, values))

    def _update(self, step: int, time: float, values: Mapping[Key, float]) -> list[tuple[Key, _Series]]:
        """Update each metric's statistics and candidate points, and return the metrics that are due to be sent."""
        due, all_series, overdue = [], self._series, time - self._max_gap_s
        for key, value in values.items():
            series = all_series.get(key) or all_series.setdefault(key, _Series(value))
            series.count += 1
            series.last = (step, time, value)
            change = value - series.level
            if (distance := abs(change)) < math.inf:
                if distance > _SPIKE_DEVIATIONS * series.deviation and distance > series.spike_size:
                    series.spike, series.spike_size = series.last, distance
                series.level += _SMOOTHING * change
                series.deviation += _SMOOTHING * (distance - series.deviation)
            elif series.non_finite is None:
                series.non_finite = series.last
            if series.count == 2 * series.stride * self._per_doubling:
                series.stride *= 2
            if not series.count % series.stride or series.sent_at <= overdue:
                series.sent_at = time
                due.append((key, series))
        return due

    def take_due(self) -> Iterator[tuple[Key, Point]]:
        """Close the windows that became due in `add`, and yield their points."""
        pending, self._pending = self._pending, {}
        return ((key, point) for key, series in pending.items() for point in self._close_window(series))

    def take_remaining(self) -> Iterator[tuple[Key, Point]]:
        """Close every window and yield its points, so that each curve ends at its true last point."""
        for key, series in self._series.items():
            for point in self._close_window(series):
                yield key, point

    @staticmethod
    def _close_window(series: _Series) -> list[Point]:
        last = series.last
        if last is None:
            return []
        earlier = [point for point in (series.spike, series.non_finite) if point is not None and point is not last]
        series.last, series.non_finite, series.spike, series.spike_size = None, None, None, 0.0
        return [*sorted(earlier), last]
