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

_ATTENTION_KIND = ("attention_type", "layer_type", "sliding_window", "is_sliding", "window_size")


def _build(module: nn.Module) -> tuple[Any, ...]:
    """What sets a layer's cost, apart from its input."""
    weights = [(full_shape(each), each.requires_grad) for each in module.parameters()]
    kinds = [repr(vars(part)[name]) for part in module.modules() for name in _ATTENTION_KIND if name in vars(part)]
    return (*weights, *kinds)


class LayerGroups(Probe):
    """Signals ``siblings``, groups of places in the list of layers, whenever they change."""

    name = "sibling"
    keys = ("slow_layer",)
    cadence = Cadence.DEEP

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._places = {name: place for place, name in enumerate(context.layers.names)}
        self._builds: dict[str, int] = {}
        self._kinds: dict[tuple[Any, ...], int] = {}
        self._shapes: dict[str, list[Any]] = defaultdict(list)
        self._groups: list[list[int]] = []

    def layer_end(self, step: Step, call: LayerCall, output: Any) -> None:
        name, module = call.layer.name, call.layer.module
        if call.replay or module is None:
            return
        if name not in self._builds:  # only now, since a lazy module has no shapes before its first call
            self._builds[name] = self._kinds.setdefault(_build(module), len(self._kinds))
        tensor = first_tensor(output)
        self._shapes[name].append(None if tensor is None or tensor.is_nested else tensor.shape)

    def step_end(self, step: Step) -> None:
        alike: dict[Any, list[int]] = defaultdict(list)
        for name, shapes in self._shapes.items():
            alike[(self._builds[name], *shapes)].append(self._places[name])
        self._shapes.clear()
        groups = sorted(sorted(group) for group in alike.values() if len(group) > 1)
        if groups != self._groups:
            step.metrics.signals.layer_groups = self._groups = groups
