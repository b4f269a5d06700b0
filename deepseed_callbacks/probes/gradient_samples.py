"""One small parameter of each layer, whose gradient stands for the layer's between deep steps."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..instrument.step import DeferredValue, Step
from ..sharding.layout import Layout

_LARGEST = 1 << 16  # elements
_WARM_UP = 10  # steps
_OVER_PEAK = 30.0
_OVER_START = 3.0  # a model that has converged gives a tiny gradient on most batches

Sample = list[tuple[list[str], DeferredValue]]


class GradientSamples:
    def __init__(self, layout: Layout) -> None:
        self._parameters: dict[str, torch.Tensor] = {}
        for parameter in layout.model.parameters() if layout.whole else ():
            layer = layout.layers.owner(parameter)
            if layer and parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
                limit = self._parameters[layer].numel() - 1 if layer in self._parameters else _LARGEST
                if parameter.is_floating_point() and 0 < parameter.numel() <= limit:
                    self._parameters[layer] = parameter
        self._latest: list[tuple[list[str], torch.Tensor]] = []
        self._calm: tuple[dict[str, float], float] = ({}, 1.0)  # sizes, and their loss scale
        self._count = 0
        self._peak = self._start = 0.0

    def read(self, step: Step) -> None:
        """Take their L1 norms, which overflow later than L2's, in one fused call."""
        groups: dict[Any, tuple[list[str], list[torch.Tensor]]] = {}
        for layer, parameter in self._parameters.items():
            if (gradient := parameter.grad) is None or gradient.is_sparse:
                continue
            layers, gradients = groups.setdefault((gradient.device, gradient.dtype), ([], []))
            layers.append(layer)
            gradients.append(gradient.detach() if gradient.requires_grad else gradient)
        self._latest = [
            (layers, torch.stack(torch._foreach_norm(gradients, 1, dtype=torch.promote_types(dtype, torch.float32))))
            for (_, dtype), (layers, gradients) in groups.items()
        ]

    def copy_to_host(self, step: Step) -> Sample:
        sample = [(layers, step.copy_to_host(norms)) for layers, norms in self._latest]
        self._latest = []
        return sample

    @staticmethod
    def sizes(sample: Sample) -> dict[str, float]:
        sizes: dict[str, float] = {}
        for layers, slot in sample:
            sizes.update(zip(layers, slot.values, strict=True))
        return sizes

    def surge(self, sizes: dict[str, float], scale: float) -> dict[str, float] | None:
        """How many times each has grown in one step, if together they are far above their recent peak."""
        total = sum(sizes.values()) / scale
        if not 0 < total < math.inf:
            return None
        self._count += 1
        surged = self._count > _WARM_UP and total > max(_OVER_PEAK * self._peak, _OVER_START * self._start)
        (before, old_scale), self._calm = self._calm, (sizes, scale)
        self._peak = max(self._peak * 0.99, total)
        if self._count == _WARM_UP:
            self._start = total
        if not surged:
            return None
        return {layer: size / scale / (before[layer] / old_scale) for layer, size in sizes.items() if before.get(layer)}
