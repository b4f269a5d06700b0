"""Measured memory: the training state by category, and the device allocator's totals."""

from __future__ import annotations

import torch

from ..instrument.step import Step
from ..torch_utils.tensors import size_of, storages
from .base import NO_UPDATE, Probe, Site


class StateMemory(Probe):
    name = "memory"
    keys = ("memory/parameters_bytes", "memory/gradients_bytes", "memory/optimizer_bytes")
    deep_only = True

    def update_begin(self, step: Step, optimizer: int) -> None:
        sizes = dict.fromkeys(self.keys, 0)
        on_accelerator = self.site.device.kind != "cpu"
        counted: set[torch.UntypedStorage] = set()
        for category, held in self.site.layout.holdings():
            # Adam keeps its step counters on the host, which is not offloading.
            offloaded = [tensor for tensor in held if tensor.is_cpu and tensor.dim()] if on_accelerator else []
            for name, tensors in (("offloaded", offloaded), (category, [each for each in held if not each.is_meta])):
                if new := storages(tensors) - counted:
                    counted |= new
                    sizes[f"memory/{name}_bytes"] = sizes.get(f"memory/{name}_bytes", 0) + size_of(new)
        step.reading.scalars.update(sizes)
        if not on_accelerator:
            self.site.facts.explain(["memory/offloaded_bytes"], "The model is on the CPU, so all of it is on the host.")

    def step_end(self, step: Step) -> None:
        if self.keys[0] not in step.reading.scalars:
            self.site.facts.explain(self.keys, NO_UPDATE)


class Buckets(Probe):
    name = "bucket memory"
    keys = ("memory/buckets_bytes",)
    deep_only = True

    def update_begin(self, step: Step, optimizer: int) -> None:
        size = self.site.layout.bucket_bytes()
        if size is not None:
            step.reading.scalars[self.keys[0]] = size
        else:
            self.site.facts.explain(self.keys, "This job has no lasting buffers for reducing gradients.")


class Allocator(Probe):
    """Only reads. The peak counter is shared with the user, so it is never reset."""

    name = "allocator"
    keys = ("memory/allocated_bytes", "memory/reserved_bytes", "memory/peak_since_start_bytes")

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._peak = 0

    def update_begin(self, step: Step, optimizer: int) -> None:
        if stats := self.site.device.allocator():
            allocated, reserved, peak = stats
            self._peak = max(self._peak, peak)
            step.reading.scalars.update({self.keys[0]: allocated, self.keys[1]: reserved})

    def step_end(self, step: Step) -> None:
        if stats := self.site.device.allocator():  # the update may have set the peak
            self._peak = max(self._peak, stats[2])
            step.reading.scalars[self.keys[2]] = self._peak
        elif step.deep:
            self.site.facts.explain(self.keys, f"The {self.site.device.kind} device has no allocator statistics.")
        if step.deep:
            self.follow_every_step(bool(stats))
