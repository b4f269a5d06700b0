"""Charts across a job's ranks: a rank × step heatmap of any scalar, and each rank's memory beside the ZeRO formula."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.schema import CATALOGUE
from ..runs.downsample import pool_rows
from ..runs.history import History
from .chart import Chart, Choices, Control, choose_step
from .chart_data import LayerTable, grid_table, meta_section, stated_reason, why_missing
from .heatmap import table_heatmap
from .labels import byte_unit, finite_max, format_bytes, layer_axis, layer_height, layer_labels, to_json_values
from .memory import MEMORY_CATEGORIES, category_colour

_MAX_ROWS = 128  # so that a row is several pixels tall
_MAX_BARS = 16  # with more ranks, only the fullest ones and the emptiest are drawn
_CATEGORIES = MEMORY_CATEGORIES | {"memory/offloaded_bytes": "Offloaded to host"}
_THEORY = "Theory"


def rank_heatmap(history: History, choices: Choices) -> Chart:
    """A rank × step heatmap of the scalar picked from a menu."""
    title, order = "Ranks", {key: index for index, key in enumerate(CATALOGUE)}
    keys = sorted(history.ranks, key=lambda key: (not key.startswith("time/"), order.get(key, len(order))))
    key = choices.key if choices.key in keys else keys[0] if keys else "time/step_ms"
    table = grid_table(history.ranks.get(key), choices.window)
    if table is None:
        single_process = meta_section(history, "hardware").get("world_size") == 1 and len(history.times)
        reason = "This run has one process." if single_process else why_missing(history, "per-rank values")
        return Chart(title, "Each rank's times, memory and loss, side by side.", missing=reason)
    notes = _outlier_rank_note(table)
    ranks = np.array(table.layers, dtype=np.int64)
    rows = pool_rows(ranks, table.values.T, table.measured.T, _MAX_ROWS)
    spans = zip(rows.first_steps, rows.last_steps, strict=True)
    names = [f"Rank {first}" if first == last else f"Ranks {first}–{last}" for first, last in spans]
    if len(names) < len(ranks):
        notes.append(f"{len(ranks):,} ranks in {len(names)} rows. A row keeps the rank that stands out in it.")
    table = LayerTable(table.steps, names, rows.values.T, rows.measured.T)
    subtitle = (
        "" if key in ("train/loss", "time/comm_ms", "time/step_ms") or key not in CATALOGUE else CATALOGUE[key].meaning
    )
    chart = table_heatmap(table, choices.theme, key, f"{key} by rank", subtitle, "spread")
    menu = Control("select", "key", "Metric", key, [(key, key) for key in keys])
    return replace(chart, notes=[*notes, *chart.notes], controls=[menu])


def _outlier_rank_note(table: LayerTable) -> list[str]:
    """Name the rank with the highest mean if it is over 5% above the others' median, since merged rows hide it."""
    finite = np.isfinite(table.values)
    means = np.sum(table.values, axis=0, where=finite) / np.where(finite.any(axis=0), finite.sum(axis=0), np.nan)
    if np.isfinite(means).sum() < 2:
        return []
    highest = int(np.nanargmax(means))
    others = np.nanmedian(np.delete(means, highest))
    if not means[highest] > 1.05 * others > 0:
        return []
    return [f"Rank {table.layers[highest]} is highest on average: {means[highest] / others:.2f} × the others' median."]


