"""Which layers need no hook on a light step, since their output is the next layer's first input."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor


class Pairs:
    """Learns from deep steps. A model that has ever called its layers in another order gets no pairs."""

    def __init__(self) -> None:
        self.listening = False
        self.order: list[str] | None = None  # of the calls in one micro-batch
        self.before: dict[str, str] = {}  # a layer, and the one whose output its hook can see
        self._steady = True
        self._calls: list[tuple[str, bool]] = []  # each layer, and whether it took the last one's very output
        self._last: Callable[[], Tensor | None] = lambda: None

    def note(self, layer: str, args: Any, output: Any) -> None:
        """This runs unguarded, so it raises nothing."""
        last = self._last()
        self._calls.append((layer, last is not None and bool(args) and args[0] is last))
        output = output[0] if type(output) is tuple and output else output
        self._last = weakref.ref(output) if type(output) is Tensor else lambda: None

    def learn(self, lasting: Collection[str]) -> None:
        """At a micro-batch's end. ``lasting`` are the layers whose outputs nothing has overwritten."""
        calls, self._calls, self._last, self.listening = self._calls, [], lambda: None, False
        order = [layer for layer, _ in calls]
        self._steady &= self.order in (None, order) and len(set(order)) == len(order)
        self.order, self.before = order, {}
        for earlier, (layer, follows) in zip(order, calls[1:] if self._steady else (), strict=False):
            if follows and earlier in lasting and layer in lasting and earlier not in self.before:
                self.before[layer] = earlier
