"""How far a run has got, and when it will end."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

_WINDOW_S = 300.0  # rates are taken over this much recent time, so that they follow a change of speed
_SPACING_S = 1.0  # between points in the window, which keeps it small when steps are short
_PAUSE_FACTOR = 3.0  # a gap between steps this many times as long as both its neighbours has an evaluation or a save


class _Point(NamedTuple):
    """The totals at one step's end."""

    clock: float
    step: int
    tokens: float
    worked_s: float  # since the first step, without pauses


class Progress:
    """Counts toward a token budget or a number of steps. Rates come from this process's recent wall-clock time.

    Evaluations and saves may be rarer than the window is long. So the ETA uses the window's rate without those pauses,
    and adds the share of time that they have taken since this process's first step.
    """

    def __init__(
        self,
        tokens_before: float | None,
        epochs_before: float | None,
        token_budget: int | None,
        total_steps: int | None,
    ) -> None:
        self._tokens = tokens_before  # None from the first step whose tokens are unknown
        self._epochs = epochs_before
        self._token_budget = token_budget
        self._total_steps = total_steps
        self._window: deque[_Point] = deque()
        self._last_step_at: float | None = None
        self._last_work_s = 0.0  # the latest gap between steps, less any pause
        self._possible_pause_s = 0.0  # in the latest gap; the next gap shows whether steps have just become slower
        self._worked_s = self._paused_s = 0.0
        self._new_tokens = 0.0  # in this process, which a rate needs even where the total is unknown
        self._counts_tokens = False
        self._stalled = False

    def end_epoch(self) -> dict[str, float]:
        """Count an epoch. Returns its scalar, or nothing if the count before a resume is unknown."""
        if self._epochs is None:
            return {}
        self._epochs += 1
        return {"train/epoch": self._epochs}

    def stall(self) -> dict[str, float]:
        """The zero rates to record during a stall. The stall's time is left out of the ETA."""
        self._stalled = True
        return {"progress/steps_per_s": 0.0} | ({"progress/tokens_per_s": 0.0} if self._counts_tokens else {})

    def advance(self, step: int, tokens: float | None, clock: float) -> dict[str, float]:
        """Count a finished step, and return its progress scalars."""
        self._tokens = None if self._tokens is None or tokens is None else self._tokens + tokens
        self._new_tokens, self._counts_tokens = self._new_tokens + (tokens or 0.0), tokens is not None
        self._split_gap(clock)
        window = self._window
        if not window or clock - window[-1].clock >= _SPACING_S:
            window.append(_Point(clock, step, self._new_tokens, self._worked_s))
        while len(window) > 2 and clock - window[1].clock >= _WINDOW_S:
            window.popleft()
        oldest = window[0]

        scalars = {} if self._tokens is None else {"progress/tokens": self._tokens}
        if clock > oldest.clock:
            scalars["progress/steps_per_s"] = (step - oldest.step) / (clock - oldest.clock)
            if self._counts_tokens:
                scalars["progress/tokens_per_s"] = (self._new_tokens - oldest.tokens) / (clock - oldest.clock)
        if self._token_budget and self._tokens is not None:
            done, gained, total = self._tokens, self._new_tokens - oldest.tokens, self._token_budget
        elif self._total_steps:
            done, gained, total = step, step - oldest.step, self._total_steps
        else:
            return scalars
        scalars["progress/fraction"] = min(done / total, 1.0)
        if gained > 0 and self._worked_s > oldest.worked_s:
            work_s = max(total - done, 0) * (self._worked_s - oldest.worked_s) / gained
            scalars["progress/eta_s"] = work_s * (1 + (self._paused_s + self._possible_pause_s) / self._worked_s)
        return scalars

    def _split_gap(self, clock: float) -> None:
        """Divide the time since the last step into work and pause."""
        last, self._last_step_at = self._last_step_at, clock
        stalled, self._stalled = self._stalled, False
        if last is None:
            return
        gap_s, previous_s = clock - last, self._last_work_s
        if self._possible_pause_s:
            if gap_s * _PAUSE_FACTOR < previous_s + self._possible_pause_s:
                self._paused_s += self._possible_pause_s
            else:
                self._worked_s += self._possible_pause_s
                previous_s += self._possible_pause_s
        is_long = previous_s > 0 and (stalled or gap_s > _PAUSE_FACTOR * previous_s)
        self._last_work_s = previous_s if is_long else gap_s
        self._possible_pause_s = gap_s - previous_s if is_long and not stalled else 0.0
        self._worked_s += self._last_work_s
