"""The buffer for one step's measurements, from when they are taken until the device has made them readable."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any

import torch

from ..core.guard import Guard
from ..core.rank_metrics import RankMetrics
from ..core.text import encodable
from ..torch_utils.devices import Device, Machine, TimingEvent
from .own_work import OwnWork


class Cadence(IntEnum):
    """How often a probe runs. A step runs the probes of its own cadence and of every more frequent one."""

    EVERY_STEP = 0
    SAMPLED = 1  # every step where the overhead budget allows, and otherwise at an interval
    DEEP = 2  # every ``every`` steps, or under "auto" as the budget allows


class DeferredValue:
    """Numbers on their way from a device to the host. ``values`` exists only once the step is readable."""

    __slots__ = ("values",)
    values: list[float]


Amount = float | DeferredValue
Finisher = Callable[[RankMetrics], None]  # turns deferred values into metrics, once they are readable


def number(amount: Amount) -> float:
    """The value of an amount. Only for finishers."""
    return amount.values[0] if isinstance(amount, DeferredValue) else amount


class Step:
    """Collects a step's tensors and timing events, and the finishers that will turn them into plain numbers.

    Reading a tensor on a GPU would make training wait. So at the step's end all its tensors are packed into one
    non-blocking copy for each device, and the finishers run later, once the device has finished that copy.
    """

    def __init__(self, step_number: int, machine: Machine, cadence: Cadence = Cadence.EVERY_STEP) -> None:
        self.number = step_number
        self.cadence = cadence
        self.deep = cadence is Cadence.DEEP
        self.ended = False
        self.scale_unknown = False  # a loss scaler was found only after the gradients had been read
        self.metrics = RankMetrics(step_number)
        self.reported: dict[str, Amount] = {}
        # Each with the probe that owns it. The late ones run after all the others, and so may read their results.
        self.finishers: list[tuple[Any, Finisher]] = []
        self.late_finishers: list[tuple[Any, Finisher]] = []
        self.failed_probes: set[Any] = set()  # those that ran out of memory in this step; their finishers do not run
        self.own_work = OwnWork(machine, self.deep)
        self._machine = machine
        self._tensors: dict[tuple[torch.device, torch.dtype], list[tuple[DeferredValue, torch.Tensor]]] = {}
        self._copies: list[tuple[torch.Tensor, list[tuple[DeferredValue, int]]]] = []
        self.events: list[tuple[Device, TimingEvent]] = []  # those from `record_event`, on accelerators
        self._awaited: list[tuple[Device, TimingEvent]] = []

    def copy_to_host(self, tensor: torch.Tensor) -> DeferredValue:
        """Add a small tensor to the step's copy. Nobody may change the tensor afterwards."""
        deferred = DeferredValue()
        values = tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()
        self._tensors.setdefault((tensor.device, values.dtype), []).append((deferred, values.ravel()))
        return deferred

    def copy_scalars_to_host(self, scalars: Sequence[torch.Tensor]) -> Callable[[], list[float]]:
        """`copy_to_host` for many 0-dimensional tensors on any devices. A finisher calls the result to get them."""
        # By dtype too, because CUDA stacks tensors of mixed dtypes with one kernel for each tensor.
        indices_by_kind: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for index, scalar in enumerate(scalars):
            indices_by_kind.setdefault((scalar.device, scalar.dtype), []).append(index)
        groups = [
            (indices, self.copy_to_host(torch.stack([scalars[index] for index in indices])))
            for indices in indices_by_kind.values()
        ]

        def in_order() -> list[float]:
            pairs = (pair for indices, deferred in groups for pair in zip(indices, deferred.values, strict=True))
            return [value for _, value in sorted(pairs)]

        return in_order

    def read_later(self, value: Any) -> Amount:
        """A number as it is, or the mean of a tensor as a deferred value. The tensor's owner may then change it."""
        if not isinstance(value, torch.Tensor):
            return value if isinstance(value, DeferredValue) else float(value)
        value = value.detach()
        if hasattr(value, "to_local"):  # a DTensor
            value = value.to_local()
        dtype = torch.float64 if value.dtype == torch.float64 else torch.float32
        return self.copy_to_host(value.to(dtype, copy=True) if value.numel() == 1 else value.to(dtype).mean())

    def report(self, key: str, value: Any) -> None:
        """Record a scalar metric, given as a number or a tensor, in place of any earlier value."""
        self.reported[key] = self.read_later(value)

    def report_user_metrics(self, metrics: Mapping[str, Any], guard: Guard) -> None:
        """`report` each of the user's metrics. One that is not a single number is left out with a warning."""
        for key, value in metrics.items():
            try:
                if isinstance(value, str) or (isinstance(value, torch.Tensor) and value.numel() != 1):
                    raise TypeError
                self.report(encodable(str(key)), value)
            except (TypeError, ValueError):
                if guard.strict:
                    raise TypeError(f"DeepSeed cannot log {key!r}: its value is not a single number.") from None
                guard.warn(f"{key!r} is not logged: its value is not a single number.")

    def record_event(self, device: Device) -> TimingEvent:
        """Record a timing event on the device. The step is not readable until the device has passed it."""
        event = device.record_event()
        if device.is_async:
            self.events.append((device, event))
            self._awaited.append((device, event))
        return event

    def wait_for(self, device: Device, events: Iterable[TimingEvent]) -> None:
        """Keep the step unreadable until the device has passed these events too."""
        if device.is_async:
            self._awaited += [(device, event) for event in events]

    def start_copies(self) -> None:
        """End the step, and start one device-to-host copy for each device, or two if some values are in fp64."""
        self.ended = True
        self.metrics.time, self.metrics.clock = time.time(), self._machine.clock()
        for (where, _), pairs in self._tensors.items():
            device = self._machine.device(where)
            packed = torch.cat([tensor for _, tensor in pairs]) if len(pairs) > 1 else pairs[0][1]
            copy = device.start_copy_to_host(packed)
            self._copies.append((copy, [(deferred, tensor.numel()) for deferred, tensor in pairs]))
            self.record_event(device)
        self._tensors = {}
        self.own_work.end()
        for device, spans in self.own_work.spans.items():
            self.wait_for(device, [event for span in spans for event in (span.start, span.end)])

    def is_readable(self) -> bool:
        """Whether the devices have passed all the step's events. This does not wait for any queued work."""
        # Every event is queried, the latest first, since they need not all be on one stream.
        while self._awaited:
            device, event = self._awaited[-1]
            if not device.is_readable(event):
                return False
            self._awaited.pop()
        return True

    def read_copies(self) -> None:
        """Fill in the deferred values and the reported scalars. Only once the step `is_readable`."""
        for copy, parts in self._copies:
            values, start = copy.tolist(), 0
            for deferred, size in parts:
                deferred.values, start = values[start : start + size], start + size
        for key, amount in self.reported.items():
            self.metrics.scalars[key] = number(amount)
