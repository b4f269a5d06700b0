"""Each layer's weight norm, and the size of its update."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..core.rank_metrics import NO_LAYER, RankMetrics
from ..instrument.context import RunContext
from ..instrument.step import Cadence, Step
from ..sharding.shards import Shards
from ..torch_utils.tensors import flat, norms
from .base import NO_UPDATE, Probe
from .squares import SquaredNorms, group_by_device_and_dtype
from .update_sampling import Plan, sampling_plans


class _BeforeUpdate(NamedTuple):
    """What is kept of one optimizer's weights from the start of its update to the end."""

    norms: SquaredNorms
    groups: list[Shards] | None  # None unless these are the parameters themselves, which the update changes in place
    samples: list[Tensor]  # one for each group
    plans: Sequence[Plan]


def _sample(tensors: Sequence[Tensor], plan: Plan) -> Tensor:
    """Copy the elements that the plan selects into one flat tensor."""
    with torch.no_grad():
        views = zip(plan.tensor_indices, plan.counts, plan.strides, strict=True)
        return torch.cat([flat(tensors[index]).as_strided(count, stride) for index, count, stride in views])


class Weights(Probe):
    """Measures each layer's weight norm and the norm of its update, whose quotient is the update ratio.

    The update is the difference between the weights before and after the optimizer's step. A copy of all weights would
    take too much memory, so a large layer is sampled, and its ratio is marked as estimated.
    """

    name = "weight"
    keys = ("weight_norm", "update_ratio")
    cadence = Cadence.DEEP

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._before: dict[int, _BeforeUpdate] = {}  # by optimizer
        self._measured: dict[int, tuple[SquaredNorms, SquaredNorms]] = {}  # by optimizer: (weights, latest update)

    def _layer_weights(self, optimizer: int) -> Shards:
        shards = self.context.layout.weights(optimizer)
        return shards.select([layer != NO_LAYER for layer in shards.layers]) if NO_LAYER in shards.layers else shards

    def update_begin(self, step: Step, optimizer: int) -> None:
        if optimizer in self._before:
            return
        groups = group_by_device_and_dtype(self._layer_weights(optimizer))
        specs = tuple(
            (tuple(group.layers), tuple(map(Tensor.numel, group.tensors)), tuple(group.shares)) for group in groups
        )
        are_parameters = self.context.layout.holds_whole_tensors and all(
            isinstance(group.tensors[0], nn.Parameter) for group in groups
        )
        before = _BeforeUpdate(
            SquaredNorms(),
            groups if are_parameters else None,
            [],
            sampling_plans(specs, len(self.context.layers.names)),
        )
        for group, plan in zip(groups, before.plans, strict=True):
            before.norms.add_norms(norms(group.tensors, rough=True), group.layers, group.shares)
            before.samples.append(_sample(group.tensors, plan))
        self._before[optimizer] = before

    def update_end(self, step: Step, optimizer: int) -> None:
        before = self._before.pop(optimizer, None)
        if before is None:
            return
        changes, groups = SquaredNorms(), before.groups or group_by_device_and_dtype(self._layer_weights(optimizer))
        for group, old, plan in zip(groups, before.samples, before.plans, strict=True):
            new = _sample(group.tensors, plan)
            change = new.to(torch.promote_types(old.dtype, torch.float32)).sub_(old)
            changes.add_norms(norms(change.split_with_sizes(plan.sizes), rough=True), plan.layers, plan.shares)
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
