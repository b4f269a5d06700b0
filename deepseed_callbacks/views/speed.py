"""The Speed view: how fast the steps are, and where their time goes."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ..runs.history import Floats, History, Steps
from .chart import STEP_AXIS_META, Chart, Choices
from .chart_data import rank_note, stated_reason, title_with_model, visible_slice, why_missing
from .labels import axis_range, finite_max, format_ms, step_axis, to_json_values
from .lines import line
from .plot import Plot, plotted_runs
from .smoothing import moving_average
from .stacked_area import Band, align_series, stacked_traces

_PHASES = {
    "time/data_ms": "Data",
    "time/forward_ms": "Forward",
    "time/backward_ms": "Backward",
    "time/optimizer_ms": "Optimizer",
    "time/other_ms": "Other",
}
_MAX_BINS = 50
_BIN_HOVER = "<b>%{y:.2~%}</b> of steps<br>%{customdata[0]:,.4~r} to %{customdata[1]:,.4~r} ms<extra></extra>"


def throughput(history: History, choices: Choices) -> Chart:
    """Tokens per second over steps, or samples per second if no tokens were counted, with a moving average."""
    plot = Plot(history, choices)
    known = plot.keys()
    unit = "samples" if "throughput/samples_per_s" in known and "throughput/tokens_per_s" not in known else "tokens"
    longest = max(len(run.history.times) for run in plotted_runs(history, choices))
    width = 10 if longest < 2000 else 100 if longest < 50_000 else 1000
    smooth = (f"Mean of the last {width:,} steps", partial(moving_average, width=width))
    plot.panel(f"{unit.capitalize()} per second", "%{y:,.5~r}", rangemode="tozero", tickformat=",~r")
    plot.add(f"throughput/{unit}_per_s", "Each step", smooth=smooth)
    return plot.chart(f"Throughput in {unit}", "The whole job's, without evaluation and checkpoint saves.")


def step_time(history: History, choices: Choices) -> Chart:
    """The step's phases as stacked areas, averaged over buckets of steps in a long or sparsely recorded run."""
    title, theme = title_with_model("Step time", history, choices), choices.theme
    keys = [key for key in (*_PHASES, "time/step_ms", "time/comm_ms") if history.scalars.get(key)]
    if not set(keys) & set(_PHASES):
        return _step_time_without_phases(
            title, f"Not split into phases. {why_missing(history, *_PHASES)}", history, choices
        )
    steps, parts = align_series({key: history.scalars[key].arrays() for key in keys})
    shown, step_ms = visible_slice(steps, choices.window), parts.get("time/step_ms", np.full(len(steps), np.nan))
    steps, step_ms = steps[shown], step_ms[shown]
    parts = {key: values[shown] for key, values in parts.items()}
    if "time/backward_ms" in parts and np.isnan(parts["time/backward_ms"]).all():
        return _step_time_without_phases(title, "No step in the zoom was split into phases.", history, choices)
    candidate_starts = _select_sampled_steps(history, steps, parts)
    starts = candidate_starts
    if len(starts) > choices.points * 2 // 3:
        # Evenly spaced over the steps, not over the candidates, which are denser in a run's first steps.
        evenly = np.arange(choices.points // 3) * len(steps) // (choices.points // 3)
        starts = np.unique(starts[np.searchsorted(starts, evenly, side="right") - 1])
    buckets = len(starts)
    x_steps = steps[starts] if buckets == len(steps) else _bucket_centres(steps, starts)
    means = {key: _bucket_means(values, starts) for key, values in parts.items()}

    colours = dict(zip(_PHASES, (*(theme.series[hue] for hue in (1, 0, 2, 3)), theme.zero), strict=True))
    stack = [Band(name, colours[key], means[key]) for key, name in _PHASES.items() if key in means]
    data = stacked_traces(theme, x_steps, stack, 1.0, format_ms)
    notes = [
        f"{name}: not measured. {stated_reason(history, key) or ''}"
        for key, name in _PHASES.items()
        if key not in parts
    ]
    hover = {"hovertemplate": "%{y:,.4~r} ms"}
    if buckets < len(steps) and "time/step_ms" in parts:
        slowest = starts + [np.nan_to_num(bucket).argmax() for bucket in np.split(step_ms, starts[1:])]
        data.append(
            line(steps[slowest], step_ms[slowest], "Slowest step", theme.muted, limit=choices.points, width=1) | hover
        )
    if len(candidate_starts) < len(steps):
        notes.append(
            f"Steps are short, so the bands come from {len(candidate_starts):,} of {len(steps):,}; the line, from all."
        )
    elif buckets < len(steps) and "time/step_ms" in parts:
        each = round(len(steps) / buckets)
        notes.append(f"The bands are means of about {each:,} steps; the line is the slowest of them.")
    if "time/comm_ms" in means:
        name, comm = "Communication (overlaps them)", means["time/comm_ms"]
        data.append(line(x_steps, comm, name, theme.text, limit=choices.points, width=1.5, dash="dash") | hover)
    elif reason := stated_reason(history, "time/comm_ms"):
        notes.append(f"Communication: not measured. {reason}")
    totals = (
        step_ms[np.isfinite(step_ms)] if finite_max(step_ms) else np.nansum([band.values for band in stack], axis=0)
    )
    # Cap the y axis: a warm-up step or a stall can be a hundred times slower, and would flatten the other steps.
    top = min(finite_max(totals), 2.5 * np.quantile(totals, 0.95, method="lower") or np.inf) or 1
    if over := int((step_ms > 1.08 * top).sum()):
        peak = int(np.nanargmax(step_ms))
        notes.append(
            f"Off the top: {over:,} of {len(steps):,} steps, up to {format_ms(step_ms[peak])} at step {steps[peak]:,}."
        )
    first, last = (steps[0] - 1, steps[0] + 1) if len(steps) == 1 else (steps[0], steps[-1])
    layout = theme.layout(
        340,
        xaxis=step_axis(theme, first, last) | axis_range(first, last),
        yaxis=theme.axis("Time (ms)", tickformat=",~r", **axis_range(0, 1.08 * top)),
        hovermode="x unified",
        barmode="stack",
        showlegend=True,
        meta=STEP_AXIS_META,
    )
    lengths = np.diff(starts, append=len(steps))
    sums = {band.name: np.nansum(band.values * lengths) for band in stack}
    total = sum(sums.values())
    shares = [f"{name} {part / total:.0%}" for name, part in sums.items() if total]
    return Chart(
        title,
        " · ".join(shares),
        {"data": data, "layout": layout},
        notes=[note.strip() for note in (*notes, *rank_note(history))],
    )


def _step_time_without_phases(title: str, why: str, history: History, choices: Choices) -> Chart:
    """A plain line of the total step time, with a note on why there are no phases."""
    plot = Plot(history, choices).panel("Time (ms)", rangemode="tozero").add("time/step_ms", "Step")
    return plot.chart(title, notes=[why])


def _select_sampled_steps(history: History, steps: Steps, parts: dict[str, Floats]) -> Steps:
    """The indices at which a bucket of steps may start, so that every bucket contains a step with phase times.

    Records can be sparse: when steps are very short, only the sampled steps have forward, backward, optimizer and other
    times. Deep steps are then slower than the rest and over-represented among the steps with phases, so their phase
    times are replaced with NaN in ``parts``.
    """
    keys = [key for key in _PHASES if key in parts and key != "time/data_ms"]
    has_phases = np.isfinite([parts[key] for key in keys]).any(axis=0) if keys else np.ones(len(steps), dtype=bool)
    if not has_phases.any() or (has_phases.all() and 2 * len(steps) > steps[-1] - steps[0]):
        return np.arange(len(steps))
    if deep := history.scalars.get("memory/parameters_bytes"):
        unrepresentative = np.isin(steps, deep.arrays()[0]) & ~np.isin(steps + 1, steps[has_phases])
        if (has_phases & ~unrepresentative).any():
            has_phases &= ~unrepresentative
            parts.update({key: np.where(unrepresentative, np.nan, parts[key]) for key in keys})
    return np.append(0, np.flatnonzero(has_phases)[1:])


def step_time_histogram(history: History, choices: Choices) -> Chart:
    """A histogram of the step times inside the zoom, for each compared run."""
    title, theme, runs = "Step-time distribution", choices.theme, plotted_runs(history, choices)
    samples = [(run, times) for run in runs if len(times := _step_times(run.history, choices))]
    if not samples and history.scalars.get("time/step_ms"):
        return Chart(title, missing=f"No step{' in the zoom' if choices.window else ''} has a time.")
    if not samples:
        return Chart(title, missing=why_missing(history, "time/step_ms"))
    everything = np.concatenate([times for _, times in samples])
    # Leave out outliers: a warm-up step can be a hundred times slower, and would squeeze the rest into one bar.
    cutoff = max(2 * np.quantile(times, 0.95, method="lower") for _, times in samples)
    inside = everything[everything <= cutoff] if cutoff > 0 else everything
    edges = np.histogram_bin_edges(inside, min(_MAX_BINS, max(len(inside) // 4, 5)))
    data = []
    for run, times in samples:
        shape: dict[str, Any] = {"type": "bar", "marker": {"color": run.colour}}
        if len(runs) > 1:  # bars would hide each other
            shape = {"type": "scatter", "mode": "lines", "line": {"color": run.colour, "width": 2, "shape": "hvh"}}
        shares = {
            "x": ((edges[:-1] + edges[1:]) / 2).tolist(),
            "y": to_json_values(np.histogram(times, edges)[0] / len(times)),
        }
        hover = {"customdata": to_json_values(np.stack([edges[:-1], edges[1:]], axis=1)), "hovertemplate": _BIN_HOVER}
        data.append({"name": run.label} | shape | shares | hover)
    layout = theme.layout(
        xaxis=theme.axis("Step time (ms)", showgrid=False, showline=True),
        yaxis=theme.axis("Share of steps", tickformat=".1~%", rangemode="tozero"),
        bargap=0.08,
        showlegend=len(runs) > 1,
    )
    subtitle = "Median " + " against ".join(format_ms(np.median(times)) for _, times in samples) + "."
    if len(runs) == 1:
        subtitle = (
            f"{subtitle[:-1]}; 95% of {len(everything):,} steps within {format_ms(np.quantile(everything, 0.95))}."
        )
    notes = []
    if beyond := len(everything) - len(inside):
        notes.append(f"Beyond the axis: {beyond:,} of {len(everything):,} steps, up to {format_ms(everything.max())}.")
    if choices.window:
        notes.append("Of the steps in the zoom.")
    return Chart(title, subtitle, {"data": data, "layout": layout}, notes=notes, compares=True)


def _step_times(history: History, choices: Choices) -> Floats:
    if not (series := history.scalars.get("time/step_ms")):
        return np.empty(0)
    steps, times = series.arrays()
    first, last = choices.window or (steps[0], steps[-1])
    return times[(steps >= first) & (steps <= last) & np.isfinite(times)]


def _bucket_centres(steps: Steps, starts: Steps) -> Steps:
    """The middle step of each bucket. The outer two use the first and last step, so that the areas fill the axis."""
    centres = steps[(starts + np.append(starts[1:], len(steps)) - 1) // 2]
    centres[[0, -1]] = steps[[0, -1]]
    return centres


def _bucket_means(values: Floats, starts: Steps) -> Floats:
    """The mean of each bucket's measured values, or NaN for a bucket with none."""
    counts = np.add.reduceat(np.isfinite(values), starts, dtype=np.int64)
    return np.add.reduceat(np.nan_to_num(values), starts) / np.where(counts, counts, np.nan)
