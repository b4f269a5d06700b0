"""Notices a backward pass that the user starts, and the moment when all its gradients are in place."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..cycle import Cycle
from ..hooks import at_backward_end, exits
from .engine import EngineWatch
from .tap import Tap


class BackwardWatch:
    def __init__(self, cycle: Cycle, engine: EngineWatch | None) -> None:
        self.running = False
        self._cycle, self._engine = cycle, engine
        self._tap: Tap | None = None
        self._tapped = False  # whether the backward under way is one whose end the tap will tell
        self._passed_output = False
        self._stamp: list[Any] | None = None  # of the gradients before it, if it may add to them
        self._at_output = partial(cycle.enter, self._begin)
        self._at_end = partial(cycle.enter, self._end)
        self.before_backward = partial(cycle.enter, self._before_call)
        self.after_backward = partial(cycle.enter, self._after_call)
        cycle.on_close.append(self.release)

    def follow(self, output: Any) -> None:
        """Backward begins when it reaches a model's output."""
        self.running = False  # a backward that raised never said that it had ended
        for node in exits(output):
            node.register_prehook(self._at_output)

    def hold(self) -> None:
        """Also notice a backward that does not pass through the output, or that leaves the gradients alone."""
        self.running = False
        if self._tap is None and self._engine is None:
            self._tap = Tap(self)

    def release(self) -> None:
        if self._tap is not None:
            self._tap.remove()
            self._tap = None

    def _begin(self, _: Any) -> None:
        if self.running or (self._engine is not None and self._engine.in_backward):
            return
        self.running = self._passed_output = True
        self._cycle.backward_begin()
        at_backward_end(self._at_end)

    def _end(self) -> None:
        self.running = False
        self._cycle.backward_end()
        if self._engine is None and not self._tapped:
            self._cycle.gradients_ready()

    def _before_call(self, accumulates: bool) -> None:
        self._stamp = self._cycle.site.layout.gradient_stamp() if accumulates else None
        self._tapped, self._passed_output = True, False

    def _after_call(self, completed: bool) -> None:
        cycle, layout = self._cycle, self._cycle.site.layout
        stamp, self._stamp, self._tapped = self._stamp, None, False
        if stamp is None or not completed:
            return
        # Another model's backward changes no gradient of ours, and those may have been clipped by now.
        if (self._passed_output and not (stamp and layout.whole)) or layout.gradient_stamp() != stamp:
            if not self._passed_output:
                cycle.backward_end()
            cycle.gradients_ready()
