"""Which layers do the same work, and so should take the same time."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import nn

from ..instrument.context import RunContext
from ..instrument.graph import LayerCall
from ..instrument.step import Cadence, Step
from ..sharding.shards import full_shape
from ..torch_utils.tensors import first_tensor
from .base import Probe

_ATTENTION_SETTINGS = ("attention_type", "layer_type", "sliding_window", "is_sliding", "window_size")


def _structure(module: nn.Module) -> tuple[Any, ...]:
    """What sets a layer's cost, apart from its input: its weights, which of them train, and its attention type."""
    weights = [(full_shape(each), each.requires_grad) for each in module.parameters()]
    settings = [
        repr(vars(part)[name]) for part in module.modules() for name in _ATTENTION_SETTINGS if name in vars(part)
    ]
    return (*weights, *settings)


class LayerGroups(Probe):
    """Groups the layers that do the same work, so that the `slow_layer` alert can compare their times.

    Layers are in one group if they have the same structure and, in this step, the same output shapes. The groups are
    sent as the `layer_groups` signal whenever they change.
    """

    name = "sibling"
    keys = ("slow_layer",)
    cadence = Cadence.DEEP

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._layer_indices = {name: index for index, name in enumerate(context.layers.names)}
        self._structure_of_layer: dict[str, int] = {}  # layer → a value of `_structure_ids`
        self._structure_ids: dict[tuple[Any, ...], int] = {}
        self._output_shapes: dict[str, list[Any]] = defaultdict(list)
        self._groups: list[list[int]] = []

    def layer_end(self, step: Step, call: LayerCall, output: Any) -> None:
        name, module = call.layer.name, call.layer.module
        if call.replay or module is None:
            return
        if name not in self._structure_of_layer:  # a lazy module has no shapes before its first call
            self._structure_of_layer[name] = self._structure_ids.setdefault(
                _structure(module), len(self._structure_ids)
            )
        tensor = first_tensor(output)
        self._output_shapes[name].append(None if tensor is None or tensor.is_nested else tensor.shape)

    def step_end(self, step: Step) -> None:
        by_workload: dict[Any, list[int]] = defaultdict(list)
        for name, shapes in self._output_shapes.items():
            by_workload[(self._structure_of_layer[name], *shapes)].append(self._layer_indices[name])
        self._output_shapes.clear()
        groups = sorted(sorted(group) for group in by_workload.values() if len(group) > 1)
        if groups != self._groups:
            step.metrics.signals.layer_groups = self._groups = groups
