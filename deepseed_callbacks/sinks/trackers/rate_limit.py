"""How much may be sent, and when to try again. Time is passed in."""

from __future__ import annotations

from dataclasses import dataclass

_FIRST_RETRY_S = 1.0
_LONGEST_RETRY_S = 60.0


@dataclass(frozen=True)
class Rate:
    """At most ``burst`` at once, and ``per_minute`` after that."""

    burst: float
    per_minute: float


@dataclass(frozen=True)
class Limits:
    """Rates for a tracker's rows, which each hold one step, and for the values in them."""

    rows: Rate
    values: Rate


class _Bucket:
    def __init__(self, rate: Rate) -> None:
        self.rate = rate
        self.left = rate.burst

    def refill(self, seconds: float) -> None:
        self.left = min(self.left + seconds * self.rate.per_minute / 60, self.rate.burst)


class Allowance:
    """Token buckets that may be overdrawn once, so that a row larger than the burst still passes."""

    def __init__(self, limits: Limits) -> None:
        self._rows, self._values = _Bucket(limits.rows), _Bucket(limits.values)
        self._at: float | None = None

    def is_open(self, now: float) -> bool:
        seconds = 0.0 if self._at is None else max(now - self._at, 0.0)
        self._at = now
        self._rows.refill(seconds)
        self._values.refill(seconds)
        return self._rows.left > 0 and self._values.left > 0

    def spend(self, rows: int, values: int) -> None:
        self._rows.left -= rows
        self._values.left -= values


class Backoff:
    """Doubles the wait after each failure in a row."""

    def __init__(self) -> None:
        self.failures = 0
        self._next = 0.0

    def is_due(self, now: float) -> bool:
        return not self.failures or now >= self._next

    def fail(self, now: float) -> None:
        self._next = now + min(_FIRST_RETRY_S * 2 ** min(self.failures, 16), _LONGEST_RETRY_S)
        self.failures += 1

    def reset(self) -> None:
        self.failures = 0
