"""Stacked area charts over steps. The stacking is computed here, because Plotly's own fills gaps with zeros."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..runs.history import Floats, Steps
from .labels import to_json_values
from .lines import point_markers
from .theme import Theme, blend


@dataclass(frozen=True)
class Band:
    """One named area in a stack."""

    name: str
    colour: str
    values: Floats  # NaN where not measured


def align_series(series: dict[str, tuple[Steps, Floats]]) -> tuple[Steps, dict[str, Floats]]:
    """Put the series on the union of their steps, with NaN where a series has no finite value."""
    steps = np.empty(0, dtype=np.int64)
    for series_steps, _ in series.values():
        if not np.array_equal(steps, series_steps):
            steps = np.union1d(steps, series_steps) if len(steps) else series_steps
    parts = {key: np.full(len(steps), np.nan) for key in series}
    for key, (series_steps, values) in series.items():
        positions = slice(None) if len(series_steps) == len(steps) else np.searchsorted(steps, series_steps)
        parts[key][positions] = np.where(np.isfinite(values), values, np.nan)
    return steps, parts


def stacked_traces(
    theme: Theme, steps: Steps, stack: Sequence[Band], size: float, format_value: Callable[[float], str]
) -> list[dict[str, Any]]:
    """The fill and outline traces of the stack, with values divided by the unit ``size``.

    A single step becomes a bar.
    """
    lower = np.zeros(len(steps))
    fills, edges = [], []
    for band in stack:
        colour, heights = band.colour, band.values / size
        common = {"name": band.name, "legendgroup": band.name}
        hover_texts = [
            format_value(value) if math.isfinite(value) else "not measured" for value in band.values.tolist()
        ]
        trace = common | {"x": steps.tolist(), "customdata": hover_texts, "hovertemplate": "%{customdata}"}
        if len(steps) == 1:
            edges.append(
                trace | {"type": "bar", "y": to_json_values(heights), "width": 0.5, "marker": {"color": colour}}
            )
            continue
        upper = lower + heights
        fill_style = {
            "fill": "toself",
            "fillcolor": blend([theme.surface, colour], 0.6),
            "mode": "none",
            "hoverinfo": "skip",
        }
        fills.append(common | fill_style | {"type": "scatter", **_outline(steps, lower, upper)})
        line_style = {"line": {"color": colour, "width": 1.2}, "showlegend": False, **point_markers(upper, colour)}
        edges.append(trace | line_style | {"type": "scatter", "y": to_json_values(upper)})
        lower = np.where(np.isnan(upper), lower, upper)
    return fills + edges


def _outline(steps: Steps, lower: Floats, upper: Floats) -> dict[str, list[Any]]:
    """A closed polygon between ``lower`` and ``upper`` for each range of steps in which ``upper`` is finite."""
    x: list[int | None] = []
    y: list[float | None] = []
    for start, end in np.flatnonzero(np.diff(np.pad(np.isfinite(upper), 1))).reshape(-1, 2):
        x += [*steps[start:end].tolist(), *steps[start:end][::-1].tolist(), None]
        y += [*to_json_values(upper[start:end]), *to_json_values(lower[start:end][::-1]), None]
    return {"x": x, "y": y}
