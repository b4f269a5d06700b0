"""Timing events and device-to-host copies that do not make the training thread wait for a device."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from ..core.hardware import cpu_model_name, host_memory_bytes

Clock = Callable[[], float]  # seconds, monotonic
TimingEvent = Any  # a point on one device's clock, meaningful only to that device


class Device:
    """The interface of a device, and its implementation for the CPU, whose work is done when a call returns.

    ``record_event()`` returns a `TimingEvent` for the point after all work that has been queued so far.
    """

    times_phases = True  # whether the time between two events is a measure of the device's work
    is_async = False  # whether calls return before their work is done

    def __init__(self, where: torch.device, clock: Clock) -> None:
        self.torch_device = where
        self.kind = where.type
        self.record_event: Callable[[], TimingEvent] = clock

    def has_passed(self, event: TimingEvent) -> bool:
        """Whether the device has finished all work that was queued before the event."""
        return True

    def elapsed_ms(self, start: TimingEvent, end: TimingEvent) -> float:
        """The time between two events, both of which must have passed."""
        return float(end - start) * 1000

    def start_copy_to_host(self, packed: torch.Tensor) -> torch.Tensor:
        """Start a copy to the host. The result may be read once an event recorded after this call has passed."""
        return packed

    def is_capturing_graph(self) -> bool:
        """Whether a CUDA graph is being captured. Any torch call of ours could then break the capture."""
        return False

    def allocator_stats(self) -> tuple[int, int, int] | None:
        """The bytes allocated, reserved, and allocated at the peak. None if the device has no such statistics."""
        return None

    def describe(self) -> dict[str, Any]:
        """The device's entries in ``run.meta["hardware"]``."""
        return {"device": str(self.torch_device), "name": cpu_model_name(), "memory_bytes": host_memory_bytes()}


class UntimedDevice(Device):
    """An accelerator whose events are not used, such as Apple's MPS. Reading its values waits for it, once a step."""

    times_phases = False

    def start_copy_to_host(self, packed: torch.Tensor) -> torch.Tensor:
        return packed.cpu()

    def describe(self) -> dict[str, Any]:
        return {"device": str(self.torch_device), "name": self.torch_device.type}


def _allocate_pinned(size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)


class CudaDevice(Device):
    """A GPU, timed by events on its current stream and read through pinned buffers."""

    is_async = True

    def __init__(
        self, where: torch.device, clock: Clock, cuda: Any = torch.cuda, pinned: Callable[..., Any] = _allocate_pinned
    ) -> None:
        super().__init__(where, clock)
        self._cuda = cuda
        self._allocate_pinned = pinned
        self.record_event = self._record_cuda_event

    def _record_cuda_event(self) -> TimingEvent:
        event = self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream(self.torch_device))
        return event

    def has_passed(self, event: TimingEvent) -> bool:
        return bool(event.query())

    def elapsed_ms(self, start: TimingEvent, end: TimingEvent) -> float:
        return float(start.elapsed_time(end))

    def start_copy_to_host(self, packed: torch.Tensor) -> torch.Tensor:
        buffer: torch.Tensor = self._allocate_pinned(packed.numel(), packed.dtype)
        buffer.copy_(packed, non_blocking=True)
        return buffer

    def is_capturing_graph(self) -> bool:
        return bool(self._cuda.is_current_stream_capturing())

    def allocator_stats(self) -> tuple[int, int, int] | None:
        stats = self._cuda.memory_stats_as_nested_dict(self.torch_device)
        if "allocated_bytes" not in stats:
            return None
        allocated = stats["allocated_bytes"]["all"]
        return allocated["current"], stats["reserved_bytes"]["all"]["current"], allocated["peak"]

    def describe(self) -> dict[str, Any]:
        properties = self._cuda.get_device_properties(self.torch_device)
        description = {"device": str(self.torch_device), "name": properties.name}
        if properties.total_memory:
            description["memory_bytes"] = properties.total_memory
        if getattr(properties, "uuid", None) is not None:
            description["uuid"] = str(properties.uuid)
        return description


class Machine:
    """The clock and the devices. Tests pass in a `Machine` with a simulated clock or GPU."""

    def __init__(self, clock: Clock = time.perf_counter) -> None:
        self.clock = clock
        self._devices: dict[torch.device, Device] = {}

    def device(self, where: torch.device) -> Device:
        """The `Device` for a torch device. Each call with the same argument returns the same object."""
        if where not in self._devices:
            self._devices[where] = self.open(where)
        return self._devices[where]

    def open(self, where: torch.device) -> Device:
        """Create a `Device`. Subclasses override this to simulate one."""
        kind = {"cpu": Device, "cuda": CudaDevice}.get(where.type, UntimedDevice)
        return kind(where, self.clock)
