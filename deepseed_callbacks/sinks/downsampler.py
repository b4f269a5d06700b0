"""Fewer points for a tracker as a run gets long, without losing its spikes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

Key = TypeVar("Key")
Point = tuple[int, float, float]  # step, time, value

_SPIKE_DEVIATIONS = 8.0


class _Line:
    """One metric's state: the points of its open window that may yet be sent."""

    __slots__ = ("broken", "count", "deviation", "last", "level", "sent_at", "spike", "spike_size", "stride")

    def __init__(self, value: float) -> None:
        self.count, self.stride = 0, 1
        self.level = value if math.isfinite(value) else 0.0
        self.deviation = 0.0
        self.sent_at = -math.inf
        self.last: Point | None = None
        self.broken: Point | None = None
        self.spike: Point | None = None
        self.spike_size = 0.0


class Thinner(Generic[Key]):
    """Passes each metric's first ``2 * per_doubling`` points, then ``per_doubling`` each time their number doubles.

    From each stretch that it skips, it also passes the first non-finite value and the largest outlier.
    A point passes at least every ``longest_gap_s``, so that a slow run stays live.
    """

    def __init__(self, per_doubling: int, longest_gap_s: float) -> None:
        self._per_doubling = per_doubling
        self._longest_gap_s = longest_gap_s
        self._lines: dict[Key, _Line] = {}
        self._held: dict[Key, _Line] = {}

    def __len__(self) -> int:
        return len(self._lines)

    def __contains__(self, key: Key) -> bool:
        return key in self._lines

    def offer(self, step: int, time: float, values: Mapping[Key, float]) -> list[tuple[Key, Point]]:
        """Take one step's values, and give the points to send now. Each metric's are in step order."""
        points: list[tuple[Key, Point]] = []
        for key, line in self._due(step, time, values):
            if line.spike is None and line.broken is None and line.last is not None:
                points.append((key, line.last))
                line.last = None
            else:
                points += ((key, point) for point in self._take(line))
        return points

    def hold(self, step: int, time: float, values: Mapping[Key, float]) -> None:
        """Like `offer`, but the windows stay open until `release`."""
        self._held.update(self._due(step, time, values))

    def _due(self, step: int, time: float, values: Mapping[Key, float]) -> list[tuple[Key, _Line]]:
        due, lines, overdue = [], self._lines, time - self._longest_gap_s
        for key, value in values.items():
            line = lines.get(key) or lines.setdefault(key, _Line(value))
            line.count += 1
            line.last = (step, time, value)
            change = value - line.level
            if (distance := abs(change)) < math.inf:
                if distance > _SPIKE_DEVIATIONS * line.deviation and distance > line.spike_size:
                    line.spike, line.spike_size = line.last, distance
                line.level += 0.1 * change
                line.deviation += 0.1 * (distance - line.deviation)
            elif line.broken is None:
                line.broken = line.last
            if line.count == 2 * line.stride * self._per_doubling:
                line.stride *= 2
            if not line.count % line.stride or line.sent_at <= overdue:
                line.sent_at = time
                due.append((key, line))
        return due

    def release(self) -> Iterator[tuple[Key, Point]]:
        """Close the windows that were held open."""
        held, self._held = self._held, {}
        return ((key, point) for key, line in held.items() for point in self._take(line))

    def rest(self) -> Iterator[tuple[Key, Point]]:
        """What the open windows hold, so that every curve ends at its true last point."""
        for key, line in self._lines.items():
            for point in self._take(line):
                yield key, point

    @staticmethod
    def _take(line: _Line) -> list[Point]:
        last = line.last
        if last is None:
            return []
        earlier = [point for point in (line.spike, line.broken) if point is not None and point is not last]
        line.last, line.broken, line.spike, line.spike_size = None, None, None, 0.0
        return [*sorted(earlier), last]
