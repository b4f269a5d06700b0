"""Notices a backward pass that the user starts, and the moment when all its gradients are in place."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

from ..cycle import Cycle
from ..hooks import at_backward_end, exits
from ..probes.graph import leaves
from .engine import EngineWatch
from .tap import Tap


class BackwardWatch:
    def __init__(self, cycle: Cycle, engine: EngineWatch | None) -> None:
        self.running = False
        self._cycle, self._engine = cycle, engine
        self._tap: Tap | None = None
        self._thread = 0  # the one that trains
        self._tapped = False  # whether the backward under way is one whose end the tap will tell
        self._passed_output = False
        self._stamp: list[Any] | None = None  # of the gradients before it, if it may add to them
        self._at_output = partial(cycle.enter, self._begin)
        self._at_end = partial(cycle.enter, self._end)
        cycle.on_close.append(self.release)

    def follow(self, output: Any) -> None:
        """Backward begins when it reaches a model's output."""
        self.running = False  # a backward that raised never said that it had ended
        self._thread = threading.get_ident()
        for node in exits(output):
            node.register_prehook(self._at_output)

    def hold(self) -> None:
        """Also notice a backward that does not pass through the output, or that leaves the gradients alone."""
        self.running, self._thread = False, threading.get_ident()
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

    def before_backward(self, roots: Any, accumulates: bool) -> bool:
        # One on another thread may be another job's, and run at the same time as ours.
        ours = threading.get_ident() == self._thread or any(map(self._cycle.site.layers.name_of, leaves(roots)))
        if ours:
            self._cycle.run(self._before_call, accumulates)
        return ours

    def after_backward(self, completed: bool) -> None:
        self._cycle.run(self._after_call, completed)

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
