"""Timing events and device-to-host copies that do not make the training thread wait for a device.

Every accelerator is reached through its module from `torch.get_device_module`, such as `torch.cuda` or `torch.xpu`.
"""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..core.hardware import cpu_model_name, host_memory_bytes

Clock = Callable[[], float]  # seconds, monotonic
# A point on one device's clock, meaningful only to that device. Its events compare in the order they were recorded.
TimingEvent = Any


class AllocatorStats(NamedTuple):
    """One device's allocator. A figure that its module does not give is None."""

    allocated: int  # bytes
    reserved: int
    peak: int | None = None  # the most bytes allocated
    retries: int | None = None  # allocations that failed at first, and were tried again after emptying the cache


class Device:
    """The interface of a device, and its implementation for the CPU, whose work is done when a call returns.

    ``record_event()`` returns a `TimingEvent` for the point after all work that has been queued so far.
    """

    why_untimed: str | None = None  # why the time between two events is not a measure of the device's work
    is_async = False  # whether its events pass some time after they are recorded

    def __init__(self, where: torch.device, clock: Clock) -> None:
        self.torch_device = where
        self.kind = where.type
        self.record_event: Callable[[], TimingEvent] = clock

    @property
    def times_phases(self) -> bool:
        return self.why_untimed is None

    def has_passed(self, event: TimingEvent) -> bool:
        """Whether the device has finished all work that was queued before the event."""
        return True

    def is_readable(self, event: TimingEvent) -> bool:
        """Whether the event has passed, and its time can either be read without a wait or will never be known."""
        return self.has_passed(event)

    def between_phases(self) -> None:
        """Called outside forward, backward and the update. Time spent in this call counts toward no layer."""

    def step_ended(self) -> None:
        """Called once for each training step, when the host has queued all of it."""

    def why_times_are_lost(self, events: Iterable[TimingEvent]) -> str | None:
        """Why `elapsed_ms` cannot be called for some of these readable events. None if it can for all."""
        return None

    def elapsed_ms(self, start: TimingEvent, end: TimingEvent) -> float:
        """The time between two events, both of which must be readable."""
        return float(end - start) * 1000

    def start_copy_to_host(self, packed: torch.Tensor) -> torch.Tensor:
        """Start a copy to the host. The result may be read once an event recorded after this call has passed."""
        return packed

    def queue_after(self, source: Device) -> None:
        """Make this device's later work begin after all that ``source`` has queued. The host does not wait."""

    def is_capturing_graph(self) -> bool:
        """Whether a graph is being captured. Any torch call of ours could then break the capture."""
        return False

    def allocator_stats(self) -> AllocatorStats | None:
        """None if the device has no such statistics."""
        return None

    def describe(self) -> dict[str, Any]:
        """The device's entries in ``run.meta["hardware"]``."""
        return {"device": str(self.torch_device), "name": cpu_model_name(), "memory_bytes": host_memory_bytes()}


class Accelerator(Device):
    """What any accelerator can give. Without events it has no phase times, and reading it waits once a step."""

    def __init__(self, where: torch.device, clock: Clock, module: Any, why_untimed: str | None = None) -> None:
        super().__init__(where, clock)
        self.module, self.why_untimed = module, why_untimed

    def start_copy_to_host(self, packed: torch.Tensor) -> torch.Tensor:
        return packed.cpu()

    def allocator_stats(self) -> AllocatorStats | None:
        module = self.module
        if hasattr(module, "memory_stats_as_nested_dict"):  # several times faster than `memory_stats`
            stats = module.memory_stats_as_nested_dict(self.torch_device)
            if "allocated_bytes" in stats:
                allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
                retries = stats.get("num_alloc_retries")
                return AllocatorStats(allocated["current"], reserved["current"], allocated["peak"], retries)
        elif hasattr(module, "memory_stats"):
            stats = module.memory_stats(self.torch_device)
            allocated, reserved = stats.get("allocated_bytes.all.current"), stats.get("reserved_bytes.all.current")
            if allocated is not None and reserved is not None:
                peak, retries = stats.get("allocated_bytes.all.peak"), stats.get("num_alloc_retries")
                return AllocatorStats(allocated, reserved, peak, retries)
        elif hasattr(module, "current_allocated_memory") and hasattr(module, "driver_allocated_memory"):  # MPS
            return AllocatorStats(module.current_allocated_memory(), module.driver_allocated_memory())
        return None

    def describe(self) -> dict[str, Any]:
        module, properties = self.module, None
        if hasattr(module, "get_device_properties"):
            properties = module.get_device_properties(self.torch_device)
        description = {"device": str(self.torch_device), "name": getattr(properties, "name", self.kind)}
        if capacity := getattr(properties, "total_memory", None):
            description["memory_bytes"] = capacity
        elif hasattr(module, "recommended_max_memory"):  # MPS, which shares the host's memory
            description["memory_bytes"] = module.recommended_max_memory()
        if getattr(properties, "uuid", None) is not None:
            description["uuid"] = str(properties.uuid)  # type: ignore[union-attr]
        return description


