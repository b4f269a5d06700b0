"""Each layer's weight norm, and how far an update moves it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..core.rank_metrics import OUTSIDE, RankMetrics
from ..instrument.context import RunContext
from ..instrument.step import Cadence, Step
from ..sharding.shards import Shards
from ..torch_utils.tensors import flat, norms
from .base import NO_UPDATE, Probe
from .squares import Squares, alike
from .update_sampling import Plan, plans


class _Before(NamedTuple):
    norms: Squares
    groups: list[Shards] | None  # where the tensors are the parameters themselves, and so stay current
    samples: list[Tensor]  # one for each group
    plans: Sequence[Plan]


def _sample(tensors: Sequence[Tensor], plan: Plan) -> Tensor:
    with torch.no_grad():
        views = zip(plan.places, plan.counts, plan.strides, strict=True)
        return torch.cat([flat(tensors[place]).as_strided(count, stride) for place, count, stride in views])


class Weights(Probe):
    name = "weight"
    keys = ("weight_norm", "update_ratio")
    cadence = Cadence.DEEP

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._before: dict[int, _Before] = {}
        self._measured: dict[int, tuple[Squares, Squares]] = {}  # of each optimizer's latest update

    def _shards(self, optimizer: int) -> Shards:
        shards = self.context.layout.weights(optimizer)
        return shards.where([layer != OUTSIDE for layer in shards.layers]) if OUTSIDE in shards.layers else shards

    def update_begin(self, step: Step, optimizer: int) -> None:
        if optimizer in self._before:
            return
        groups = alike(self._shards(optimizer))
        outlines = tuple(
            (tuple(group.layers), tuple(map(Tensor.numel, group.tensors)), tuple(group.shares)) for group in groups
        )
        current = self.context.layout.holds_whole_tensors and all(
            isinstance(group.tensors[0], nn.Parameter) for group in groups
        )
        before = _Before(Squares(), groups if current else None, [], plans(outlines, len(self.context.layers.names)))
        for group, plan in zip(groups, before.plans, strict=True):
            before.norms.take(norms(group.tensors, rough=True), group.layers, group.shares)
            before.samples.append(_sample(group.tensors, plan))
        self._before[optimizer] = before

    def update_end(self, step: Step, optimizer: int) -> None:
        before = self._before.pop(optimizer, None)
        if before is None:
            return
        changes, groups = Squares(), before.groups or alike(self._shards(optimizer))
        for group, old, plan in zip(groups, before.samples, before.plans, strict=True):
            new = _sample(group.tensors, plan)
            change = new.to(torch.promote_types(old.dtype, torch.float32)).sub_(old)
            changes.take(norms(change.split_with_sizes(plan.sizes), rough=True), plan.layers, plan.shares)
            step.metrics.estimated += plan.estimated
        self._measured[optimizer] = (before.norms.copy_to_host(step), changes.copy_to_host(step))

    def step_end(self, step: Step) -> None:
        measured, self._measured, self._before = self._measured, {}, {}
        if self.context.layout.why_unreadable or not measured:
            self.mark_unavailable(self.context.layout.why_unreadable or NO_UPDATE)

        def finish(metrics: RankMetrics) -> None:
            for weights, updates in measured.values():
                weights.add_to(metrics.squares.setdefault("weight", {}))
                updates.add_to(metrics.squares.setdefault("update", {}))

        self.when_readable(step, finish)
