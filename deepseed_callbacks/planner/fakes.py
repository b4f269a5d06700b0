"""Helpers for `trace`: measure the memory of fake CPU tensors, and make CPU ops save what CUDA ops would."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ..torch_utils.compat import TorchDispatchMode, parameter_and_buffer_tables, run_backward
from ..torch_utils.tensors import tensors_in

# Ops that CUDA autocast runs in fp32 but CPU autocast does not.
_CUDA_FP32_OPS = ("layer_norm", "softmax", "log_softmax", "pow", "__pow__", "rsqrt", "exp", "log", "softplus")


def make_fake(model: nn.Module) -> None:
    """Replace a model's meta tensors with fake tensors of the active FakeTensorMode. Tied weights stay tied."""
    fake_of: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        tables = parameter_and_buffer_tables(module)
        for table in tables:
            for name, tensor in table.items():
                if tensor is not None and tensor not in fake_of:
                    fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                    fake_of[tensor] = nn.Parameter(fake, tensor.requires_grad) if table is tables[0] else fake
                table[name] = fake_of.get(tensor)


class MemoryTracker(TorchDispatchMode):
    """Tracks the current (`live`) and `peak` bytes of the storages that operations return."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._seen: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(result):
            if id(storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(id(storage))
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, key: int, nbytes: int) -> None:
        self._seen.discard(key)
        self.live -= nbytes

    @contextmanager
    def ignoring_temporaries(self, ignore: bool) -> Iterator[None]:
        """If ``ignore`` is true, exclude from the peak any memory that is freed before the block ends."""
        peak = self.peak
        yield
        if ignore:
            self.peak = max(peak, self.live)

    @staticmethod
    def storage_bytes(tensors: Iterable[torch.Tensor | None]) -> int:
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors if tensor is not None)


class EmulateCuda(TorchFunctionMode):
    """Makes CPU ops save the same tensors for backward as their CUDA versions.

    Without this mode, the CPU stores dropout masks as floats, cannot fuse attention that has dropout, and runs fewer
    ops in fp32 under autocast. ``has_flash`` is false for a GPU with no fused kernel for grouped-query attention.
    """

    def __init__(self, enabled: bool, has_flash: bool) -> None:
        super().__init__()
        self._enabled, self._has_flash = enabled, has_flash

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._enabled:
            return func(*args, **kwargs)
        if func is functional.dropout and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func is functional.scaled_dot_product_attention:
            if len(args) >= 3 and (heads := args[0].shape[1]) != args[1].shape[1]:
                if not self._has_flash:
                    with sdpa_kernel(SDPBackend.MATH):
                        return func(*args, **kwargs)
                # An older torch fuses on the CPU only if the head counts match. These views keep the same bytes alive.
                args = (args[0], *(each[:, :1].expand(-1, heads, -1, -1) for each in args[1:3]), *args[3:])
            kwargs = kwargs | {"dropout_p": 0.0}
        if getattr(func, "__name__", "") in _CUDA_FP32_OPS and torch.is_autocast_enabled("cpu"):
            args, kwargs = tuple(map(_fp32, args)), {name: _fp32(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)

    @staticmethod
    def backward(loss: torch.Tensor) -> None:
        """Run backward with this mode still active.

        `Tensor.backward` would dispatch to `__torch_function__`, which disables the mode while it runs. The forward
        that activation checkpointing recomputes would then run without the mode.
        """
        run_backward((loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True)


def _fp32(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value
