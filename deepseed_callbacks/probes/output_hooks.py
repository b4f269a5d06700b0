"""The hooks of the non-finite probe, which are the only layer hooks that stay attached between deep steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import is_grad_enabled, nn
from torch.compiler import is_compiling
from torch.jit import is_tracing

from ..torch_utils.hooks import HookHandle
from ..torch_utils.layers import LayerMap
from ..torch_utils.tensors import first_tensor
from ..torch_utils.wrappers import unwrap_model

OnOutput = Callable[[str, Any], None]  # takes a layer's name and its output


class _OutputHook:
    """One layer's forward hook. A hook that has never run may be part of a compiled graph, so it is never moved."""

    def __init__(self, layer: str, module: nn.Module, on_output: OnOutput) -> None:
        self._layer, self._module, self._on_output = layer, module, on_output
        self.handle: HookHandle | None = None
        self.fired = False
        self.fired_in_training = False  # which may be compiled even where evaluation is not

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if not is_compiling() and module is self._module and not is_tracing():
            self.fired = True
            self.fired_in_training |= is_grad_enabled()
            self._on_output(self._layer, output)

    def attach(self) -> HookHandle:
        if self.handle is None:
            self.handle = HookHandle(self._module.register_forward_hook(self))
        return self.handle

    def detach(self) -> None:
        if self.handle is not None:
            self.handle.remove()
            self.handle = None


class OutputHooks:
    """Calls ``on_output(layer, output)`` after each call of each layer."""

    def __init__(self, layers: LayerMap, on_output: OnOutput) -> None:
        # Any hook inside an `nn.TransformerEncoderLayer` switches off its fused inference kernel. So there, ours is
        # attached only for a forward in training mode.
        encoders = {
            part: module
            for module in unwrap_model(layers.model).modules()
            if isinstance(module, nn.TransformerEncoderLayer)
            for part in module.modules()
        }
        self._permanent: list[tuple[_OutputHook, HookHandle]] = []
        self._in_encoders: list[tuple[_OutputHook, nn.Module]] = []
        self.paused = False
        for layer in layers.layers:
            if layer.module is None or layer.compiled or isinstance(layer.module, torch.jit.ScriptModule):
                continue
            hook = _OutputHook(layer.name, layer.module, on_output)
            if layer.module in encoders:
                self._in_encoders.append((hook, encoders[layer.module]))
            else:
                self._permanent.append((hook, hook.attach()))

    def forward_begin(self) -> None:
        for hook, handle in self._permanent:
            if hook.fired and len(handle.table) > 1:
                handle.move(last=True)  # another hook may replace the output, and that is then the layer's output
        for hook, encoder in self._in_encoders:
            if encoder.training:
                hook.attach()

    def forward_end(self) -> None:
        for hook, _ in self._in_encoders:
            if hook.fired:
                hook.detach()

    def pause(self) -> None:
        self.paused = True
        for hook, handle in self._permanent:
            if hook.fired_in_training:
                handle.pause()

    def resume(self) -> None:
        if self.paused:
            self.paused = False
            for _, handle in self._permanent:
                handle.resume()

    def close(self) -> None:
        for hook, _ in (*self._permanent, *self._in_encoders):
            hook.detach()


def hook_gradient(output: Any, on_gradient: Callable[[torch.Tensor], None]) -> bool:
    """Pass an output's gradient to ``on_gradient`` before other hooks can change it. Returns whether it has one."""
    tensor = first_tensor(output, torch.Tensor.is_floating_point)
    if tensor is None or tensor.grad_fn is None:
        return False
    table: Any = tensor.register_hook(on_gradient).hooks_dict_ref()
    for key in list(table)[:-1]:  # autograd reads the underlying dict's order, which `move_to_end` leaves alone
        table[key] = table.pop(key)
    return True
