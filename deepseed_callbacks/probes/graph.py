"""Reads the autograd graph that a forward has built, and says which layer made each node.

Autograd numbers its nodes in order of creation, so a layer's nodes are those numbered during its call. That holds
through in-place operations, views, and any kind of output, where hooks on modules or tensors go astray.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import torch

from ..devices import Device
from ..layers import Layer
from ..tensors import tensors_in

Node = Any  # torch.autograd.graph.Node, with its private members

next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def leaves(roots: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The tensors at which a backward from these tensors or edges ends. This raises nothing."""
    pending = [getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in roots]
    seen: set[Node] = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            if type(node).__name__ == "AccumulateGrad":
                yield node.variable
            pending += (following for following, _ in node.next_functions)


@dataclass(slots=True, eq=False)
class LayerCall:
    """One run of a layer's forward."""

    layer: Layer
    device: Device
    replay: bool  # run again by activation checkpointing, during backward
    records: bool  # with autograd on
    first_node: int
    end_node: int = 0


Doors = dict[LayerCall, tuple[list[Node], Node]]


class Graph:
    """The nodes behind an output that were made from ``first_node`` on. It is walked only if someone asks.

    ``calls`` are in order and do not nest. Keep no reference to it: it keeps the nodes, and what they have saved.
    """

    def __init__(self, output: Any, calls: Sequence[LayerCall], first_node: int, replay: bool = False) -> None:
        self.calls, self.replay = calls, replay
        self.heads: Sequence[Node] = ()  # of each call's first output
        self.familiar = False  # built as the last step's was, as far as can be told without a walk
        self._output, self._first_node = output, first_node
        self._end_node = next_node_number()  # also keeps out the gradient accumulators, which take the highest number

    @property
    def node_count(self) -> int:
        """At most: some may have been dropped."""
        return self._end_node - self._first_node

    def outline(self) -> list[Any]:
        """How many nodes were made in and between the layers."""
        first = self._first_node
        spans = [(call.layer, call.first_node - first, call.end_node - first) for call in self.calls]
        return [self.node_count, *spans]

    @property
    def nodes(self) -> list[tuple[Node, LayerCall | None]]:
        """In order of creation. A checkpoint's node goes with the layer inside it, whose input it holds."""
        return self._walk[0]

    @property
    def doors(self) -> Doors:
        """For each call: the nodes by which backward can enter it, and the node that backward runs last."""
        return self._walk[1]

    @cached_property
    def _walk(self) -> tuple[list[tuple[Node, LayerCall | None]], Doors]:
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

        nodes, doors = [], Doors()
        unrecorded = {call.first_node - 1: call for call in reversed(calls) if not call.records}
        for number, node, call in sorted(found.values(), key=itemgetter(0)):
            if call is None:
                call = unrecorded.get(number) if "Checkpoint" in type(node).__name__ else None
            elif call not in doors:
                doors[call] = (entries[call], node)
            nodes.append((node, call))
        return nodes, doors


class Routes:
    """The way from each call's output to its last node. In a familiar graph that finds the doors without a walk."""

    def __init__(self) -> None:
        self._ways: list[tuple[list[int], int] | None] | None = None  # the edges, and the last node's place in its call
        self._learnt = False

    def doors(self, graph: Graph) -> Doors:
        if not graph.familiar:
            self._learnt = False
        elif not self._learnt:
            self._learnt, self._ways = True, self._learn(graph)
        elif self._ways is not None and (doors := self._follow(graph, self._ways)) is not None:
            return doors
        return graph.doors

    @staticmethod
    def _learn(graph: Graph) -> list[tuple[list[int], int] | None] | None:
        """None if backward can enter a call other than by its first output."""
        ways: list[tuple[list[int], int] | None] = []
        for call, head in zip(graph.calls, graph.heads, strict=True):
            if call not in graph.doors:
                ways.append(None)
                continue
            entries, last = graph.doors[call]
            if entries != [head]:
                return None
            paths: dict[Node, list[int]] = {head: []}
            pending = [head]
            for node in pending:
                for edge, (following, _) in enumerate(node.next_functions):
                    inside = following is not None and call.first_node <= following._sequence_nr() < call.end_node
                    if inside and following not in paths:
                        paths[following] = [*paths[node], edge]
                        pending.append(following)
            ways.append((paths[last], last._sequence_nr() - call.first_node))
        return ways

    @staticmethod
    def _follow(graph: Graph, ways: list[tuple[list[int], int] | None]) -> Doors | None:
        doors = Doors()
        try:
            for call, head, way in zip(graph.calls, graph.heads, ways, strict=True):
                if way is not None:
                    node = head
                    for edge in way[0]:
                        node = node.next_functions[edge][0]
                    if node._sequence_nr() != call.first_node + way[1]:
                        return None
                    doors[call] = ([head], node)
        except (AttributeError, IndexError):  # the way has ended early
            return None
        return doors
