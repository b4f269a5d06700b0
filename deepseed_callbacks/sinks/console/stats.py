"""What the console remembers of a run, in constant space."""

from __future__ import annotations

import math
from collections import defaultdict

from ...core.schema import Alert, Record

PHASES = ("data", "forward", "backward", "optimizer", "other")

_PHASE_KEYS = tuple((phase, f"time/{phase}_ms") for phase in PHASES)
# The later of two wins: the allocator's figure is this job's alone.
_MEMORY = (("RAM", "host/ram_bytes"), ("VRAM", "gpu/memory_used_bytes"), ("VRAM", "memory/reserved_bytes"))
_SMOOTHING = 0.1
_MOST_ALERTS = 1000


class Tally:
    def __init__(self) -> None:
        self.steps = self.timed_steps = 0
        self.latest: dict[str, float] = {}
        self.first_memory: dict[str, float] = {}
        self.first_loss: float | None = None
        self.loss: float | None = None  # smoothed
        self._step_ms = self.peak_ram = 0.0
        self.phase_ms: dict[str, float] = defaultdict(float)
        self.phase_of_ms: dict[str, float] = defaultdict(float)  # the whole time of the steps that have the phase
        self.layer_ms: dict[str, float] = defaultdict(float)  # forward and backward, over deep steps
        self.alerts: list[Alert] = []
        self.began = self.ended = 0.0
        self._last_step: int | None = None
        self._covered: dict[str, int] = defaultdict(int)  # how many steps each sum of times stands for
        self._only_first = False
        self._losses = 0  # since the smoothing last began
        self._recent_ms, self._recent_steps = 0.0, 0
        self._epoch_loss, self._epoch_steps = 0.0, 0

    def add(self, record: Record) -> bool:
        """Take a record, and say whether it is a training step's."""
        scalars = record.scalars
        self.latest.update(scalars)
        self.alerts += record.alerts[: _MOST_ALERTS - len(self.alerts)]
        if "host/ram_bytes" in scalars or not self.steps:
            self.peak_ram = max(self.peak_ram, scalars.get("host/ram_bytes", 0.0))
            self.first_memory = self.memory() | self.first_memory
        step_ms, loss = scalars.get("time/step_ms"), scalars.get("train/loss")
        if (step_ms is None and loss is None) or record.step == self._last_step:
            return False
        if not self.steps:
            self.began = record.time - (step_ms or 0.0) / 1000
        self.steps, self._last_step, self.ended = self.steps + 1, record.step, record.time
        if loss is not None:
            self._add_loss(loss)
        if step_ms is not None:
            self._add_times(record, step_ms)
        if record.layers:
            if self._only_first:  # the first step's times hold its warm-up
                self.layer_ms.clear()
            self._only_first = self.steps == 1
            for metric in ("forward_ms", "backward_ms"):
                for layer, value in record.layers.get(metric, {}).items():
                    self.layer_ms[layer] += value
        return True

    def _add_times(self, record: Record, step_ms: float) -> None:
        self.timed_steps += 1
        steps = self._stands_for(record, "step")
        self._step_ms += steps * step_ms
        self._recent_ms, self._recent_steps = self._recent_ms + steps * step_ms, self._recent_steps + steps
        for phase, key in _PHASE_KEYS:
            if key in record.scalars:
                steps = self._stands_for(record, phase)
                self.phase_ms[phase] += steps * record.scalars[key]
                self.phase_of_ms[phase] += steps * step_ms

    def _stands_for(self, record: Record, part: str) -> int:
        """A step that is not deep stands for the earlier ones without this time too. A deep one is too slow to."""
        steps = 1 if record.layers else self.steps - self._covered[part]
        self._covered[part] += steps
        return steps

    @property
    def mean_step_ms(self) -> float:
        return self._step_ms / max(self._covered["step"], 1)

    def _add_loss(self, loss: float) -> None:
        if self.first_loss is None:
            self.first_loss = loss
        if self.loss is None or not math.isfinite(self.loss + loss):  # a NaN shows at once, and only while it lasts
            self.loss, self._losses = loss, 1
        else:
            self._losses += 1
            self.loss += (loss - self.loss) * max(_SMOOTHING, 1 / self._losses)
        self._epoch_loss, self._epoch_steps = self._epoch_loss + loss, self._epoch_steps + 1

    def memory(self) -> dict[str, float]:
        return {name: self.latest[key] for name, key in _MEMORY if key in self.latest}

    def take_step_ms(self) -> float | None:
        """The mean since this was last asked."""
        total, count, self._recent_ms, self._recent_steps = self._recent_ms, self._recent_steps, 0.0, 0
        return total / count if count else None

    def take_epoch_loss(self) -> float | None:
        """The mean since this was last asked."""
        total, count, self._epoch_loss, self._epoch_steps = self._epoch_loss, self._epoch_steps, 0.0, 0
        return total / count if count else None
