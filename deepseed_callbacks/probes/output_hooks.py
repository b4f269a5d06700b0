"""The hooks of the non-finite watch: the only layer hooks that stay on between deep steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._C import _is_tracing
from torch.compiler import is_compiling

from ..torch_utils.hooks import HookHandle
from ..torch_utils.tensors import first_tensor
from ..torch_utils.wrappers import unwrap_model
from .base import RunContext

See = Callable[[str, Any], None]


class _OutputHook:
    """`hooks.Hook`, cut down to what every layer can pay for on every step."""

    def __init__(self, layer: str, module: nn.Module, see: See) -> None:
        self.layer, self._module, self._see = layer, module, see
        self._attachment: HookHandle | None = None
        self._id = -1
        self.table: Any = module._forward_hooks
        self.fired = False  # if it never has, a compiler may have traced it, and would recompile at any change

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if is_compiling() or module is not self._module:
            return
        if not _is_tracing():
            self.fired = True
            self._see(self.layer, output)

    def attach_hooks(self) -> None:
        if self._attachment is None:
            handle = self._module.register_forward_hook(self)
            self._attachment, self._id = HookHandle(handle), handle.id

    def go_last(self) -> None:
        """Another hook may replace the output, and then that is the layer's output."""
        if self.fired and self._id in self.table:
            self.table.move_to_end(self._id)

    def detach(self) -> None:
        if self._attachment is not None:
            self._attachment.remove()
            self._attachment = None


class OutputHooks:
    """Calls ``see(layer, output)`` after each call of each layer."""

    def __init__(self, context: RunContext, see: See) -> None:
        layers = context.layers
        # Any hook switches off an encoder layer's fused kernel, so ours is there only while that layer is training.
        fused = {
            part: module
            for module in unwrap_model(layers.model).modules()
            if isinstance(module, nn.TransformerEncoderLayer)
            for part in module.modules()
        }
        self._lasting: list[_OutputHook] = []
        self.passing: list[tuple[_OutputHook, nn.Module]] = []
        for layer in layers.layers:
            if layer.module is None or layer.compiled or isinstance(layer.module, torch.jit.ScriptModule):
                continue
            hook = _OutputHook(layer.name, layer.module, see)
            if layer.module in fused:
                self.passing.append((hook, fused[layer.module]))
            else:
                self._lasting.append(hook)
        for hook in self._lasting:
            hook.attach_hooks()
        self._tables = [hook.table for hook in self._lasting]

    def forward_begin(self) -> None:
        if sum(map(len, self._tables)) > len(self._tables):
            for hook in self._lasting:
                hook.go_last()
        for hook, encoder in self.passing:
            if encoder.training:
                hook.attach_hooks()

    def forward_end(self) -> None:
        for hook, _ in self.passing:
            if hook.fired:
                hook.detach()

    def close(self) -> None:
        for hook in (*self._lasting, *(hook for hook, _ in self.passing)):
            hook.detach()


def register_first(output: Any, see: Callable[[torch.Tensor], None]) -> bool:
    """Show ``see`` the output's gradient as it arrives, before other hooks change it. Whether there will be one."""
    tensor = first_tensor(output, torch.Tensor.is_floating_point)
    if tensor is None or tensor.grad_fn is None:
        return False
    tensor.register_hook(see)
    table: Any = tensor._backward_hooks
    for key in list(table)[:-1]:  # autograd reads the plain dict's order, which `move_to_end` leaves alone
        table[key] = table.pop(key)
    return True
