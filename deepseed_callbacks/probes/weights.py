"""Each layer's weight norm, and how far an update moves it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..reading import OUTSIDE, Reading
from ..sharding.shards import Shards
from ..step import Step
from ..tensors import flat, norms
from .base import NO_UPDATE, Probe, Site
from .sampling import Plan, plans
from .squares import Squares, alike


class _Before(NamedTuple):
    norms: Squares
    groups: list[Shards] | None  # where the tensors are the parameters themselves, and so stay current
    samples: list[Tensor]  # one for each group
    plans: Sequence[Plan]


def _views(tensors: Sequence[Tensor], plan: Plan) -> list[Tensor]:
    if not all(map(Tensor.is_contiguous, tensors)):
        tensors = list(map(flat, tensors))
    return list(map(Tensor.as_strided, map(tensors.__getitem__, plan.places), plan.counts, plan.strides))


class _Sampler:
    """Copies the chosen elements of one group. Making their views is half the cost, so those may be kept.

    They are never kept on an accelerator, where they would hold its memory after the job had moved the weights.
    """

    def __init__(self, keeps_views: bool) -> None:
        self._keeps_views = keeps_views
        self._source: tuple[Plan, list[int]] | None = None  # with each tensor's address
        self._views: list[Tensor] = []

    def __call__(self, tensors: Sequence[Tensor], plan: Plan) -> Tensor:
        if self._keeps_views and tensors[0].is_cpu and set(map(type, tensors)) == {nn.Parameter}:
            source = (plan, list(map(Tensor.data_ptr, tensors)))
            if source != self._source:
                dense = all(map(Tensor.is_contiguous, tensors))  # or `flat` may give a copy
                self._source, self._views = source, _views([each.data for each in tensors], plan) if dense else []
            if self._views:
                return torch.cat(self._views)
        self._source, self._views = None, []
        with torch.no_grad():
            return torch.cat(_views(tensors, plan))


class Weights(Probe):
    name = "weight"
    keys = ("weight_norm", "update_ratio")
    deep_only = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._before: dict[int, _Before] = {}
        self._measured: dict[int, tuple[Squares, Squares]] = {}  # of each optimizer's latest update
        self._samplers: dict[tuple[int, int], _Sampler] = defaultdict(partial(_Sampler, site.options.every == 1))

    def _shards(self, optimizer: int) -> Shards:
        shards = self.site.layout.weights(optimizer)
        return shards.where([layer != OUTSIDE for layer in shards.layers]) if OUTSIDE in shards.layers else shards

    def update_begin(self, step: Step, optimizer: int) -> None:
        if optimizer in self._before:
            return
        groups = alike(self._shards(optimizer))
        outlines = tuple(
            (tuple(group.layers), tuple(map(Tensor.numel, group.tensors)), tuple(group.shares)) for group in groups
        )
        current = self.site.layout.whole and all(isinstance(group.tensors[0], nn.Parameter) for group in groups)
        before = _Before(Squares(), groups if current else None, [], plans(outlines, len(self.site.layers.names)))
        for index, (group, plan) in enumerate(zip(groups, before.plans, strict=True)):
            before.norms.take(norms(group.tensors, rough=True), group.layers, group.shares)
            before.samples.append(self._samplers[optimizer, index](group.tensors, plan))
        self._before[optimizer] = before

    def update_end(self, step: Step, optimizer: int) -> None:
        before = self._before.pop(optimizer, None)
        if before is None:
            return
        changes, groups = Squares(), before.groups or alike(self._shards(optimizer))
        for index, (group, old, plan) in enumerate(zip(groups, before.samples, before.plans, strict=True)):
            new = self._samplers[optimizer, index](group.tensors, plan)
            change = new.to(torch.promote_types(old.dtype, torch.float32)).sub_(old)
            changes.take(norms(change.split_with_sizes(plan.sizes), rough=True), plan.layers, plan.shares)
            step.reading.estimated += plan.estimated
        self._measured[optimizer] = (before.norms.keep(step), changes.keep(step))

    def step_end(self, step: Step) -> None:
        measured, self._measured, self._before = self._measured, {}, {}
        if self.site.layout.limit or not measured:
            self.site.facts.explain(self.keys, self.site.layout.limit or NO_UPDATE)

        def finish(reading: Reading) -> None:
            for weights, updates in measured.values():
                weights.add_to(reading.squares.setdefault("weight", {}))
                updates.add_to(reading.squares.setdefault("update", {}))

        self.later(step, finish)
