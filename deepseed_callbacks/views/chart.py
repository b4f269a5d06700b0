"""What a chart function takes and gives: ``(History, Choices) -> Chart``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np

from ..runs.history import History
from .theme import LIGHT, Theme

# Plotly's own JSON form, which `plotly.graph_objects.Figure(figure)` takes as it is. Building its objects instead
# would validate and copy every cell on each request.
Figure = dict[str, Any]

STEP_AXIS_META = {"steps": True}  # as a layout's `meta`: it joins the linked zoom, and gets the alerts' marks
MAX_LINE_POINTS = 900
_MAX_SLIDER_STOPS = 500


@dataclass(frozen=True)
class Choices:
    """What the reader has picked. None leaves it to the chart, and so does a pick that this run does not have."""

    theme: Theme = LIGHT
    step: int | None = None
    layer: str | None = None
    metric: str | None = None
    key: str | None = None  # of the scalar shown by rank
    window: tuple[int, int] | None = None  # the first and last step of the zoom
    runs: Mapping[str, History] = field(default_factory=dict)  # those compared, by name, the one on show among them
    points: int = MAX_LINE_POINTS  # on one line


@dataclass(frozen=True)
class Control:
    """An input on a chart that sets the field of `Choices` called ``name``."""

    kind: Literal["step", "select"]
    name: str
    label: str
    value: int | str
    options: Sequence[int] | Sequence[tuple[str, str]]  # a slider's stops, or a menu's values and labels


@dataclass(frozen=True)
class Chart:
    """A figure with its words, or why there is none. The words are plain text; only the figure holds markup."""

    title: str
    subtitle: str = ""
    figure: Figure | None = None
    missing: str | None = None
    notes: Sequence[str] = ()
    controls: Sequence[Control] = ()
    compares: bool = False  # whether it shows all of `Choices.runs`


def as_card(name: str, chart: Chart, wide: bool) -> dict[str, Any]:
    """For the page. A ``wide`` one has a row to itself."""
    # The figure is JSON already, and `asdict` would copy every cell of it.
    return {"name": name, "wide": wide, **asdict(replace(chart, figure=None)), "figure": chart.figure}


def choose_step(steps: Sequence[int], wanted: int | None) -> tuple[int, Control]:
    """The measured step nearest to the wanted one, by default the last, and the slider that picks another."""
    step = steps[-1] if wanted is None else min(steps, key=lambda measured: abs(measured - wanted))
    spread = np.linspace(0, len(steps) - 1, min(len(steps), _MAX_SLIDER_STOPS)).round().astype(int)
    return step, Control("step", "step", "Step", step, sorted({step, *(steps[index] for index in spread)}))
