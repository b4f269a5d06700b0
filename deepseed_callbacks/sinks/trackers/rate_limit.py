"""Rate limits for trackers. The caller passes the time in, so any clock can be used."""

from __future__ import annotations

from dataclasses import dataclass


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


class _TokenBucket:
    """Tokens that refill at ``rate.per_minute``, up to ``rate.burst``."""

    def __init__(self, rate: Rate) -> None:
        self.rate = rate
        self.tokens = rate.burst

    def refill(self, seconds: float) -> None:
        self.tokens = min(self.tokens + seconds * self.rate.per_minute / 60, self.rate.burst)


class RateLimiter:
    """Token buckets for rows and values. A bucket may go negative, so that a row larger than the burst can pass."""

    def __init__(self, limits: Limits) -> None:
        self._rows, self._values = _TokenBucket(limits.rows), _TokenBucket(limits.values)
        self._refilled_at: float | None = None

    def allows(self, now: float) -> bool:
        """Refill the buckets up to ``now`` (seconds), and return whether anything may be sent."""
        seconds = 0.0 if self._refilled_at is None else max(now - self._refilled_at, 0.0)
        self._refilled_at = now
        self._rows.refill(seconds)
        self._values.refill(seconds)
        return self._rows.tokens > 0 and self._values.tokens > 0

    def spend(self, rows: int, values: int) -> None:
        self._rows.tokens -= rows
        self._values.tokens -= values
