"""The charts away from a server: as one page, as Plotly figures and as pictures. Safe on any thread."""

from __future__ import annotations

from collections.abc import Mapping

from ..runs.history import History
from .chart import Choices, Figure
from .html_report import report_page
from .labels import escape
from .pages import CHARTS, draw_chart


def html_report(histories: Mapping[str, History]) -> str:
    """One page that needs no network, of the runs by name. Several runs are compared."""
    return report_page(histories)


def figures(history: History) -> dict[str, Figure]:
    """The charts that have data, by name, each as a Plotly figure that carries its own title."""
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
    """One chart as a picture, or None if it has no data. The names are those of `figures`."""
    chart = draw_chart(CHARTS[chart_name], history, Choices())
    if chart.figure is None:
        return None
    from .static_layout import chart_png  # matplotlib takes a second to import

    return chart_png(chart)
