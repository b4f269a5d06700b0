"""Decides which steps are deep, so that our cost stays within its budget."""

from __future__ import annotations

import math
from collections import deque
from statistics import median_low
from typing import Literal

_LEAST_SHARE = 0.25  # of the budget, for the costlier kinds of step, however much the commonest uses
_HEADROOM = 0.8  # part of our cost cannot be timed, such as the caches that we disturb
_EXTRA_SHARE = 0.25  # of the budget, for work that a probe would like to do on every step

# When steps turn slower, a few deep steps in a row let the rules name the layer without waiting for the next interval.
_CLOSE_LOOK_STEPS = 4
_SLOWER = 1.5
_RECENT = 6  # steps that must all be slower
_INTERVALS_PER_LOOK = 32  # which keeps the looks to an eighth of the deep steps


def _typical(costs: deque[float]) -> float:
    return median_low(costs) if costs else 0.0


def _interval(extra_s: float, left_s: float) -> int:
    """The least power of two of steps that together have ``extra_s`` to spare."""
    return 1 if extra_s <= left_s else 1 << math.ceil(math.log2(extra_s / left_s))


class OverheadController:
    """Counts our cost against the training time, and spaces the costlier steps."""

    def __init__(self, every: Literal["auto"] | int, budget: float) -> None:
        self._every = every
        self._budget = budget * _HEADROOM
        self._step_s: deque[float] = deque(maxlen=31)
        self._plain_cost_s: deque[float] = deque(maxlen=31)
        self._deep_cost_s: deque[float] = deque(maxlen=3)
        self._interval = 1
        self._steps = 0
        self._spent_s = 0.0
        self._trained_s = 0.0
        self._background_s = 0.0
        self.typical_s = 0.0
        self._slower = 0  # steps in a row
        self._looks = 2.0  # how many are affordable now
        self._look_until = 0
        self._next = 0  # the first index not yet asked about, which runs ahead of the finished steps

    def is_deep(self, index: int) -> bool:
        """Whether the step that follows ``index`` steps of this start is deep."""
        if self._every != "auto":
            return index % self._every == 0
        self._next = index + 1
        if index < self._look_until:
            return True
        # The powers of two below the interval give a short run its charts, at a cost that fades.
        return index % self._interval == 0 or (index < self._interval and index & (index - 1) == 0)

    def observe(self, deep: bool, cost_s: float, step_s: float, background_s: float) -> None:
        """Take a finished step. ``background_s`` is our threads' CPU time since the start."""
        self._count(1, cost_s, step_s)
        self._background_s = background_s
        self._step_s.append(step_s)
        (self._deep_cost_s if deep else self._plain_cost_s).append(cost_s)
        if deep or self._steps % 16 == 0:
            self._plan()
        if not deep:
            self._slower = self._slower + 1 if step_s > _SLOWER * self.typical_s else 0
            if self._slower == _RECENT and self._looks >= 1:
                self._looks -= 1
                self._look_until = self._next + _CLOSE_LOOK_STEPS

    def can_afford(self, cost_s: float) -> bool:
        """Whether this much more on every step is a small part of the budget."""
        return cost_s < self._budget * _EXTRA_SHARE * self.typical_s

    @property
    def overhead(self) -> float | None:
        return (self._spent_s + self._background_s) / self._trained_s if self._trained_s > 0 else None

    def _count(self, steps: int, cost_s: float, steps_s: float) -> None:
        self._steps += steps
        self._spent_s += cost_s
        self._trained_s += steps_s
        self._looks = min(self._looks + steps / (_INTERVALS_PER_LOOK * self._interval), 2.0)

    def _plan(self) -> None:
        self.typical_s = median_low(self._step_s)
        allowed = self._budget * self.typical_s
        if allowed <= 0 or not self._deep_cost_s:
            return
        plain, deep = _typical(self._plain_cost_s), _typical(self._deep_cost_s)
        background, least = self._background_s / self._steps, allowed * _LEAST_SHARE
        left = allowed - background - plain
        self._interval = _interval(deep - plain, max(left, least))
