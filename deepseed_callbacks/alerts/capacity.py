"""The alerts for memory that is nearly full, or has run out."""

from __future__ import annotations

import re

from ..core.hardware import host_memory_bytes
from ..core.schema import Record
from .formatting import size
from .rule import Episodes, Rule, RuleContext, SignalsByRank

_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can't allocate memory|ALLOC_FAILED", re.IGNORECASE)
_CATEGORIES = ("activations", "optimizer", "parameters", "gradients", "buckets")


class _BreakdownRule(Rule):
    """The base of rules whose alerts quote each rank's latest memory by category."""

    def __init__(self, run: RuleContext) -> None:
        super().__init__(run)
        self._breakdowns: dict[int, tuple[int, dict[str, float]]] = {}  # rank → (step, category → bytes)

    def store_breakdown(self, record: Record) -> None:
        if "memory/parameters_bytes" not in record.scalars:
            return
        for rank in self.run.by_rank(record, "memory/parameters_bytes"):
            sizes = {name: self.run.by_rank(record, f"memory/{name}_bytes").get(rank) for name in _CATEGORIES}
            self._breakdowns[rank] = (record.step, {name: value for name, value in sizes.items() if value})

    def describe_breakdown(self, rank: int) -> tuple[str, str]:
        """The breakdown as the end of a message, and a hint that names the setting that would free most."""
        step, sizes = self._breakdowns.get(rank) or self._breakdowns.get(0) or (0, {})
        if not sizes:
            return "", (
                "No breakdown had been measured yet. Halve the micro-batch and double the accumulation, or turn on "
                "gradient checkpointing; `deepseed plan` works out what fits."
            )
        parts = ", ".join(f"{name} {size(sizes[name])}" for name in sorted(sizes, key=sizes.__getitem__, reverse=True))
        distributed = self.run.world_size > 1
        sharded_away = 1 - 1 / self.run.world_size  # the share that sharding moves to the other ranks
        remedies = {  # category → (the most that it can free, as a share; the setting)
            "activations": (0.8, "Gradient checkpointing, or a smaller micro-batch with more accumulation,"),
            "optimizer": (
                max(sharded_away, 0.75),
                f"{'ZeRO stage 1, ' if distributed else ''}8-bit Adam or offloading the optimizer",
            ),
            "gradients": (sharded_away, "ZeRO stage 2")
            if distributed
            else (0.9, "Training fewer weights, as with LoRA,"),
            "parameters": (sharded_away, "ZeRO stage 3 or FSDP") if distributed else (0.5, "Lower-precision weights"),
            "buckets": (0.9, "A smaller bucket size, or gradient_as_bucket_view=True,"),
        }
        name = max(sizes, key=lambda each: sizes[each] * remedies[each][0])
        hint = f"{remedies[name][1]} would free most: a large part of the {size(sizes[name])} of {name}."
        return f"; at step {step} it held {parts}", hint


class MemoryPressure(_BreakdownRule):
    """Warns when the allocator's peak, or the process's resident memory, is close to the capacity."""

    kind = "memory_pressure"
    reads = ("memory/parameters_bytes", "memory/peak_since_start_bytes", "host/ram_bytes")

    DEVICE_SHARE = 0.95  # of the device's memory, where a slightly larger batch may not fit
    HOST_SHARE = 0.9  # of the host's or container's memory; lower, since other processes use it too
    GOOD_RECORDS = 100  # in a row under the limit, to end an episode

    def __init__(self, run: RuleContext) -> None:
        super().__init__(run)
        self._episodes = Episodes(1, self.GOOD_RECORDS)
        capacity = run.hardware.get("memory_bytes")
        on_cpu = run.hardware.get("device") == "cpu"
        self._limits = (
            ("device", "memory/peak_since_start_bytes", None if on_cpu else capacity, self.DEVICE_SHARE),
            ("host", "host/ram_bytes", capacity if on_cpu else host_memory_bytes(), self.HOST_SHARE),
        )
        self._breakdown_of = "host" if on_cpu else "device"

    def examine(self, record: Record, signals: SignalsByRank) -> None:
        self.store_breakdown(record)
        for memory, key, capacity, share in self._limits:
            if not capacity or not (used := self.run.by_rank(record, key)):
                continue
            rank = max(used, key=used.__getitem__)
            if self._episodes.begins(used[rank] >= share * capacity, memory):
                breakdown, hint = self.describe_breakdown(rank)
                if memory != self._breakdown_of:
                    breakdown, hint = "", "Use fewer loader workers, cache less of the data set, or offload less."
                self.alert(
                    record.step,
                    f"{memory} memory{self.on_rank(rank)} has reached {size(used[rank])}, "
                    f"{used[rank] / capacity:.0%} of {size(capacity)}{breakdown}",
                    f"A slightly larger batch could end the run. {hint}",
                    rank=rank,
                )


class OutOfMemory(_BreakdownRule):
    """Recognises an out-of-memory error in a step's exception, and adds the latest memory by category."""

    kind = "out_of_memory"
    reads = ("memory/parameters_bytes", "time/step_ms")

    GOOD_RECORDS = 50  # in a row without the error, to end an episode, so that a loop that retries gets one alert

    def __init__(self, run: RuleContext) -> None:
        super().__init__(run)
        self._episodes = Episodes(1, self.GOOD_RECORDS)

    def examine(self, record: Record, signals: SignalsByRank) -> None:
        self.store_breakdown(record)
        for rank, rank_signals in signals.items():
            if (error := rank_signals.error) and _OUT_OF_MEMORY.search(f"{error.type_name} {error.message}"):
                if self._episodes.begins(True):
                    self._raise(record.step, rank, error.message)
                return
        self._episodes.begins(False)

    def _raise(self, step: int, rank: int, error: str) -> None:
        match = re.search(r"tried to allocate ([\d.]+) (\w+)", error, re.IGNORECASE)
        requested = "" if not match else size(float(match[1])) if match[2] == "bytes" else f"{match[1]} {match[2]}"
        breakdown, hint = self.describe_breakdown(rank)
        message = f"out of memory{self.on_rank(rank)}" + (f", asking for {requested}" if requested else "") + breakdown
        self.alert(step, message, hint, severity="error", rank=rank)
