"""Plotly line traces over steps, and the markers for isolated and non-finite values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..runs.downsample import keep_indices
from ..runs.history import Floats, Steps
from .chart import MAX_LINE_POINTS
from .labels import to_json_values
from .theme import Theme

_MAX_MARKED_POINTS = 20  # a line with at most this many points gets a marker on each
_MAX_NON_FINITE_MARKERS = 200  # bounds the number of shapes that Plotly has to draw


def line(
    steps: Steps,
    values: Floats,
    name: str,
    colour: str,
    *,
    limit: int = MAX_LINE_POINTS,
    width: float = 2,
    dash: str = "",
) -> dict[str, Any]:
    """A downsampled line trace. ``name`` must be escaped. A non-finite value leaves a gap: see `non_finite_markers`."""
    kept = keep_indices(values, limit)
    steps, values = steps[kept], values[kept]
    return {
        "type": "scatter",
        "name": name,
        "x": steps.tolist(),
        "y": to_json_values(values),
        "line": {"color": colour, "width": width, "dash": dash or "solid"},
        **point_markers(values, colour),
    }


def point_markers(values: Floats, colour: str) -> dict[str, Any]:
    """Marker settings for a line: on every point if there are few, or else only on points between two gaps."""
    if len(values) <= _MAX_MARKED_POINTS:
        return {"mode": "lines+markers", "marker": {"size": 5, "color": colour}}
    finite = np.pad(np.isfinite(values), 1)
    isolated = finite[1:-1] & ~finite[:-2] & ~finite[2:]
    if not isolated.any():
        return {"mode": "lines"}
    marker = {"size": (5 * isolated).tolist(), "color": colour, "opacity": 1, "line": {"width": 0}}
    return {"mode": "lines+markers", "marker": marker}


def non_finite_markers(theme: Theme, steps: Iterable[Steps]) -> dict[str, Any]:
    """Layout with vertical lines where NaN or infinity was measured, so that those steps do not look like gaps."""
    non_finite = np.unique(np.concatenate([np.empty(0, dtype=np.int64), *steps]))
    if not len(non_finite):
        return {}
    # One marker per bucket of the axis, so that an isolated step stays visible beside a long streak.
    bucket = (non_finite - non_finite[0]) * (_MAX_NON_FINITE_MARKERS - 1) // max(non_finite[-1] - non_finite[0], 1)
    shown = non_finite[np.unique(bucket, return_index=True)[1]].tolist()
    style = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "layer": "below", "name": "NaN or infinite"}
    line_style = {"color": theme.error, "width": 1, "dash": "dot"}
    shapes = [style | {"x0": step, "x1": step, "line": line_style, "showlegend": step == shown[0]} for step in shown]
    return {"shapes": shapes, "showlegend": True}
