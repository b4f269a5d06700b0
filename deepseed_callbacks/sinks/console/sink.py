"""A line every so often, each alert as it comes, a summary of each epoch, and a verdict at the end."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ...alerts.words import amount, duration, ms, size
from ...core.schema import Record
from ...core.sink import Sink
from .output import describe, say
from .stats import Tally
from .verdict import verdict

_FIRST_GAP_S, _LONGEST_GAP_S = 10.0, 60.0  # between lines
_EPOCHS_IN_FULL = 20  # after these, short epochs are summarised together
_BAR = 10


class ConsoleSink(Sink):
    patient = True

    def __init__(self) -> None:
        self._tally: Tally | None = None

    def open(self, meta: Mapping[str, Any]) -> None:
        self._meta = meta
        self._tally = None if meta.get("first_step") is None else Tally()  # None: the verdict has been given
        self._next_line = self._next_epoch = -math.inf
        self._gap_s = _FIRST_GAP_S
        self._epochs = 0
        self._epoch_loss: float | None = None
        self._epoch_memory: dict[str, float] = {}

    def write(self, record: Record) -> None:
        if (tally := self._tally) is None:
            return
        trained = tally.add(record)
        for alert in record.alerts:
            say(f"DeepSeed {describe(alert)}", alert.severity)
        if record.scalars.get("progress/steps_per_s") == 0:
            say(self._line(tally, record.step, stalled=True))
        elif trained and record.time >= self._next_line:
            say(self._line(tally, record.step))
            self._next_line, self._gap_s = record.time + self._gap_s, min(self._gap_s * 1.25, _LONGEST_GAP_S)
        if "train/epoch" in record.scalars and (self._epochs < _EPOCHS_IN_FULL or record.time >= self._next_epoch):
            say(self._epoch(tally, record.scalars["train/epoch"]))
            self._epochs, self._next_epoch = self._epochs + 1, record.time + self._gap_s

    def _line(self, tally: Tally, step: int, stalled: bool = False) -> str:
        latest, total = tally.latest, self._meta.get("total_steps")
        parts = [f"DeepSeed step {step}" + (f"/{total}" if total else "")]
        if tally.loss is not None:
            parts.append(f"loss {tally.loss:.4g}")
        if stalled:
            parts.append("stalled")
        elif (step_ms := tally.take_step_ms()) is not None:
            parts.append(f"{ms(step_ms)}/step")
        for key, unit in (
            ("progress/tokens_per_s", "tok/s"),
            ("throughput/tokens_per_s", "tok/s"),
            ("progress/steps_per_s", "steps/s"),
        ):
            if key in latest:
                parts.append(f"{amount(latest[key])} {unit}")
                break
        if "host/cpu" in latest and not stalled:
            parts.append(f"CPU {latest['host/cpu']:.0f}%")
        parts += [f"{name} {size(value)}" for name, value in tally.memory().items()]
        if (fraction := latest.get("progress/fraction")) is not None:
            budget, tokens = self._meta.get("token_budget"), latest.get("progress/tokens")
            bar = f"[{'#' * int(fraction * _BAR):-<{_BAR}}] {int(fraction * 100 + 1e-9)}%"
            bar += f" {amount(tokens)}/{amount(budget)} tok" if budget and tokens is not None else ""
            eta = None if stalled or fraction >= 1 else latest.get("progress/eta_s")
            parts.append(bar + ("" if eta is None else f" ETA {duration(max(round(eta), 1))}"))
        return " | ".join(parts)

    def _epoch(self, tally: Tally, epoch: float) -> str:
        parts = [f"DeepSeed epoch {epoch:.4g}"]
        loss, before = tally.take_epoch_loss(), self._epoch_loss
        if loss is not None:
            parts.append(f"mean loss {loss:.4g}{_trend(before, loss)}")
            self._epoch_loss = loss
        memory = tally.memory()
        for name, value in memory.items():
            change = value - self._epoch_memory.get(name, tally.first_memory.get(name, value))
            parts.append(f"{name} {size(value)} ({'-' if change < 0 else '+'}{size(abs(change))})")
        self._epoch_memory = memory
        return " | ".join(parts)

    def close(self) -> None:
        tally, self._tally = self._tally, None
        if tally is not None and (tally.steps or tally.alerts):
            say(verdict(tally, self._meta))


def _trend(before: float | None, loss: float) -> str:
    if not before or not math.isfinite(before + loss):
        return ""
    change = (loss - before) / abs(before)
    if abs(change) < 0.005:
        return ", flat"
    return f", {'down' if change < 0 else 'up'} {abs(change):.1%} from {before:.4g}"
