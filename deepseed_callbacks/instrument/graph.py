"""Reads the autograd graph that a forward has built, and says which layer made each node.

Autograd numbers its nodes in order of creation, so a layer's nodes are those numbered during its call. That holds
through in-place operations, views, and any kind of output, where hooks on modules or tensors go astray.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import torch

from ..torch_utils.devices import Device
from ..torch_utils.layers import Layer
from ..torch_utils.tensors import tensors_in

Node = Any  # torch.autograd.graph.Node, with its private members

next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


@dataclass(slots=True, eq=False)
class LayerCall:
    """One run of a layer's forward."""

    layer: Layer
    device: Device
    replay: bool  # run again by activation checkpointing, during backward
    records: bool  # with autograd on
    first_node: int
    end_node: int = 0


BoundaryNodes = dict[LayerCall, tuple[list[Node], Node]]


class Graph:
    """The nodes behind an output that were made from ``first_node`` on. It is walked only if someone asks.

    ``calls`` are in order and do not nest. Keep no reference to it: it keeps the nodes, and what they have saved.
    """

    def __init__(self, output: Any, calls: Sequence[LayerCall], first_node: int, replay: bool = False) -> None:
        self.calls, self.replay = calls, replay
        self._output, self._first_node = output, first_node
        self._end_node = next_node_number()  # also keeps out the gradient accumulators, which take the highest number

    @property
    def nodes(self) -> list[tuple[Node, LayerCall | None]]:
        """In order of creation. A checkpoint's node goes with the layer inside it, whose input it holds."""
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
        stack: list[tuple[Any, LayerCall | None]] = [([(each.grad_fn, 0) for each in tensors_in(self._output)], None)]
        while stack:
            edges, caller = stack.pop()
            for node, _ in edges:
                if node is None or not first_node <= (number := node._sequence_nr()) < end_node:
                    continue
                if caller is not None and caller.first_node <= number < caller.end_node:
                    call: LayerCall | None = caller
                else:
                    index = bisect_right(starts, number) - 1
                    call = calls[index] if index >= 0 and number < calls[index].end_node else None
                    if call is not None and node not in entries.setdefault(call, []):
                        entries[call].append(node)
                if node not in found:
                    found[node] = (number, node, call)
                    stack.append((node.next_functions, call))

        nodes, boundary_nodes = [], BoundaryNodes()
        unrecorded = {call.first_node - 1: call for call in reversed(calls) if not call.records}
        for number, node, call in sorted(found.values(), key=itemgetter(0)):
            if call is None:
                call = unrecorded.get(number) if "Checkpoint" in type(node).__name__ else None
            elif call not in boundary_nodes:
                boundary_nodes[call] = (entries[call], node)
            nodes.append((node, call))
        return nodes, boundary_nodes
