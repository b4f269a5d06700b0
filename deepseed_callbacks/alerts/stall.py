"""The alert for a training thread that has stopped making progress."""

from __future__ import annotations

import re
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable

from ..core.schema import Alert, Record
from .formatting import duration
from .rule import Rule, RuleContext, SignalsByRank

# The names of functions that can take minutes in a healthy run.
_SLOW_WORK = re.compile(r"save|evaluat|validat|predict|generate|compile|push_to_hub|upload")
_INTERACTIVE_SHELLS = re.compile(r"ipykernel|IPython|_pyrepl")  # in file names
_RUNS_CELL = ("run_code", "runcode")  # a shell with neither function on its stack is waiting for input
_MAX_FRAMES = 12  # innermost stack frames quoted in the hint


class Stall(Rule):
    """Detects a hang from the training thread's `Heartbeat`, and quotes that thread's stack.

    A silence is the time since the training thread's last event. No record comes during a hang, so the check runs in
    `tick`, and `examine` only collects step times.
    """

    kind = "stall"
    reads = ("time/step_ms",)

    MIN_S = 30.0  # of silence; shorter pauses are common in healthy runs
    OVER_STEP = 10.0  # times the longest recent step, so that long steps are no stall
    OVER_SILENCE = 2.0  # times the longest earlier silence that ended without an alert, so that regular pauses pass
    SLOW_WORK_S = 600.0  # allowed until a step time is known, and in evaluation, saving or compilation
    REPEAT_S = 60.0  # between records of a zero rate, which make the stall show in charts
    RECENT_STEPS = 100  # step times kept for OVER_STEP

    def __init__(self, run: RuleContext) -> None:
        super().__init__(run)
        self._steps_ms: deque[float] = deque(maxlen=self.RECENT_STEPS)
        self._silence = (run.heartbeat.at, 0.0)  # since when, and for how long so far
        self._longest_silence_s = 0.0
        self._stalled_after: int | None = None  # the last step that had ended when the latest stall began
        self._next_record_at = 0.0

    def examine(self, record: Record, signals: SignalsByRank) -> None:
        if (step_ms := record.scalars.get("time/step_ms")) is not None:
            stalled = self._stalled_after is not None and record.step == self._stalled_after + 1
            if not stalled and record.step > self.run.steps_before + 1:
                self._steps_ms.append(step_ms)

    def tick(self, take_alerts: Callable[[], list[Alert]]) -> list[Record]:
        """Called about once a second on the background thread.

        During a stall it returns a record with zero rates every `REPEAT_S`. The first such record has the alert.
        """
        heartbeat = self.run.heartbeat
        at, last_step, now = heartbeat.at, heartbeat.last_step, heartbeat.clock()
        if last_step == self._stalled_after:
            self._silence = (at, 0.0)
        else:
            if at != self._silence[0]:
                self._longest_silence_s = max(self._longest_silence_s, self._silence[1])
            self._silence = (at, now - at)
            if now - at < self.MIN_S or not self._raise_if_stalled(last_step, now - at):
                return []
            self._stalled_after, self._next_record_at, self._silence = last_step, now, (at, 0.0)
        if now < self._next_record_at:
            return []
        self._next_record_at = now + self.REPEAT_S
        return [Record(last_step, time.time(), self.run.progress.stall(), alerts=tuple(take_alerts()))]

    def _raise_if_stalled(self, last_step: int, silent_s: float) -> bool:
        """Raise the alert unless the silence has a harmless explanation. Returns whether it was raised."""
        heartbeat, total = self.run.heartbeat, self.run.meta.get("total_steps")
        longest_step_s = max(self._steps_ms, default=0.0) / 1000
        if silent_s < max(self.OVER_STEP * longest_step_s, self.OVER_SILENCE * self._longest_silence_s):
            return False
        frame = sys._current_frames().get(heartbeat.thread_id)
        if frame is None or (total and last_step >= total):  # training is over, and the monitor was left open
            return False
        stack = traceback.extract_stack(frame)
        interactive = any(_INTERACTIVE_SHELLS.search(each.filename) for each in stack)
        if interactive and not any(each.name in _RUNS_CELL for each in stack):
            return False
        slow_work = (
            not self._steps_ms or heartbeat.phase == "idle" or any(_SLOW_WORK.search(each.name) for each in stack)
        )
        if slow_work and silent_s < self.SLOW_WORK_S:
            return False
        usual = f", where no recent step took more than {duration(longest_step_s)}" if longest_step_s else ""
        phase = "in evaluation or saving, " if heartbeat.phase == "idle" else f"in the {heartbeat.phase} phase, "
        innermost = stack[-1]
        self.alert(
            last_step + 1,
            f"nothing has happened for {duration(silent_s)}{usual}; training{self.on_rank(0)} is {phase}in "
            f"{innermost.name} ({innermost.filename}:{innermost.lineno})",
            "In a loader, look for a dead worker or a hung disk. In a collective, another rank has died or taken a "
            "different path.\nThe training thread's stack:\n"
            + "".join(traceback.format_list(stack[-_MAX_FRAMES:])).rstrip(),
        )
        return True
