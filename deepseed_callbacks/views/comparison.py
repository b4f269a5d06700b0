"""The "What changed" table that compares runs: their results, then the settings in which they differ."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..runs.history import History
from ..runs.status import latest
from .labels import finite_max, format_bytes, format_count, format_ms, format_number
from .overview import peak_memory, smoothed_loss
from .plot import PlottedRun

_SETTINGS = ("model", "framework", "total_steps", "token_budget", "hardware", "sharding", "options", "versions")
_ALWAYS_DIFFERENT = ("options.log_dir",)
_ABSENT = "—"
_format_4_digits = partial(format_number, significant=4)


def _median(key: str, history: History) -> float | None:
    values = series.arrays()[1] if (series := history.scalars.get(key)) else np.empty(0)
    return float(np.median(values[np.isfinite(values)])) if np.isfinite(values).any() else None


def _peak_learning_rate(history: History) -> float | None:
    return finite_max(series.arrays()[1]) if (series := history.scalars.get("train/lr")) else None


def _last_step(history: History) -> float | None:
    return float(history.times.arrays()[0][-1]) if len(history.times) else None


def _peak_memory_of(source: str, history: History) -> float | None:
    """The run's peak memory in bytes, if it was measured for ``source``: the device allocator or the process's RAM."""
    peak = peak_memory(history)
    return peak[0] if peak and peak[1] == source else None


# Row label → the function that computes the value, and the function that formats it.
_RESULTS: dict[str, tuple[Callable[[History], float | None], Callable[[float], str]]] = {
    "Last step": (_last_step, "{:,.0f}".format),
    "Last loss (EMA)": (smoothed_loss, _format_4_digits),
    "Last validation loss": (partial(latest, key="eval/loss"), _format_4_digits),
    "Peak learning rate": (_peak_learning_rate, format_number),
    "Median step time": (partial(_median, "time/step_ms"), format_ms),
    "Median tokens/s": (partial(_median, "throughput/tokens_per_s"), format_count),
    "Median samples/s": (partial(_median, "throughput/samples_per_s"), format_count),
    "Peak device memory": (partial(_peak_memory_of, "device allocator"), format_bytes),
    "Peak process RAM": (partial(_peak_memory_of, "process RAM"), format_bytes),
}


def comparison_table(runs: Sequence[PlottedRun]) -> dict[str, Any]:
    """The table as JSON values. Percentage changes are relative to the first run."""
    rows = []
    for label, (measure, format_value) in _RESULTS.items():
        values = [measure(run.history) for run in runs]
        if any(value is not None for value in values):
            cells = [_ABSENT if value is None else format_value(value) for value in values]
            rows.append(
                {"label": label, "values": cells, "changes": [_percent_change(values[0], value) for value in values]}
            )
    findings = [f"{len(run.history.alerts):,}" for run in runs]
    rows.append({"label": "Findings", "values": findings, "changes": []})
    settings = [dict(_flatten("", {key: run.history.meta.get(key) for key in _SETTINGS})) for run in runs]
    changed = [
        {"label": key, "values": cells, "changes": []}
        for key in dict.fromkeys(key for run_settings in settings for key in run_settings)
        if len(set(cells := [run_settings.get(key, _ABSENT) for run_settings in settings])) > 1
        and key not in _ALWAYS_DIFFERENT
    ]
    differ = "Below the results are the settings that differ." if changed else "The recorded settings are the same."
    return {
        "subtitle": f"Changes are against the first run. {differ}",
        "runs": [{"name": run.name, "colour": run.colour} for run in runs],
        "rows": rows + changed,
    }


def _percent_change(base: float | None, value: float | None) -> str:
    if not base or value is None or value == base or not math.isfinite(value / base):
        return ""
    return f"{(value - base) / abs(base):+.1%}".replace("-", "−")


def _flatten(path: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield a dotted path and a display string for each leaf of nested settings."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(f"{path}.{key}" if path else key, item)
    elif isinstance(value, list):
        yield path, ", ".join(map(str, value)) or "none"
    elif value is not None:
        yield path, f"{value:,}" if type(value) is int else str(value)
