"""Reads the autograd graph that a forward has built, and says which layer made each node.

Autograd numbers its nodes in order of creation, so a layer's nodes are those numbered during its call. That holds
through in-place operations, views and any kind of output, where hooks on modules or tensors give wrong answers.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

from ..torch_utils.compat import Node, next_node_number, node_number
from ..torch_utils.devices import Device, TimingEvent
from ..torch_utils.layers import Layer
from ..torch_utils.tensors import tensors_in


@dataclass(slots=True, eq=False)
class LayerCall:
    """One run of a layer's forward. The tracer fills in ``end_node`` and ``end`` when the forward returns."""

    layer: Layer
    device: Device
    replay: bool  # run again by activation checkpointing, during backward
    grad_enabled: bool
    first_node: int  # the call's autograd nodes have the numbers from this up to, not including, `end_node`
    start: TimingEvent
    end_node: int = 0
    end: TimingEvent = None


BoundaryNodes = dict[LayerCall, tuple[list[Node], Node]]


class Graph:
    """The nodes behind an output that were made from number ``first_node`` on. They are walked on first use.

    ``calls`` are in order and do not nest. Keep no reference to a graph: it keeps the nodes' saved tensors alive.
    """

    def __init__(self, output: Any, calls: Sequence[LayerCall], first_node: int, replay: bool = False) -> None:
        self.calls, self.replay = calls, replay
        self._output, self._first_node = output, first_node
        self._end_node = next_node_number()  # also keeps out the gradient accumulators, which take the highest number

    @property
    def nodes(self) -> list[tuple[Node, LayerCall | None]]:
        """Each node in order of creation, with the call that made it.

        A reentrant checkpoint's node goes with the layer inside the checkpoint, whose input it holds.
        """
        return self._walk[0]

    @property
    def boundary_nodes(self) -> BoundaryNodes:
        """For each call: the nodes by which backward can enter it, and the node that backward runs last."""
        return self._walk[1]

    @cached_property
    def _walk(self) -> tuple[list[tuple[Node, LayerCall | None]], BoundaryNodes]:
        calls, first_node, end_node = self.calls, self._first_node, self._end_node
        starts = [call.first_node for call in calls]
        found: dict[Node, tuple[int, Node, LayerCall | None]] = {}
        entries: dict[LayerCall, list[Node]] = {}
        # Each item has the edges that leave one node, and the call that made that node.
        stack: list[tuple[Any, LayerCall | None]] = [([(each.grad_fn, 0) for each in tensors_in(self._output)], None)]
        while stack:
            edges, source = stack.pop()
            for node, _ in edges:
                if node is None or not first_node <= (number := node_number(node)) < end_node:
                    continue
                if source is not None and source.first_node <= number < source.end_node:
                    call: LayerCall | None = source
                else:
                    index = bisect_right(starts, number) - 1
                    call = calls[index] if index >= 0 and number < calls[index].end_node else None
                    if call is not None and node not in entries.setdefault(call, []):
                        entries[call].append(node)
                if node not in found:
                    found[node] = (number, node, call)
                    stack.append((node.next_functions, call))

        nodes, boundaries = [], BoundaryNodes()
        # A reentrant checkpoint makes its one node just before it runs its layer without gradients.
        checkpointed = {call.first_node - 1: call for call in reversed(calls) if not call.grad_enabled}
        for number, node, call in sorted(found.values(), key=itemgetter(0)):
            if call is None:
                call = checkpointed.get(number) if "Checkpoint" in type(node).__name__ else None
            elif call not in boundaries:
                boundaries[call] = (entries[call], node)
            nodes.append((node, call))
        return nodes, boundaries
