"""Collects the content of the PNG and PDF reports: one section per view, for `static_layout` to lay out."""

from __future__ import annotations

import time
from collections.abc import Mapping
from itertools import zip_longest

from ..runs.history import History
from ..runs.status import status_of
from .chart import Choices
from .comparison import comparison_table
from .overview import headlines
from .pages import VIEWS, draw_chart
from .plot import plotted_runs
from .static_layout import Section, TableCells
from .summary import summary_lines


def sections(histories: Mapping[str, History]) -> list[Section]:
    """One section per view. Several runs are overlaid in charts that can compare; other charts show the first run."""
    (name, history), choices = next(iter(histories.items())), Choices(runs=histories)
    found: list[Section] = []
    now = time.time()
    for view in VIEWS.values():
        rows = [[draw_chart(function, history, choices) for function in row] for row in view.rows]
        absent: dict[str, list[str]] = {}
        for chart in (chart for row in rows for chart in row if chart.missing):
            absent.setdefault(str(chart.missing), []).append(chart.title)
        lines = [f"Not drawn: {', '.join(titles)}. {reason}" for reason, titles in absent.items()]
        drawn = [kept for row in rows if (kept := [chart for chart in row if chart.figure])]
        if view.has_overview:
            text_lines = [*summary_lines(history, now, with_headlines=False), *lines]
            found.append(Section(name, text_lines, drawn, _tables(history, choices, now)))
        else:
            found.append(Section(view.title, lines, drawn))
    return found


def _tables(history: History, choices: Choices, now: float) -> list[TableCells]:
    """The overview's table: the headline numbers of a single run, or the comparison of several."""
    if len(choices.runs) < 2:
        tiles = headlines(history, status_of(history, now))
        return [[[tile[part] for tile in tiles] for part in ("label", "value", "detail")]] if tiles else []
    rows = [
        [
            row["label"],
            *(f"{value}  {change}" for value, change in zip_longest(row["values"], row["changes"], fillvalue="")),
        ]
        for row in comparison_table(plotted_runs(history, choices))["rows"]
    ]
    return [[["What changed", *choices.runs], *rows]]
