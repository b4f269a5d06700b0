"""Lines over steps."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..runs.downsample import keep_indices
from ..runs.history import Floats, Steps
from .chart import MAX_LINE_POINTS
from .labels import numbers
from .theme import Theme

_MAX_MARKED_POINTS = 20
_MAX_NON_FINITE_MARKERS = 200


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
    """A trace of measured values, thinned. ``name`` is markup. It breaks at a non-finite value: see `breaks`."""
    kept = keep_indices(values, limit)
    steps, values = steps[kept], values[kept]
    return {
        "type": "scatter",
        "name": name,
        "x": steps.tolist(),
        "y": numbers(values),
        "line": {"color": colour, "width": width, "dash": dash or "solid"},
        **point_markers(values, colour),
    }


def point_markers(values: Floats, colour: str) -> dict[str, Any]:
    """A line's markers: on every point when they are few, else only on a point with no neighbour to join."""
    if len(values) <= _MAX_MARKED_POINTS:
        return {"mode": "lines+markers", "marker": {"size": 5, "color": colour}}
    finite = np.pad(np.isfinite(values), 1)
    isolated = finite[1:-1] & ~finite[:-2] & ~finite[2:]
    if not isolated.any():
        return {"mode": "lines"}
    marker = {"size": (5 * isolated).tolist(), "color": colour, "opacity": 1, "line": {"width": 0}}
    return {"mode": "lines+markers", "marker": marker}


def non_finite_markers(theme: Theme, steps: Iterable[Steps]) -> dict[str, Any]:
    """Layout that marks the steps where NaN or infinity was measured, so that they do not pass for gaps."""
    non_finite = np.unique(np.concatenate([np.empty(0, dtype=np.int64), *steps]))
    if not len(non_finite):
        return {}
    # One mark per stretch of the axis, so that a lone step keeps its own beside a long run of them.
    bucket = (non_finite - non_finite[0]) * (_MAX_NON_FINITE_MARKERS - 1) // max(non_finite[-1] - non_finite[0], 1)
    shown = non_finite[np.unique(bucket, return_index=True)[1]].tolist()
    style = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "layer": "below", "name": "NaN or infinite"}
    line_style = {"color": theme.broken, "width": 1, "dash": "dot"}
    shapes = [style | {"x0": step, "x1": step, "line": line_style, "showlegend": step == shown[0]} for step in shown]
    return {"shapes": shapes, "showlegend": True}
