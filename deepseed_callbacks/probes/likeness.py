"""Tells when a forward is built as the one just before it, so that its graph need not be walked again."""

from __future__ import annotations

from typing import Any

import torch

from ..step import Step
from .base import Site
from .graph import Graph

_NODE_S = 5e-6  # about what walking one node costs
_ALWAYS_WALKED = 200  # nodes


def shape_of(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None or tensor.is_nested else (tensor.shape, tensor.dtype)


class Likeness:
    """Only for deep steps that follow each other and are too short to afford the walk, as with ``every=1``."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._last: tuple[int, list[Any]] = (-1, [])
        self._lone = 0  # graphs in a row that came long after the one before
        # Whether the next may be like the last. Only then are its layers' nodes held, which for a layer whose
        # output is dropped would keep all that it has saved.
        self.expected = False

    def holds(self, step: Step, graph: Graph, output_shapes: list[Any]) -> bool:
        site, (then, before), count = self._site, self._last, graph.node_count
        self._lone = self._lone + 1 if step.number - then > 1 else 0
        if self._lone > 1 or site.batch is None or count <= _ALWAYS_WALKED or site.governor.can_afford(count * _NODE_S):
            self._last, self.expected = (step.number, []), False
            return False
        trainable = [len(site.layout.trainable(index)) for index in range(len(site.layout.optimizers))]
        inputs = [(name, shape_of(tensor)) for name, tensor in site.batch.inputs.items()]
        signature = [graph.outline(), output_shapes, inputs, trainable, torch.is_autocast_enabled(site.device.kind)]
        self._last = (step.number, signature)
        if self.expected and not self._lone and signature == before:
            return True
        self.expected = all(call in graph.doors or call.end_node == call.first_node for call in graph.calls)
        return False
