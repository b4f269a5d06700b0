"""A cheap view of the gradients between deep steps: one small parameter stands for each layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..core.signals import GradientSurge
from ..instrument.step import Step
from ..sharding.layout import Layout
from ..torch_utils.compat import foreach_norm

_LARGEST_SAMPLE = 1 << 16  # elements

_WARM_UP_STEPS = 10
_OVER_PEAK = 30.0  # times the recent peak, for a surge
_OVER_START = 3.0  # times the size after the warm-up too, since a converged model has tiny gradients on most batches
_PEAK_DECAY = 0.99  # for each step that is observed

Norms = Callable[[], dict[str, float]]  # a finisher calls it to get a norm for each layer
_DeviceNorms = list[tuple[list[str], Tensor]]  # for each device and dtype: the layers, and their norms


class GradientSamples:
    """Reads each layer's smallest parameter among those that an optimizer updates, and so also clears.

    A layer has no sample if even that one is large, and none has where parameters are sharded.
    """

    def __init__(self, layout: Layout) -> None:
        self._parameters: dict[str, Tensor] = {}
        for parameter in layout.gradient_leaves() if layout.holds_whole_tensors else ():
            layer = layout.layers.owner(parameter)
            if layer:
                limit = self._parameters[layer].numel() - 1 if layer in self._parameters else _LARGEST_SAMPLE
                if parameter.is_floating_point() and 0 < parameter.numel() <= limit:
                    self._parameters[layer] = parameter
        self.has_parameters = bool(self._parameters)
        self._latest: _DeviceNorms = []

    def read_gradients(self) -> None:
        """Take the norms of the gradients as they are now, in place of any earlier reading in this step."""
        self._latest = _l1_norms((layer, parameter.grad) for layer, parameter in self._parameters.items())

    def take_gradient_norms(self, step: Step) -> Norms:
        """Copy the last reading to the host with the step."""
        latest, self._latest = self._latest, []
        return _copy_to_host(latest, step)

    def weight_norms(self, step: Step) -> Norms:
        """Take the norms of the parameters themselves, and copy them to the host with the step."""
        return _copy_to_host(_l1_norms(self._parameters.items()), step)


def _l1_norms(tensors: Iterable[tuple[str, Tensor | None]]) -> _DeviceNorms:
    """L1 norms overflow later than L2 norms."""
    groups: dict[tuple[torch.device, torch.dtype], tuple[list[str], list[Tensor]]] = {}
    for layer, tensor in tensors:
        if tensor is not None and not tensor.is_sparse:
            layers, group = groups.setdefault((tensor.device, tensor.dtype), ([], []))
            layers.append(layer)
            group.append(tensor.detach() if tensor.requires_grad else tensor)
    return [
        (layers, torch.stack(list(foreach_norm(group, 1, dtype=torch.promote_types(dtype, torch.float32)))))
        for (_, dtype), (layers, group) in groups.items()
    ]


def _copy_to_host(norms: _DeviceNorms, step: Step) -> Norms:
    copies = [(layers, step.copy_to_host(values)) for layers, values in norms]
    return lambda: {layer: norm for layers, copy in copies for layer, norm in zip(layers, copy.values, strict=True)}


class SurgeDetector:
    """Notices when the gradient samples together are far above their recent peak."""

    def __init__(self) -> None:
        self._previous: tuple[dict[str, float], float] = ({}, 1.0)  # norms, and their loss scale
        self._count = 0
        self._peak = self._start = 0.0

    def observe(self, norms: dict[str, float], loss_scale: float) -> GradientSurge | None:
        total = sum(norms.values()) / loss_scale
        if not 0 < total < math.inf:
            return None
        self._count += 1
        surged = self._count > _WARM_UP_STEPS and total > max(_OVER_PEAK * self._peak, _OVER_START * self._start)
        (before, old_scale), self._previous = self._previous, (norms, loss_scale)
        self._peak = max(self._peak * _PEAK_DECAY, total)
        if self._count == _WARM_UP_STEPS:
            self._start = total
        if not surged:
            return None
        growth = {
            layer: norm / loss_scale / (before[layer] / old_scale) for layer, norm in norms.items() if before.get(layer)
        }
        return GradientSurge(growth) if growth else None
