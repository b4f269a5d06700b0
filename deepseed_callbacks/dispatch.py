"""What it costs PyTorch to call a hook, which no clock inside the hook can see."""

from __future__ import annotations

from collections import deque
from statistics import median_low

from torch import nn
from torch.nn.modules import module as everywhere

from .devices import Clock
from .hooks import Hook

_SAMPLES = 9  # of each kind
_STEPS_APART = 7  # once there are enough


class DispatchMeter:
    """Times an empty module with a hook and without, one at a step's end, when the caches are as cold as in a step."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._modules = (nn.Identity(), nn.Identity())
        self._modules[1].register_forward_hook(Hook(self._modules[1], lambda *_: None))
        self._times: tuple[deque[float], ...] = (deque(maxlen=_SAMPLES), deque(maxlen=_SAMPLES))
        self._count = 0
        self._cost_s = 0.0

    def measure(self) -> float:
        """Perhaps take another sample, and give the cost of one call."""
        self._count += 1
        due = self._count <= 2 * _SAMPLES or self._count % _STEPS_APART == 0
        if due and not (everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks):  # they would see it
            module, started = self._modules[self._count % 2], self._clock()
            module(None)
            self._times[self._count % 2].append(self._clock() - started)
            if all(len(times) > 2 for times in self._times):
                self._cost_s = max(median_low(self._times[1]) - median_low(self._times[0]), 0.0)
        return self._cost_s
