"""The figures' colours and common layout. The surrounding page's colours are in `dashboards/dashboard.css`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

FONT = "-apple-system, BlinkMacSystemFont, 'Segoe UI', Roboto, 'Noto Sans', Arial, sans-serif"
INK = "#14171f"  # the colour of text on a bar, in both themes


@dataclass(frozen=True)
class Theme:
    """A light or dark palette, chosen to stay distinguishable under the common kinds of colour blindness."""

    surface: str
    text: str
    muted: str
    grid: str
    zero: str  # neutral grey, for exact zeros and for "other" categories
    error: str  # NaN values and errors
    infinite: str  # infinite values and warnings
    series: tuple[str, ...]  # categorical colours, from the Okabe-Ito palette
    depth: tuple[str, ...]  # from the first layer to the last, all visible on `surface`
    gate: tuple[str, ...]  # diverging, from closed through half open to open
    shades: tuple[str, ...]  # sequential, from low to high, with `text` legible on each

    def level(self, level: str) -> str:
        """The green, amber or red that the page uses for "good", "warning" or "error"."""
        return {"good": self.series[2], "warning": self.series[1], "error": self.error}[level]

    def axis(self, title: str = "", **more: Any) -> dict[str, Any]:
        return {
            "title": {"text": title, "standoff": 10, "font": {"size": 12, "color": self.muted}},
            "tickfont": {"size": 11, "color": self.muted},
            "gridcolor": self.grid,
            "linecolor": self.grid,
            "showspikes": False,
            "spikecolor": self.muted,
            "spikethickness": -1,
            "ticks": "outside",
            "ticklen": 4,
            "tickcolor": self.grid,
            "zeroline": False,
            "automargin": True,
            **more,
        }

    def colorbar(self, title: str, **more: Any) -> dict[str, Any]:
        return {
            "title": {"text": title, "side": "right", "font": {"size": 11, "color": self.muted}},
            "tickfont": {"size": 11, "color": self.muted},
            "ticks": "outside",
            "ticklen": 3,
            "tickcolor": self.surface,
            "thickness": 10,
            "outlinewidth": 0,
            "ypad": 0,
            **more,
        }

    def layout(self, height: int = 300, **more: Any) -> dict[str, Any]:
        return {
            "height": height,
            "margin": {"l": 12, "r": 16, "t": 28, "b": 44},
            "font": {"family": FONT, "size": 12, "color": self.text},
            "paper_bgcolor": self.surface,
            "plot_bgcolor": self.surface,
            "hovermode": "closest",
            "hoverlabel": {
                "bgcolor": self.surface,
                "bordercolor": self.muted,
                "font": {"family": FONT, "size": 12, "color": self.text},
                "align": "left",
                "namelength": -1,
            },
            "legend": {"orientation": "h", "x": 0, "y": 1.05, "yanchor": "bottom", "traceorder": "normal"},
            "modebar": {"bgcolor": self.surface, "color": self.muted, "activecolor": self.text},
            **more,
        }


LIGHT = Theme(
    surface="#ffffff",
    text="#1f2430",
    muted="#5f6877",
    grid="#e7eaef",
    zero="#c3c8d1",
    error="#e11d48",
    infinite="#f97316",
    series=("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"),
    depth=("#1b2a80", "#2b7bba", "#2fa98c", "#e0a100"),
    gate=("#9a4a06", "#e69a3c", "#e9e6e1", "#5aa3d4", "#0b4f8f"),
    shades=("#f0f6fb", "#b9dbf1", "#55aae0"),
)
DARK = Theme(
    surface="#3a3a3d",
    text="#f1f2f4",
    muted="#b6bac3",
    grid="#4e4f54",
    zero="#9499a3",
    error="#ff4d6d",
    infinite="#fb8b3c",
    series=("#56b4e9", "#f0ad2b", "#2cc79b", "#e394c0", "#f0e442", "#f47c3c"),
    depth=("#7c83ff", "#4fb0e8", "#55d6a8", "#f7e04a"),
    gate=("#ffc078", "#d0812a", "#68686c", "#3f8fcc", "#a5d8ff"),
    shades=("#414850", "#2c5877", "#0b74bd"),
)
THEMES = {"light": LIGHT, "dark": DARK}


def colorscale(colours: Sequence[str]) -> list[list[float | str]]:
    """A Plotly colour scale of evenly spaced colours."""
    return [[index / (len(colours) - 1), colour] for index, colour in enumerate(colours)]


def blend(colours: Sequence[str], position: float) -> str:
    """The colour at ``position``, from 0 to 1, along evenly spaced ``#rrggbb`` colours."""
    channels = np.array([list(bytes.fromhex(colour[1:])) for colour in colours]).T
    stops = np.linspace(0, 1, len(colours))
    return "#" + bytes(round(float(np.interp(position, stops, channel))) for channel in channels).hex()