@dataclass(slots=True, order=True)
class QueuedEvent:
    """An accelerator's `TimingEvent`. The two host times say how far the device was behind the host."""

    number: int
    native: Any = field(compare=False)  # the module's own `Event`
    recorded_at: float = field(compare=False)  # on the host's clock
    passed_by: float | None = field(default=None, compare=False)  # when the host first saw that it had passed
    device_ms: float | None = field(default=None, compare=False)  # only on MPS: time since the run's first event


class TimedAccelerator(Accelerator):
    """An accelerator that is timed by events on its current stream, and read through non-blocking copies."""

    is_async = True

    def __init__(self, where: torch.device, clock: Clock, module: Any) -> None:
        super().__init__(where, clock, module)
        self.record_event = self._record_event
        self._clock, self._numbers = clock, itertools.count()
        self._current_stream = getattr(module, "current_stream", None)  # a device with one stream may lack it
        self._is_capturing = getattr(module, "is_current_stream_capturing", None)
        self._latest: QueuedEvent | None = None

    def _record_event(self) -> QueuedEvent:
        if self._latest is not None:
            self.has_passed(self._latest)  # sets its `passed_by` if the device keeps up
        event = QueuedEvent(next(self._numbers), self.module.Event(enable_timing=True), self._clock())
        if self._current_stream is None:
            event.native.record()
        else:
            event.native.record(self._current_stream(self.torch_device))
        self._latest = event
        return event

    def has_passed(self, event: QueuedEvent) -> bool:
        if event.passed_by is None and event.native.query():
            event.passed_by = self._clock()
        return event.passed_by is not None

    def elapsed_ms(self, start: QueuedEvent, end: QueuedEvent) -> float:
        return float(start.native.elapsed_time(end.native))

    def start_copy_to_host(self, packed: torch.Tensor) -> torch.Tensor:
        return packed.to("cpu", non_blocking=True)  # torch pins the destination of such a copy

    def queue_after(self, source: Device) -> None:
        if self._current_stream is not None and source is not self and source.kind == self.kind:
            self._current_stream(self.torch_device).wait_stream(self._current_stream(source.torch_device))

    def is_capturing_graph(self) -> bool:
        return self._is_capturing is not None and bool(self._is_capturing())


