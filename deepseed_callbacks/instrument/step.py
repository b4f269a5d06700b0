"""One step's measurements, from when they are taken to when the device has made them readable."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..core.guard import Guard
from ..core.rank_metrics import RankMetrics
from ..torch_utils.devices import Device, Machine, TimingEvent


class DeferredValue:
    """Numbers on their way from a device. They can be read in a step's finishers, and no sooner."""

    __slots__ = ("values",)
    values: list[float]


Amount = float | DeferredValue


def number(amount: Amount) -> float:
    return amount.values[0] if isinstance(amount, DeferredValue) else amount


@dataclass(slots=True)
class Span:
    """A stretch of time on one device's clock."""

    device: Device
    start: TimingEvent
    end: TimingEvent

    @property
    def ms(self) -> float:
        return self.device.elapsed_ms(self.start, self.end)


class Step:
    """Collects tensors, marks, and the finishers that turn them into plain numbers."""

    def __init__(self, step_number: int, deep: bool, machine: Machine) -> None:
        self.number = step_number
        self.deep = deep
        self.ended = False
        self.last_micro_batch = False  # whether the micro-batch that is ending is known to be the step's last
        self.scale_unknown = False  # a loss scaler was found only after the gradients had been read
        self.metrics = RankMetrics(step_number)
        self.finishers: list[tuple[Any, Callable[[RankMetrics], None]]] = []  # (the probe that owns it, finisher)
        self.notes: dict[Any, Any] = {}  # what one probe has worked out, and another may use
        self.cost_s = 0.0  # our time on the training thread
        self.device_cost: list[Span] = []  # our time on an accelerator
        self._machine = machine
        self.reported: dict[str, Amount] = {}
        self._tensors: dict[Device, list[tuple[DeferredValue, torch.Tensor]]] = {}
        self._copies: list[tuple[torch.Tensor, list[tuple[DeferredValue, int]]]] = []
        self._marks: list[tuple[Device, TimingEvent]] = []

    def copy_to_host(self, tensor: torch.Tensor) -> DeferredValue:
        """Send a small tensor, which nobody will change, to the host with the step's others."""
        slot = DeferredValue()
        values = tensor if tensor.dtype == torch.float64 else tensor.float()
        self._tensors.setdefault(self._machine.device(tensor.device), []).append((slot, values.ravel()))
        return slot

    def copy_scalars_to_host(self, scalars: Sequence[torch.Tensor]) -> Callable[[], list[float]]:
        """`copy_to_host` for many tensors of no dimensions, on any devices. A finisher calls the result to get them."""
        places: dict[torch.device, list[int]] = {}
        for place, scalar in enumerate(scalars):
            places.setdefault(scalar.device, []).append(place)
        slots = [(at, self.copy_to_host(torch.stack([scalars[place] for place in at]))) for at in places.values()]
        if len(slots) == 1:
            return lambda: slots[0][1].values
        return lambda: [
            value for _, value in sorted(p for at, slot in slots for p in zip(at, slot.values, strict=True))
        ]

    def read_later(self, value: Any) -> Amount:
        """A number, or the mean of a tensor, which its owner is then free to change."""
        if not isinstance(value, torch.Tensor):
            return value if isinstance(value, DeferredValue) else float(value)
        value = value.detach()
        if hasattr(value, "to_local"):  # a DTensor
            value = value.to_local()
        dtype = torch.promote_types(value.dtype, torch.float32)
        return self.copy_to_host(value.to(dtype, copy=True) if value.numel() == 1 else value.to(dtype).mean())

    def report(self, key: str, value: Any) -> None:
        """Record a scalar that needs no more work, in place of any earlier one."""
        self.reported[key] = self.read_later(value)

    def report_all(self, metrics: Mapping[str, Any], guard: Guard) -> None:
        """Put the user's metrics in. One that is no number is left out, and costs the others nothing."""
        for key, value in metrics.items():
            try:
                if isinstance(value, str) or (isinstance(value, torch.Tensor) and value.numel() != 1):
                    raise TypeError
                self.report(str(key), value)
            except (TypeError, ValueError):
                if guard.strict:
                    raise TypeError(f"DeepSeed cannot log {key!r}: its value is not a single number.") from None
                guard.warn(f"{key!r} is not logged: its value is not a single number.")

    def mark(self, device: Device) -> TimingEvent:
        mark = device.mark()
        if device.is_async:
            self._marks.append((device, mark))
        return mark

    def wait_for(self, device: Device, marks: Iterable[TimingEvent]) -> None:
        self._marks += [(device, mark) for mark in marks]

    def send(self) -> None:
        """Start one copy per device."""
        self.ended = True
        self.metrics.time, self.metrics.clock = time.time(), self._machine.clock()
        for device, kept in self._tensors.items():
            copy = device.fetch(torch.cat([tensor for _, tensor in kept]))
            self._copies.append((copy, [(slot, tensor.numel()) for slot, tensor in kept]))
            self.mark(device)
        self._tensors = {}

    def ready(self) -> bool:
        # Every mark is asked, the latest first, since they need not all be on one stream.
        while self._marks:
            device, mark = self._marks[-1]
            if not device.reached(mark):
                return False
            self._marks.pop()
        return True

    def receive(self) -> None:
        """Fill the slots. Only after `ready`."""
        for copy, slots in self._copies:
            values, start = copy.tolist(), 0
            for slot, size in slots:
                slot.values, start = values[start : start + size], start + size
        for key, amount in self.reported.items():
            self.metrics.scalars[key] = number(amount)
