"""A run's state, progress and findings: what `deepseed status --json` prints and `/api/status` returns."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..core.schema import Alert
from .failures import Failure
from .history import Floats, History

_SILENT_AFTER_S = 600  # the shortest time without a record after which a running job counts as silent
_RATE_WINDOW_S = 300  # the recent period over which steps per second are computed
_FAILURE_GRACE_S = 60  # how long rank 0 may still write after another rank has died
_MAX_RANKS_LISTED = 5
_SEVERITY_ORDER = {"error": 0, "warning": 1}


@dataclass(frozen=True)
class Status:
    """A snapshot of a run's state and progress. Unknown values are None."""

    state: str | None  # running, finished, failed or silent
    step: int | None
    total_steps: int | None
    loss: float | None
    fraction: float | None
    steps_per_s: float | None
    tokens_per_s: float | None
    eta_s: float | None
    age_s: float | None  # since the last record
    error: str | None
    findings: list[Alert]  # most severe first, then earliest first, since the earliest is likeliest to be the cause

    def to_dict(self) -> dict[str, Any]:
        """The fields as strict JSON values. A non-finite loss becomes a string, as in the run log."""
        non_finite = self.loss is not None and not math.isfinite(self.loss)
        return asdict(self) | ({"loss": str(self.loss)} if non_finite else {})


def status_of(history: History, now: float) -> Status:
    steps, times = history.times.arrays()
    step = int(steps[-1]) if len(steps) else None
    state, total = _state(history, now), history.meta.get("total_steps")
    error = history.meta.get("error") if state == "failed" else None
    failures = _failures_since_start(history)
    if failures and state != "finished" and not (len(times) and times[-1] > failures[-1].time + _FAILURE_GRACE_S):
        state, error = "failed", error or f"Rank {failures[0].rank}: {failures[0].error}"
    findings = [*_failure_findings(failures, step or 0), *history.alerts]
    total = total if isinstance(total, int) and total > 0 else None
    fraction = _finite(latest(history, "progress/fraction"))
    if fraction is None and step is not None and total:
        fraction = min(step / total, 1.0)
    rate = _finite(latest(history, "progress/steps_per_s"))
    rate = _recent_rate(history) if rate is None else rate
    return Status(
        state=state,
        step=step,
        total_steps=total,
        loss=latest(history, "train/loss"),
        fraction=fraction,
        steps_per_s=rate,
        tokens_per_s=_finite(latest(history, "progress/tokens_per_s")),
        eta_s=_finite(latest(history, "progress/eta_s")) if state == "running" and rate != 0 else None,
        age_s=_finite(round(now - float(times[-1]), 1)) if len(times) else None,
        error=str(error) if error else None,
        findings=sorted(findings, key=lambda alert: (_SEVERITY_ORDER.get(alert.severity, 2), alert.step)),
    )


def latest(history: History, key: str) -> float | None:
    """A scalar's last value, or None if it was never recorded."""
    return next(iter(last_values(history, key, 1).tolist()), None)


def last_values(history: History, key: str, count: int) -> Floats:
    return series.last(count) if (series := history.scalars.get(key)) else np.empty(0)


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _failures_since_start(history: History) -> list[Failure]:
    """The rank failures since the job was last started or resumed."""
    started = history.meta.get("started")
    return [found for found in history.failures if not isinstance(started, int | float) or found.time >= started]


def _failure_findings(failures: list[Failure], last_step: int) -> list[Alert]:
    """One alert per distinct error, attributed to the first rank that had it.

    When one rank dies, the others often fail with the same error.
    """
    by_error: dict[str, list[Failure]] = defaultdict(list)
    for failure in failures:
        by_error[failure.error].append(failure)
    findings = []
    for first, *others in by_error.values():
        hint = f"Its last readings are in rank-{first.rank}-failure.jsonl."
        if others:
            ranks = sorted(other.rank for other in others)
            more = f" and {len(ranks) - _MAX_RANKS_LISTED:,} more" if len(ranks) > _MAX_RANKS_LISTED else ""
            named = ", ".join(map(str, ranks[:_MAX_RANKS_LISTED]))
            hint += f" The same error ended rank{'s' * (len(ranks) > 1)} {named}{more}."
        step = last_step if first.last_step is None else first.last_step
        findings.append(Alert("crash", "error", step, None, first.rank, first.error, hint))
    return findings


def _state(history: History, now: float) -> str | None:
    state, started = history.meta.get("state"), history.meta.get("started")
    if state != "running":
        return str(state) if state else None
    # A killed job cannot write its final state, so a long gap since its last record is reported as "silent".
    _, times = history.times.arrays()
    activity_times = [*times[-1:], *([started] if isinstance(started, int | float) else [])]
    longest_gap = np.nanmax(np.diff(times[-100:]), initial=0)
    return (
        "silent" if activity_times and now - max(activity_times) > max(_SILENT_AFTER_S, 3 * longest_gap) else "running"
    )


def _recent_rate(history: History) -> float | None:
    """Recent steps per second from the records' timestamps, using only steps since the last start or resume."""
    steps, times = history.times.arrays()
    first = history.meta.get("first_step")
    since = steps >= (first if isinstance(first, int) else 0)
    steps, times = steps[since], times[since]
    if len(steps) < 2:
        return None
    start = min(int(np.searchsorted(times, times[-1] - _RATE_WINDOW_S)), len(steps) - 2)
    elapsed = times[-1] - times[start]
    return _finite(float((steps[-1] - steps[start]) / elapsed)) if elapsed > 0 else None
