"""The end of a run in a few lines."""

from __future__ import annotations

import shlex
import sys
import textwrap
from collections.abc import Mapping
from typing import Any

from ...alerts.engine import RULES
from ...alerts.words import amount, duration, ms, plural, size
from ...core.schema import Alert
from .output import describe
from .stats import PHASES, Tally

_SEVERITIES = ("error", "warning", "info")
_KINDS = [rule.kind for rule in RULES]
_CATEGORIES = ("parameters", "gradients", "optimizer", "activations", "buckets", "offloaded")
_MOST_FINDINGS = 10
_SHORT_RUN = 500  # steps
_LABEL = 10  # columns


def verdict(tally: Tally, meta: Mapping[str, Any]) -> str:
    rows = {
        "time": _time(tally),
        "layers": _layers(tally),
        "memory": _memory(tally),
        "findings": _findings(tally.alerts),
        "cost": _cost(tally, meta),
        "charts": _charts(meta),
    }
    body = (f"{label:<{_LABEL}}{textwrap.indent(text, ' ' * _LABEL).lstrip()}" for label, text in rows.items() if text)
    return f"DeepSeed verdict: {_headline(tally, meta)}\n" + textwrap.indent("\n".join(body), "  ")


def _headline(tally: Tally, meta: Mapping[str, Any]) -> str:
    parts = [plural(tally.steps, "step") + (f" in {duration(tally.ended - tally.began)}" if tally.steps else "")]
    if "progress/tokens" in tally.latest:
        resumed = (meta.get("first_step") or 1) > 1
        parts.append(f"{amount(tally.latest['progress/tokens'])} tokens" + (" in the whole run" if resumed else ""))
    if tally.first_loss is not None and tally.loss is not None:
        parts.append(f"loss {tally.first_loss:.4g} -> {tally.loss:.4g} (smoothed)")
    return ", ".join(parts)


def _time(tally: Tally) -> str:
    if not tally.mean_step_ms:
        return ""
    parts = {phase: tally.phase_ms[phase] / whole for phase in PHASES if (whole := tally.phase_of_ms.get(phase))}
    shares = ", ".join(f"{phase} {parts[phase]:.0%}" for phase in sorted(parts, key=lambda phase: -parts[phase]))
    text = f"{ms(tally.mean_step_ms)} a step" + (f": {shares}" if shares else "")
    wall_s = tally.ended - tally.began
    rest_s = wall_s - tally.mean_step_ms * tally.steps / 1000
    if tally.timed_steps > 0.9 * tally.steps and rest_s > 0.02 * wall_s > 0:
        text += f"; {duration(rest_s)} more outside steps, as in evaluation and saving"
    return text


def _layers(tally: Tally) -> str:
    times, total = tally.layer_ms, sum(tally.layer_ms.values())
    if not total or len(times) < 2:
        return ""
    slowest = sorted(times, key=lambda layer: -times[layer])[:3]
    return "most time in " + ", ".join(f"{layer} {times[layer] / total:.0%}" for layer in slowest)


def _memory(tally: Tally) -> str:
    latest = tally.latest
    sizes = {name: value for name in _CATEGORIES if (value := latest.get(f"memory/{name}_bytes"))}
    peaks = {"VRAM": latest.get("memory/peak_since_start_bytes"), "RAM": tally.peak_ram}
    parts = (
        ", ".join(f"{name} {size(sizes[name])}" for name in sorted(sizes, key=lambda name: -sizes[name])),
        ", ".join(f"peak {name} {size(peak)}" for name, peak in peaks.items() if peak),
    )
    return "; ".join(filter(None, parts))


def _cost(tally: Tally, meta: Mapping[str, Any]) -> str:
    overhead, options = tally.latest.get("monitor/overhead"), meta.get("options", {})
    if overhead is None:
        return ""
    early = options.get("every") == "auto" and overhead > options["overhead_budget"] and tally.steps < _SHORT_RUN
    note = "; it looks closely at a run's first steps, and costs less in a longer one" if early else ""
    return f"DeepSeed took {overhead:.2%} of the training time{note}"


def _charts(meta: Mapping[str, Any]) -> str:
    if not (log_dir := meta.get("log_dir")):
        return ""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):  # a hosted notebook's user cannot reach a local server
        return f"end a cell with deepseed_callbacks.load_run({log_dir!r})"
    return f"deepseed serve {shlex.quote(log_dir)}"


def _importance(alert: Alert) -> tuple[int, int, int]:
    kind = _KINDS.index(alert.kind) if alert.kind in _KINDS else len(_KINDS)
    return _SEVERITIES.index(alert.severity), kind, alert.step


def _findings(alerts: list[Alert]) -> str:
    """The first alert of each kind and place, most important first."""
    alike: dict[tuple[str, str | None, int | None], list[Alert]] = {}
    for alert in sorted(alerts, key=_importance):
        alike.setdefault((alert.kind, alert.layer, alert.rank), []).append(alert)
    lines = []
    for number, (first, *again) in enumerate(list(alike.values())[:_MOST_FINDINGS], 1):
        head, *hint = describe(first).splitlines()
        lines += [f"{number}. {head}" + (f" (and {plural(len(again), 'more time')})" if again else ""), *hint[:1]]
    if len(alike) > _MOST_FINDINGS:
        lines.append(f"and {len(alike) - _MOST_FINDINGS} more, in the run log")
    return "\n".join(lines) or "none"
