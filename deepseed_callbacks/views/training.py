"""The Overview's charts: training loss, evaluation metrics, gradient norm and learning rate."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..runs.history import History
from .chart import Chart, Choices
from .chart_data import title_with_model, why_missing
from .plot import Plot, plotted_runs
from .smoothing import EMA_ALPHA, ema

_EMA = (f"EMA (α = {EMA_ALPHA})", ema)
_MAX_PANELS = 8
# Metrics that the Trainer reports about the evaluation run itself, such as its speed. They are not plotted.
_EVAL_BOOKKEEPING_SUFFIXES = ("runtime", "_per_second", "_time", "num_tokens", "/epoch")


def training_loss(history: History, choices: Choices) -> Chart:
    plot = _linear_or_log_panel(history, choices, "train/loss", "Loss", 100)
    plot.add("train/loss", "Each step", smooth=_EMA).add("eval/loss", "Validation", 1, points=True)
    subtitle = f"Each step is faint, its EMA (α = {EMA_ALPHA}) bold, and validation a diamond." if plot.compares else ""
    return plot.chart(title_with_model("Training loss", history, choices), subtitle, height=320)


def evaluation(history: History, choices: Choices) -> Chart:
    """The evaluation metrics. Scores between 0 and 1 share a panel, and every other metric has its own."""
    title, plot = title_with_model("Evaluation", history, choices), Plot(history, choices)
    keys = [key for key in plot.keys() if key.startswith("eval/") and not key.endswith(_EVAL_BOOKKEEPING_SUFFIXES)]  # noqa: SIM118
    keys = [key for key in keys if key != "eval/loss"] or keys
    if not keys:
        how = 'Metrics come from the framework\'s evaluation, or from monitor.log({"eval/accuracy": …}).'
        return Chart(title, how if len(history.times) else "", missing=why_missing(history, "eval/*"))
    scores = [key for key in keys if "loss" not in key and _is_score(history, choices, key)]
    together = scores if 1 < len(scores) <= len(choices.theme.series) and not plot.compares else []
    if together:
        plot.panel("Score")
        for hue, key in enumerate(together):
            plot.add(key, key.removeprefix("eval/"), hue)
    apart = [key for key in keys if key not in together]
    for index, key in enumerate(apart[:_MAX_PANELS]):
        name = key.removeprefix("eval/")
        plot.panel(name).add(key, name, (len(together) + index) % len(choices.theme.series))
    left_out = apart[_MAX_PANELS:]
    return plot.chart(title, notes=[f"No room for {len(left_out)} more, from {left_out[0]} on."] if left_out else [])


def total_gradient_norm(history: History, choices: Choices) -> Chart:
    plot = _linear_or_log_panel(history, choices, "train/grad_norm", "L2 norm", 30, rangemode="tozero")
    return plot.add("train/grad_norm", "Gradient norm").chart("Gradient norm", "The whole model's, before clipping.")


def learning_rate(history: History, choices: Choices) -> Chart:
    plot = Plot(history, choices).panel("Learning rate", "%{y:.3~e}", rangemode="tozero", tickformat=".3~e")
    return plot.add("train/lr", "Learning rate").chart("Learning rate", "Of the first parameter group.")


def _linear_or_log_panel(
    history: History, choices: Choices, key: str, title: str, max_ratio: float, **linear: Any
) -> Plot:
    """A plot with one panel, on a log scale if the values are positive and span more than ``max_ratio``.

    On a linear scale, an exploding value would flatten everything before it.
    """
    values, plot = _finite_values(history, choices, key), Plot(history, choices)
    if not (len(values) and values.max() > max_ratio * values.min() > 0):
        return plot.panel(title, **linear)
    return plot.panel(f"{title} (log scale)", type="log", dtick=1 if values.max() < 1e7 * values.min() else None)


def _finite_values(history: History, choices: Choices, key: str) -> np.ndarray:
    found = [series.arrays()[1] for run in plotted_runs(history, choices) if (series := run.history.scalars.get(key))]
    values = np.concatenate([np.empty(0), *found])
    return values[np.isfinite(values)]


def _is_score(history: History, choices: Choices, key: str) -> bool:
    values = _finite_values(history, choices, key)
    return bool(((values >= 0) & (values <= 1)).all())