def memory_by_rank(history: History, choices: Choices) -> Chart:
    """Each rank's memory by category at one step, as stacked bars, with a bar for the ZeRO formula if it applies."""
    theme, sharding = choices.theme, meta_section(history, "sharding")
    tables = {key: table for key in _CATEGORIES if (table := _memory_table(history, key))}
    title = f"{_sharding_name(sharding)} memory by rank" if sharding else "Memory breakdown"
    if not tables:
        return Chart(title, missing=why_missing(history, *MEMORY_CATEGORIES))
    steps = np.unique(np.concatenate([table.steps for table in tables.values()]))
    step, slider = choose_step(steps.tolist(), choices.step)
    bytes_by_rank: dict[str, dict[str, float]] = {}  # rank → key → bytes
    for key, table in tables.items():
        for row in table.values[table.steps == step]:
            for rank, size in zip(table.layers, row.tolist(), strict=True):
                if math.isfinite(size):
                    bytes_by_rank.setdefault(rank, {})[key] = size
    by_size = sorted(bytes_by_rank, key=lambda rank: -sum(bytes_by_rank[rank].values()))
    if not by_size:
        return Chart(title, missing="No rank measured its memory at this step.", controls=[slider])
    shown = {*by_size[: _MAX_BARS - 1], by_size[-1]}
    bars = {f"Rank {rank}": bytes_by_rank[rank] for rank in sorted(shown, key=int)}
    notes = (
        [f"The {len(shown) - 1} fullest of {len(bytes_by_rank):,} ranks, and the emptiest."]
        if len(shown) < len(bytes_by_rank)
        else []
    )
    world = meta_section(history, "hardware").get("world_size")
    if isinstance(world, int) and len(bytes_by_rank) < world:
        notes.append(f"Not reported at this step: {world - len(bytes_by_rank):,} of {world:,} ranks.")
    if sharding:
        notes += [f"{name}: {reason}" for key, name in _CATEGORIES.items() if (reason := stated_reason(history, key))]
    if theory := _theoretical_bytes(sharding):
        bars[_THEORY] = theory
        notes += _theory_note(by_size[0], bytes_by_rank[by_size[0]], theory)

    unit, size = byte_unit(max(sum(parts.values()) for parts in bars.values()))
    data = []
    for key, name in _CATEGORIES.items():
        values = np.array([parts.get(key, np.nan) for parts in bars.values()])
        if finite_max(values):
            pattern = {
                "shape": ["/" * (bar == _THEORY) for bar in bars],
                "fgcolor": theme.surface,
                "fillmode": "overlay",
            }
            kinds = ["in theory" if bar == _THEORY else "measured" for bar in bars]
            data.append(
                {
                    "type": "bar",
                    "orientation": "h",
                    "name": name,
                    "y": layer_labels(list(bars)),
                    "x": to_json_values(values / size),
                    "customdata": [
                        f"{format_bytes(np.nan_to_num(n))} {kind}" for n, kind in zip(values, kinds, strict=True)
                    ],
                    "marker": {"color": category_colour(theme, key), "pattern": pattern, "line": {"width": 0}},
                    "hovertemplate": f"<b>%{{customdata}}</b><br>{name}<br>%{{y}}<extra></extra>",
                }
            )
    layout = theme.layout(
        min(layer_height(len(bars)), 96 + 40 * len(bars)),
        xaxis=theme.axis(f"Memory ({unit})", rangemode="tozero"),
        yaxis=layer_axis(theme, list(bars)),
        barmode="stack",
        bargap=0.3,
        showlegend=True,
    )
    subtitle = f"Measured at step {step:,}."
    if theory:
        subtitle += " The hatched bar is no measurement: it is the ZeRO paper's formula for one rank's model state."
    return Chart(title, subtitle, {"data": data, "layout": layout}, notes=notes, controls=[slider])


def _memory_table(history: History, key: str) -> LayerTable | None:
    """A memory metric by step and rank. Without per-rank values, the run's scalar is used, which is rank 0's."""
    if key in history.ranks or not history.scalars.get(key):
        return grid_table(history.ranks.get(key))
    steps, values = history.scalars[key].arrays()
    return LayerTable(steps, ["0"], values[:, None], np.ones((len(steps), 1), dtype=bool))


def _sharding_name(sharding: Mapping[str, Any]) -> str:
    kind = str(sharding.get("kind", "Sharded"))
    name = f"ZeRO-{sharding.get('stage', '?')}" if kind == "ZeRO" else kind
    return f"{name} with offload:" if sharding.get("offload") else name


def _theoretical_bytes(sharding: Mapping[str, Any]) -> dict[str, float]:
    """One rank's bytes by category according to the ZeRO formula, as recorded in the run's metadata."""
    given = sharding.get("theory")
    sizes = {f"memory/{key}": size for key, size in given.items()} if isinstance(given, Mapping) else {}
    return {key: sizes[key] for key in _CATEGORIES if isinstance(sizes.get(key), int | float)}


def _theory_note(rank: str, measured: Mapping[str, float], theory: Mapping[str, float]) -> list[str]:
    pairs = [
        f"{_CATEGORIES[key].lower()} {format_bytes(measured[key])} (theory {format_bytes(size)})"
        for key, size in theory.items()
        if key in measured
    ]
    return [f"Measured on rank {rank}, the fullest: {', '.join(pairs)}."] if pairs else []
