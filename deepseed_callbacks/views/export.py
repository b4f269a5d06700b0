"""Exports charts without a server: as an HTML page, as Plotly figures or as PNG images. Safe to call on any thread."""

from __future__ import annotations

from collections.abc import Mapping

from ..runs.history import History
from .chart import Choices, Figure
from .html_report import report_page
from .labels import escape
from .pages import CHARTS, draw_chart


def html_report(histories: Mapping[str, History]) -> str:
    """A self-contained HTML page for the given runs, keyed by name. Several runs are compared."""
    return report_page(histories)


def figures(history: History) -> dict[str, Figure]:
    """The charts that have data, by name, each as a Plotly figure that includes its title."""
    titled = {}
    for name, function in CHARTS.items():
        chart = draw_chart(function, history, Choices())
        if chart.figure:
            layout = chart.figure["layout"]
            title = {"text": escape(chart.title), "x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": 12}}
            enlarged = {"height": layout["height"] + 40, "margin": layout["margin"] | {"t": layout["margin"]["t"] + 40}}
            titled[name] = chart.figure | {"layout": layout | enlarged | {"title": title}}
    return titled


def png(history: History, chart_name: str) -> bytes | None:
    """One chart as a PNG image, or None if it has no data. Chart names are the keys of `figures`."""
    chart = draw_chart(CHARTS[chart_name], history, Choices())
    if chart.figure is None:
        return None
    from .static_layout import chart_png  # imported lazily: matplotlib takes a second to import

    return chart_png(chart)
