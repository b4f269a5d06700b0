"""The bytes that autograd holds for backward, read from the graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from ..core.rank_metrics import OUTSIDE
from ..instrument.graph import Graph, Node
from ..instrument.step import Step
from ..torch_utils.tensors import size_of, storages, tensors_in
from ..torch_utils.wrappers import parameters_of
from .base import MicroBatchResult, Probe, RunContext

_READABLE = hasattr(torch._C._autograd.SavedTensor, "data")  # unpacking instead would replay a checkpoint


@cache
def _saved_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _saved(node: Node) -> list[Any]:
    found: list[Any] = []
    kind: type = type(node)
    for attribute in _saved_attributes(kind):
        try:
            saved = getattr(node, attribute)
        except RuntimeError:  # freed by a backward inside the forward
            continue
        found += saved if isinstance(saved, tuple) else (saved,)
    return found


def _checkpoint_inputs(unpack_hook: Any) -> Iterator[Any]:
    """A non-reentrant checkpoint keeps its inputs outside the graph, in a frame that its unpack hook closes over."""
    for cell in getattr(unpack_hook, "__closure__", None) or ():
        frame = cell.cell_contents
        if type(frame).__name__ == "_CheckpointFrame":
            if hasattr(frame, "saved_args"):
                yield from (arg for arg in frame.saved_args if type(arg).__name__ == "SavedTensor")
            elif frame.input_saver.grad_fn is not None:
                yield from _saved(frame.input_saver.grad_fn)


class ActivationMemory(Probe):
    """Counts each storage once, for the first layer that saves it. Nothing is unpacked, so nothing is replayed."""

    name = "activation memory"
    keys = ("memory/activations_bytes", "activation_bytes")
    deep_only = True

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._counted: set[int] | None = None
        self._bytes: Counter[str] = Counter()
        self._largest: Counter[str] = Counter()
        self._whole = False  # whether a forward of the whole model was read

    @staticmethod
    def _held(node: Node, unpack_hooks: set[int]) -> list[torch.Tensor]:
        held, pending = [], _saved(node)
        for saved in pending:
            if saved is None:
                continue
            held += tensors_in(saved.data)
            hook = saved.unpack_hook
            if hook is not None and id(hook) not in unpack_hooks:
                unpack_hooks.add(id(hook))
                pending += _checkpoint_inputs(hook)
        if isinstance(node, BackwardCFunction):
            # What a custom function put straight on its context, but not a checkpoint's copy of the random state.
            held += (each for each in tensors_in(vars(node)) if each.is_floating_point())
        return held

    def graph(self, step: Step, graph: Graph) -> None:
        if graph.replay or not _READABLE:
            return
        if self._counted is None:
            model = self.context.layout.model
            self._counted = {each._cdata for each in storages([*parameters_of(model), *model.buffers()])}
        kind, unpack_hooks = self.context.device.kind, set[int]()
        for call, nodes in groupby(graph.nodes, itemgetter(1)):
            held = [
                tensor
                for node, _ in nodes
                for tensor in self._held(node, unpack_hooks)
                if not (isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter))  # just gathered
            ]
            new = [each for each in storages(held) if each._cdata not in self._counted and each.device.type == kind]
            self._counted.update(each._cdata for each in new)
            self._bytes[OUTSIDE if call is None else call.layer.name] += size_of(new)

    def forward_end(self, step: Step, output: Any) -> None:
        self._whole = True

    def backward_end(self, step: Step) -> None:
        if self._bytes.total() >= self._largest.total():
            self._largest = self._bytes or self._largest
        self._counted, self._bytes = None, Counter()

    def micro_batch_end(self, step: Step, result: MicroBatchResult) -> None:
        self.backward_end(step)

    def step_end(self, step: Step) -> None:
        if not _READABLE:
            self.context.metadata.mark_unavailable(
                self.keys, f"torch {torch.__version__} does not show what autograd has saved."
            )
            return
        largest, self._largest = self._largest, Counter()
        step.metrics.layers["activation_bytes"] = {name: size for name, size in largest.items() if name != OUTSIDE}
        if largest and self._whole:
            step.metrics.scalars["memory/activations_bytes"] = largest.total()
        else:
            self.context.metadata.mark_unavailable(
                self.keys[:1], "The model's output, which leads to its graph, was not seen."
            )
        self._whole = False
