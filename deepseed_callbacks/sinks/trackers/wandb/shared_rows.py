"""Puts our rows into a W&B run that the user also logs to.

A run has one row counter. Committing a row moves it, and W&B drops a later ``log(step=n)`` whose n it has passed.
Nothing tells in advance whether the user will pass a step, or which. So our values ride in the user's rows, one step
of ours in each, and the others wait. What still waits when the run ends can cost nobody a row, and is committed then.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median_low
from typing import Any

from ....core.schema import CATALOGUE, tracker_name
from ..rows import Row

AXIS = "deepseed/step"

_STALE_S = 30.0
_MOST_ROWS = 400  # these may all be committed at once, so they stay under a minute's limits
_MOST_VALUES = 50_000
_SPARE_ROWS = 8  # left to a framework, which can log several times at one step
_WATCHED = (tracker_name("train/loss"), tracker_name("train/grad_norm"))
_ROUTINE = {tracker_name(key) for key in CATALOGUE}


@dataclass
class _Waiting:
    row: Row
    breaks: bool  # whether a value turns non-finite here
    spared: bool = False  # by an earlier condensing


def _is_routine(name: str) -> bool:
    return name in _ROUTINE or name.partition("/")[0] in _ROUTINE


def _condense(stretch: Sequence[_Waiting]) -> list[_Waiting]:
    """A stretch's fullest row, its first NaN, its loss and gradient spikes, and its last evaluation."""
    places = range(len(stretch))
    rows = [each.row for each in stretch]
    deep = [at for at in places if any(name.partition("/")[0] in _ROUTINE for name in rows[at].values)]
    kept = {(deep or places)[-1]}
    kept.update([at for at in places if stretch[at].breaks][:1])
    kept.update([at for at in places if not all(map(_is_routine, rows[at].values))][-1:])
    for name in _WATCHED:
        values = {at: value for at in places if math.isfinite(value := rows[at].values.get(name, math.nan))}
        if values:
            usual, top = median_low(values.values()), max(values, key=values.__getitem__)
            if values[top] - usual > 8 * median_low(abs(value - usual) for value in values.values()):
                kept.add(top)
    return [stretch[at] for at in sorted(kept)]


class SharedRows:
    """Used by our thread, and last by the thread that ends the run."""

    def __init__(self, run: Any, framework_logs: bool) -> None:
        self._run = run
        self._framework_logs = framework_logs
        self._waiting: deque[_Waiting] = deque()
        self._seat: int | None = None  # the counter when we last put values in the open row
        self._broken: set[str] = set()
        self._newest = 0.0
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, rows: Iterable[Row]) -> None:
        with self._lock:
            for row in rows:
                broken = {name for name, value in row.values.items() if not math.isfinite(value)}
                last = self._waiting[-1] if self._waiting else None
                if last is not None and last.row.step == row.step:
                    last.row.values.update(row.values)
                    last.breaks |= bool(broken - self._broken)
                else:
                    self._waiting.append(
                        _Waiting(Row(row.step, row.time, dict(row.values)), bool(broken - self._broken))
                    )
                self._broken = (self._broken - row.values.keys()) | broken
                self._newest = row.time
            self._bound()

    def advance(self, step: int) -> None:
        """Place what can be placed now that training has ended ``step``."""
        with self._lock:
            if not self._waiting:
                return
            counter = self._run.step
            # The Trainer and Lightning pass no step, and a user's code beside them could only pass one that keeps up
            # with training. So the rows below the training step are free.
            free = max(step - counter - _SPARE_ROWS, 0) if self._framework_logs else 0
            if counter == self._seat:
                if not free:
                    return
                self._run.log({}, commit=True)
                free -= 1
            if free < len(self._waiting) - 1:
                self._skip_ahead()
            for _ in range(min(free, len(self._waiting))):
                self._place(commit=True)
            self._seat = None
            if self._waiting:
                self._place(commit=False)
                self._seat = self._run.step  # asked afterwards, since the user may have logged in between

    def commit_all(self) -> None:
        """Only as the run ends."""
        with self._lock:
            if self._waiting:
                self._run.log({}, commit=True)
            while self._waiting:
                self._place(commit=True)

    def _place(self, commit: bool) -> None:
        row = self._waiting[0].row
        self._run.log({**row.values, AXIS: row.step}, commit=commit)
        self._waiting.popleft()

    def _skip_ahead(self) -> None:
        """The user logs less often than we do. Stay near the present."""
        if not self._waiting[0].spared:
            stale = [each for each in self._waiting if each.row.time < self._newest - _STALE_S]
            if stale:
                kept = _condense(stale)
                for each in kept:
                    each.spared = True
                self._waiting = deque(
                    kept + [each for each in self._waiting if each.row.time >= self._newest - _STALE_S]
                )

    def _bound(self) -> None:
        stretches = _MOST_ROWS // 2
        while stretches and (
            len(self._waiting) > _MOST_ROWS or sum(len(each.row.values) for each in self._waiting) > _MOST_VALUES
        ):
            steps = [each.row.step for each in self._waiting]
            width = (max(steps) - min(steps)) // stretches + 1
            groups = groupby(self._waiting, key=lambda each: each.row.step // width)
            self._waiting = deque(each for _, group in groups for each in _condense(list(group)))
            stretches //= 2
