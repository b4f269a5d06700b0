"""Renders a Plotly figure dict with matplotlib.

It supports the scatter, bar and heatmap traces that DeepSeed's charts use, and has no code for any particular chart.
"""

from __future__ import annotations

import html
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from ..runs.history import Floats
from .chart import Figure
from .fonts import drawable
from .labels import format_number
from .theme import LIGHT

Spec = dict[str, Any]  # a trace, an axis or a layout
Box = tuple[float, float, float, float]  # left, bottom, width and height, in inches

_FONT_SIZE = 8  # points
_CHAR_WIDTH_IN = 0.064  # a character's average width in inches at that font size
_DASHES: dict[str, Any] = {"solid": "-", "dash": "--", "dot": ":", "dashdot": "-.", "longdash": (0, (8, 3))}
_MARKERS = {"circle": "o", "diamond": "D", "x-thin": "x"}


def escape_mathtext(text: str) -> str:
    """Escape what no font can draw, and ``$``, since matplotlib renders the text between two as mathematics."""
    return drawable(text).replace("$", r"\$")


def _markup_to_text(markup: str) -> str:
    return escape_mathtext(html.unescape(markup))


def render_figure(canvas: Canvas, box: Box, figure: Figure) -> None:
    """Draw the figure, with its labels and legend, inside ``box``."""
    layout, traces = figure["layout"], figure["data"]
    scale = next((style for trace in traces for style in (trace, trace.get("marker", {})) if "colorbar" in style), None)
    left = max(0.7, 0.2 + _label_width(layout["yaxis"]))
    right = 0.6 + max(0.3, _label_width(scale["colorbar"])) if scale else 0.2
    width = box[2] - left - right
    handles = _legend_handles(figure)
    columns = max(int(width / (0.55 + _CHAR_WIDTH_IN * max((len(name) for name in handles), default=0))), 1)
    if sum(0.55 + _CHAR_WIDTH_IN * len(name) for name in handles) < width:
        columns = max(len(handles), 1)
    x, y, height = box[0] + left, box[1] + 0.5, box[3] - 0.68 - 0.18 * -(-len(handles) // columns)

    panels = {}
    for name in (name for name in layout if name.startswith("yaxis")):
        low, high = layout[name].get("domain", (0, 1))
        axes = panels[name.replace("axis", "")] = _add_axes(canvas, (x, y + low * height, width, (high - low) * height))
        panel_traces = [trace for trace in traces if trace.get("yaxis", "y") == name.replace("axis", "")]
        for trace in panel_traces:
            _TRACE_RENDERERS[trace["type"]](axes, trace, layout)
        _style_axis(axes, "y", layout[name])
    for axes in panels.values():
        _style_axis(axes, "x", layout["xaxis"])
        for shape in layout.get("shapes", ()):
            _reference_line(axes, shape)
    upper = list(panels.values())[:-1]
    for axes in upper:
        axes.set_xlabel("")
        axes.tick_params(labelbottom=False)
    for annotation in layout.get("annotations", ()):
        if annotation.get("visible", True):
            _annotate(panels.get(annotation.get("yref", "y").split()[0], panels["y"]), annotation)
    if scale:
        _colour_bar(_add_axes(canvas, (x + width + 0.12, y, 0.1, height)), scale)
    if handles:
        corner = (x / canvas.get_figwidth(), (y + height + 0.12) / canvas.get_figheight())
        style: Spec = {
            "frameon": False,
            "fontsize": _FONT_SIZE,
            "borderaxespad": 0,
            "borderpad": 0,
            "columnspacing": 1.4,
        }
        canvas.legend(handles.values(), handles, loc="lower left", bbox_to_anchor=corner, ncols=columns, **style)


def _add_axes(canvas: Canvas, box: Box) -> Axes:
    width, height = canvas.get_size_inches()
    return canvas.add_axes((box[0] / width, box[1] / height, box[2] / width, box[3] / height))


def _label_width(axis: Spec) -> float:
    """The approximate width in inches of the axis's longest tick label."""
    return _CHAR_WIDTH_IN * max((len(html.unescape(text)) for text in axis.get("ticktext", ())), default=0)


def _coordinates(values: Sequence[Any], axis: Spec) -> Floats:
    """The values as numeric positions along the axis. Categories become their indices."""
    if axis.get("type") == "category":
        index = {label: at for at, label in enumerate(axis["categoryarray"])}
        values = [index[value] for value in values]
    return np.array(values, dtype=float)


def _colormap(style: Spec) -> Colormap | str:
    stops = style["colorscale"]
    return stops.lower() if isinstance(stops, str) else LinearSegmentedColormap.from_list("", [*map(tuple, stops)])


def _line_style(line: Spec) -> Spec:
    return {"color": line["color"], "lw": 0.7 * line.get("width", 2), "ls": _DASHES[line.get("dash", "solid")]}


def _scatter(axes: Axes, trace: Spec, layout: Spec) -> None:
    x, y, marker = (
        _coordinates(trace["x"], layout["xaxis"]),
        _coordinates(trace["y"], layout["yaxis"]),
        trace.get("marker", {}),
    )
    if trace.get("fill") == "toself":
        for part in np.split(np.stack([x, y], axis=1), np.flatnonzero(np.isnan(x))):
            axes.fill(*part[~np.isnan(part[:, 0])].T, color=trace["fillcolor"], lw=0)
    if "lines" in trace["mode"]:
        drawstyle = "steps-mid" if trace["line"].get("shape") == "hvh" else "default"
        axes.plot(x, y, drawstyle=drawstyle, alpha=trace.get("opacity", 1), **_line_style(trace["line"]))
    if "markers" in trace["mode"] and "colorbar" not in marker:
        colour, shape = marker.get("color") or marker["line"]["color"], _MARKERS[marker.get("symbol", "circle")]
        style: Spec = {"color": colour, "marker": shape, "lw": 0.9, "zorder": 3, "clip_on": False}
        if shape == "D":
            style["edgecolors"] = marker["line"]["color"]
        axes.scatter(x, y, (0.65 * np.array(marker["size"])) ** 2, **style)


def _bar(axes: Axes, trace: Spec, layout: Spec) -> None:
    horizontal = trace.get("orientation") == "h"
    position_axis, value_axis = ("y", "x") if horizontal else ("x", "y")
    positions, sizes = (
        _coordinates(trace[position_axis], layout[f"{position_axis}axis"]),
        np.array(trace[value_axis], dtype=float),
    )
    spacing = (
        np.diff(np.unique(positions)).min()
        if len(positions) > 1 and layout[f"{position_axis}axis"].get("type") != "category"
        else 1
    )
    base = np.zeros(len(positions))
    if layout.get("barmode") == "stack":
        for bars in axes.containers:
            base += np.nan_to_num(getattr(bars, "datavalues", 0))
    thickness = trace.get("width", spacing * (1 - layout.get("bargap", 0.2)))
    if layout.get("barmode") == "group":  # grouped bar charts always have two traces
        thickness /= 2
        positions = positions + (len(axes.containers) - 0.5) * thickness
    shapes = np.array(trace["marker"].get("pattern", {}).get("shape", ""))  # one for all bars, or one for each
    hatch = np.where(shapes == "", "", "////").tolist()
    style = {"color": trace["marker"]["color"], "edgecolor": "white", "lw": 0}
    draw: Callable[..., Any] = axes.barh if horizontal else axes.bar
    drawn = draw(positions, sizes, thickness, base, hatch=hatch, **style)
    if "text" in trace:
        axes.bar_label(
            drawn, [_markup_to_text(text) for text in trace["text"]], padding=3, fontsize=_FONT_SIZE, color=LIGHT.text
        )


def _heatmap(axes: Axes, trace: Spec, layout: Spec) -> None:
    z = np.ma.masked_invalid(np.array(trace["z"], dtype=float))
    limits: Spec = {"vmin": trace.get("zmin"), "vmax": trace.get("zmax")}
    axes.imshow(z, _colormap(trace), aspect="auto", interpolation="none", **limits)


_TRACE_RENDERERS = {"scatter": _scatter, "bar": _bar, "heatmap": _heatmap}


def _style_axis(axes: Axes, which: str, spec: Spec) -> None:
    """Apply a Plotly axis's scale, ticks, range and title to the "x" or "y" axis of ``axes``."""
    axis, set_limits = (axes.xaxis, axes.set_xlim) if which == "x" else (axes.yaxis, axes.set_ylim)
    tick_format = spec.get("tickformat", "")
    if spec.get("type") == "log":
        (axes.set_xscale if which == "x" else axes.set_yscale)("log")
        axis.set_minor_formatter(NullFormatter())
    else:
        wide = which == "x" and axes.get_position().width > 0.6
        max_ticks = 3 if "domain" in spec else 10 if wide else 6
        axis.set_major_locator(MaxNLocator(max_ticks, steps=[1, 2, 5, 10], integer=tick_format == ",d"))
    axis.set_major_formatter(FuncFormatter(lambda value, _: _format_tick(value, tick_format)))
    if "tickvals" in spec:
        axis.set_ticks(spec["tickvals"], [_markup_to_text(text) for text in spec["ticktext"]])
    elif labels := spec.get("categoryarray"):
        shown = range(0, len(labels), -(-len(labels) // spec.get("nticks", 16)))
        axis.set_ticks(shown, [_markup_to_text(labels[at]) for at in shown])
    if "range" in spec:
        set_limits(*spec["range"])
    elif allowed := spec.get("autorangeoptions"):
        set_limits(allowed["minallowed"], allowed["maxallowed"])
    elif spec.get("rangemode") == "tozero":
        set_limits(0, 1.05 * axis.get_view_interval()[1] or 1)
    axis.set_label_text(_markup_to_text(spec["title"]["text"]), fontsize=_FONT_SIZE, color=LIGHT.muted)
    axis.set_tick_params(which="both", labelsize=_FONT_SIZE, labelcolor=LIGHT.muted, color=LIGHT.zero, length=2.5)
    if spec.get("showgrid", True):
        axis.grid(color=LIGHT.grid, lw=0.7)
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(LIGHT.zero)


def _format_tick(value: float, tick_format: str) -> str:
    if tick_format.endswith("%"):
        return f"{100 * value:.4g}%"
    return f"{value:,.0f}" if tick_format == ",d" or 1000 <= abs(value) < 1e6 else format_number(value, 5)


def _reference_line(axes: Axes, shape: Spec) -> None:
    """Draw a Plotly line shape as a vertical or horizontal line across the axes."""
    if shape.get("yref") == "paper":
        axes.axvline(shape["x0"], alpha=shape.get("opacity", 1), **_line_style(shape["line"]))
    else:
        axes.axhline(shape["y0"], **_line_style(shape["line"]))


def _annotate(axes: Axes, annotation: Spec) -> None:
    x_system, y_system = ("data" if annotation.get(f"{name}ref", name) == name else "axes fraction" for name in "xy")
    axes.annotate(
        _markup_to_text(annotation["text"]),
        (annotation["x"], annotation["y"]),
        xycoords=(x_system, y_system),
        xytext=(annotation.get("xshift", 0), annotation.get("yshift", 0)),
        textcoords="offset points",
        ha=annotation.get("xanchor", "center"),
        va=annotation["yanchor"].replace("middle", "center"),
        bbox={"fc": annotation["bgcolor"], "ec": annotation.get("bordercolor", "none")}
        if "bgcolor" in annotation
        else None,
        fontsize=_FONT_SIZE,
        color=annotation.get("font", {}).get("color", LIGHT.text),
    )


def _colour_bar(axes: Axes, style: Spec) -> None:
    spec = style["colorbar"]
    limits = Normalize(style.get("zmin", style.get("cmin")), style.get("zmax", style.get("cmax")))
    bar = axes.figure.colorbar(ScalarMappable(limits, _colormap(style)), cax=axes)
    if "tickvals" in spec:
        bar.set_ticks(spec["tickvals"], labels=[_markup_to_text(text) for text in spec["ticktext"]])
    bar.set_label(_markup_to_text(spec["title"]["text"]), fontsize=_FONT_SIZE, color=LIGHT.muted)
    axes.spines[:].set_visible(False)
    axes.tick_params(labelsize=_FONT_SIZE, labelcolor=LIGHT.muted, length=0)


def _legend_handles(figure: Figure) -> dict[str, Any]:
    """A legend handle, by label, for each trace and shape that Plotly would list in its legend."""
    handles: dict[str, Any] = {}
    layout = figure["layout"]
    for trace in [*figure["data"], *layout.get("shapes", ())]:
        if "name" not in trace or not trace.get("showlegend", trace["type"] != "heatmap" and layout.get("showlegend")):
            continue
        name, marker = _markup_to_text(trace["name"]), trace.get("marker", {})
        if trace["type"] == "heatmap":
            handles[name] = Patch(color=trace["colorscale"][0][1])
        elif trace["type"] == "bar" or "fillcolor" in trace:
            handles[name] = Patch(color=trace.get("fillcolor") or marker["color"])
        elif trace.get("mode") == "markers":
            handles[name] = Line2D([], [], color=marker["color"], marker=_MARKERS[marker["symbol"]], ms=4, lw=0)
        else:
            handles[name] = Line2D([], [], alpha=trace.get("opacity", 1), **_line_style(trace["line"]))
    return handles