class MpsAccelerator(TimedAccelerator):
    """Apple's GPU, whose `Event.elapsed_time` waits for all queued work, even work that comes after both events.

    So times are read only at a moment when the queue is empty. Nearly every loop has one in each step, since moving a
    batch to the device waits, and so does ``loss.item()``. If none comes soon, the step goes on without its times.
    """

    _EMPTY_QUEUE_S = 0.001  # an event on an empty queue passes sooner than this, so it is polled for no longer
    # A step that the device has finished is held back for its times until both of these have gone by.
    _HOLD_S, _HOLD_STEPS = 1.0, 2
    _MANY_UNREAD = 1_000  # events, which are then read even though their step has not ended
    _MAX_UNREAD = 20_000  # beyond which the oldest events' times are given up

    def __init__(self, where: torch.device, clock: Clock, module: Any) -> None:
        super().__init__(where, clock, module)
        self._unread: deque[QueuedEvent] = deque(maxlen=self._MAX_UNREAD)
        self._last_read: QueuedEvent | None = None
        self._times_wanted = False  # whether a step has asked for an event that is still unread
        self._steps = 0
        # The time and step count at which the hold ends. Later steps are not held either, until the queue is empty.
        self._hold_until: tuple[float, int] | None = None

    def _record_event(self) -> QueuedEvent:
        self._unread.append(super()._record_event())
        return self._unread[-1]

    def between_phases(self) -> None:
        self._read_if_queue_is_empty()

    def step_ended(self) -> None:
        self._steps += 1

    def is_readable(self, event: QueuedEvent) -> bool:
        if self._is_unread(event):
            self._times_wanted = True
            self._read_if_queue_is_empty()
        if not self.has_passed(event):
            return False
        if self._is_unread(event):
            if self._hold_until is None:
                self._hold_until = (self._clock() + self._HOLD_S, self._steps + self._HOLD_STEPS)
            last_time, last_step = self._hold_until
            if self._clock() < last_time or self._steps < last_step:
                return False
            while self._is_unread(event):
                self._unread.popleft()
        return True

    def why_times_are_lost(self, events: Iterable[QueuedEvent]) -> str | None:
        if all(event.device_ms is not None for event in events):
            return None
        return (
            "On MPS, times can be read without a wait only while the device is idle, and after some steps it was "
            "never found idle. To get every step's times, call loss.item() right after monitor.step()."
        )

    def elapsed_ms(self, start: QueuedEvent, end: QueuedEvent) -> float:
        if start.device_ms is None or end.device_ms is None:
            raise LookupError("the time of an MPS event was never read")
        return end.device_ms - start.device_ms

    def _is_unread(self, event: QueuedEvent) -> bool:
        return bool(self._unread) and event >= self._unread[0]

    def _read_if_queue_is_empty(self) -> None:
        if (self._times_wanted or len(self._unread) > self._MANY_UNREAD) and self._is_queue_empty():
            self._times_wanted, self._hold_until = False, None
            while self._unread:
                self._read(self._unread.popleft())

    def _is_queue_empty(self) -> bool:
        now = self._clock()
        older = next((each for each in reversed(self._unread) if now - each.recorded_at > self._EMPTY_QUEUE_S), None)
        if older is not None and not self.has_passed(older):
            return False
        # Work may have been queued since that event. Only a new one can show that none is left.
        marker = self.module.Event()
        marker.record()
        while not marker.query():
            if self._clock() - now > self._EMPTY_QUEUE_S:
                return False
        return True

    def _read(self, event: QueuedEvent) -> None:
        """Compare the event with the one before it, and only once: a second call that ends at it never returns."""
        self.has_passed(event)  # sets its `passed_by`
        previous, self._last_read = self._last_read, event
        if previous is None:
            event.device_ms = 0.0
            return
        event.device_ms = previous.device_ms or 0.0
        try:
            event.device_ms += super().elapsed_ms(previous, event)
        except RuntimeError as error:
            if "was not recorded after" not in str(error):  # two close events can get their timestamps out of order
                raise


def open_accelerator(where: torch.device, clock: Clock, module: Any) -> Accelerator:
    """The best `Device` that the calls in ``module`` allow."""
    event_class = getattr(module, "Event", None)
    lacking = next((name for name in ("record", "query", "elapsed_time") if not hasattr(event_class, name)), None)
    if lacking is not None:
        name = f"torch.{where.type}.Event" + ("" if event_class is None else f".{lacking}")
        return Accelerator(where, clock, module, f"Timing needs {name}, which torch {torch.__version__} lacks.")
    return (MpsAccelerator if where.type == "mps" else TimedAccelerator)(where, clock, module)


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
        if where.type == "cpu":
            return Device(where, self.clock)
        module = torch.get_device_module(where) if hasattr(torch, where.type) else None
        return open_accelerator(where, self.clock, module)


def copy_in_background(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the host, for a background thread. It polls an event, since a blocking copy synchronizes the stream."""
    if tensor.is_cpu:
        return tensor.clone()
    device = Machine().device(tensor.device)
    copy, event = device.start_copy_to_host(tensor), device.record_event()
    while not device.has_passed(event):
        time.sleep(0.005)
    return copy
