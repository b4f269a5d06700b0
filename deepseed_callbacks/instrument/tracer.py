"""Hooks the layers during deep steps, and turns their calls into events for the probes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ..probes.base import RunContext
from ..torch_utils.hooks import ForwardHooks
from ..torch_utils.layers import Layer
from ..torch_utils.tensors import first_tensor
from .graph import Graph, LayerCall, in_backward, next_node_number
from .step import Step

LAYER_KEYS = ("forward_ms", "backward_ms", "activation_rms", "activation_max", "activation_bytes")
COMPILED = "Layers inside a torch.compile region cannot be hooked. Compile each block instead to get them."
NOT_CALLED = (
    "No layer ran where it could be hooked. That is so inside torch.compile, and in nn.DataParallel's replicas."
)

_MOST_CALLS = 200_000  # reached only when forwards go on and no step ever ends


def takes_fast_path(module: nn.Module) -> bool:
    """Whether torch may run a fused kernel here that a hook or a function mode would switch off, changing results."""
    return isinstance(module, nn.TransformerEncoderLayer | nn.MultiheadAttention) and not module.training


class Tracer:
    def __init__(self, context: RunContext, emit: Callable[..., None], run: Callable[..., None]) -> None:
        self._context, self._emit = context, emit
        self._hooks = [
            ForwardHooks(layer.module, partial(run, self._before, layer), partial(run, self._after, layer))
            for layer in context.layers.layers
            if layer.module is not None and not layer.compiled
        ]
        self._any_compiled = any(layer.compiled for layer in context.layers.layers)
        self._step: Step | None = None
        self._first_node: int | None = None  # of the model's forward under way
        self._open: list[LayerCall | None] = []
        self._calls: list[LayerCall] = []
        self._unrecorded: set[Layer] = set()
        self._count = 0
        self._unseen = False
        self._root_layers: dict[nn.Module, Layer] = {}
        if self._any_compiled:
            context.metadata.mark_unavailable(LAYER_KEYS, COMPILED)

    def leave_to_adapter(self, module: nn.Module) -> None:
        """A layer that is a whole model is reported through the forward events, and needs no hooks of ours."""
        self._hooks = [hook for hook in self._hooks if hook.module is not module]
        self._root_layers.update((module, layer) for layer in self._context.layers.layers if layer.module is module)

    def attach_hooks(self, step: Step) -> None:
        self._step = step
        for hook in self._hooks:
            if not (isinstance(hook.module, nn.TransformerEncoderLayer) and takes_fast_path(hook.module)):
                hook.attach_hooks()

    def remove_hooks(self) -> None:
        self._step, self._first_node = None, None
        for hook in self._hooks:
            hook.remove_hooks()

    def close(self) -> None:
        for hook in self._hooks:
            hook.detach()

    def forward_begin(self, module: nn.Module | None) -> None:
        self._first_node, self._open, self._calls = next_node_number(), [], []
        if module in self._root_layers:
            self._before(self._root_layers[module], (), {})

    def forward_end(self, step: Step, output: Any) -> None:
        if self._open and (call := self._open[-1]) is not None and call.layer.module in self._root_layers:
            self._after(call.layer, output)
        first_node, calls, self._first_node, self._calls = self._first_node, self._calls, None, []
        if first_node is not None:
            self._emit("graph", step, Graph(output, calls, first_node))

    def step_end(self) -> None:
        if not self._any_compiled and self._unseen == bool(self._count):
            self._unseen = not self._count
            self._context.metadata.mark_unavailable(LAYER_KEYS, NOT_CALLED if self._unseen else None)
        self._count, self._unrecorded, self._open = 0, set(), []

    def _before(self, layer: Layer, args: Any, kwargs: Any) -> None:
        replay, records = in_backward(), torch.is_grad_enabled()
        evaluating = self._first_node is None and not records and not replay
        if self._step is None or evaluating or self._count > _MOST_CALLS:
            self._open.append(None)
            return
        self._count += 1
        device = self._context.device
        if device.kind != "cpu":  # the model may be spread over several
            assert layer.module is not None
            place = next(layer.module.parameters(), first_tensor((args, kwargs)))
            if place is not None and place.device.type == device.kind:
                device = self._context.machine.device(place.device)
        if torch.is_autocast_enabled(device.kind):
            self._context.autocast = torch.get_autocast_dtype(device.kind)
        if not records:
            self._unrecorded.add(layer)
        call = LayerCall(layer, device, replay, records, next_node_number())
        self._open.append(call)
        self._emit("layer_begin", self._step, call)

    def _after(self, layer: Layer, output: Any) -> None:
        call = self._open.pop() if self._open else None
        if call is None or call.layer is not layer or self._step is None:
            return
        call.end_node = next_node_number()
        self._emit("layer_end", self._step, call, output)
        if any(self._open):
            return  # inside another layer, which takes its nodes
        if self._first_node is not None and not call.replay:
            self._calls.append(call)
        elif not call.replay or layer in self._unrecorded:
            # No model forward will end with these nodes: they are a reentrant checkpoint's, or it was bypassed.
            self._emit("graph", self._step, Graph(output, [call], call.first_node, call.replay))
