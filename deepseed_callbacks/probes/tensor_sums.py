"""One number for each tensor, in the order in which they were seen."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._C import _len_torch_dispatch_stack
from torch._C._functorch import is_functorch_wrapped_tensor

from ..instrument.step import Step
from ..torch_utils.tensors import hidden_from_dispatch_modes, main_output

_WIDE = (torch.float32, torch.bfloat16)  # bf16 has fp32's range, and a CPU would copy it to cast
_MOST = 50_000  # reached only when forwards go on and no step ever ends


def total(output: Any) -> torch.Tensor | None:
    """The sum of a module's main output, in a type that finite values do not overflow."""
    if (
        type(output) is torch.Tensor
        and output.dtype in _WIDE
        and not (output.is_nested or _len_torch_dispatch_stack() or is_functorch_wrapped_tensor(output))
        and output.layout is torch.strided
    ):
        # The usual case, which every layer pays for on every step.
        return (output.detach() if output.requires_grad else output).sum()
    with hidden_from_dispatch_modes():
        values = main_output(output)
        if values is None or values.element_size() == 1:
            return None
        return values.sum(dtype=torch.float32) if values.dtype == torch.float16 else values.sum()


class Entry(NamedTuple):
    layer: str
    value: float
    after: str | None  # the layer before it in the same pass


class Table:
    """A step's sums, for its finishers."""

    def __init__(self, layers: list[str], starts: set[int], values: Callable[[], list[float]]) -> None:
        self._layers, self._starts, self._values = layers, starts, values

    def __bool__(self) -> bool:
        return bool(self._layers)

    def non_finite(self) -> list[Entry]:
        layers, values = self._layers, self._values()
        if math.isfinite(sum(values)):
            return []
        bad = [(at, value) for at, value in enumerate(values) if not math.isfinite(value)]
        return [Entry(layers[at], value, None if at in self._starts else layers[at - 1]) for at, value in bad]


_NOTHING = Table([], set(), list)


class Sums:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._layers: list[str] = []
        self._sums: list[torch.Tensor] = []
        self._starts = {0}

    def __len__(self) -> int:
        return len(self._layers)

    def add(self, layer: str, value: torch.Tensor) -> None:
        if len(self._layers) < _MOST:
            self._layers.append(layer)
            self._sums.append(value)

    def end_pass(self) -> None:
        self._starts.add(len(self._layers))

    def copy_to_host(self, step: Step) -> Table:
        """Send them to the host with the step, and start again."""
        if not self._layers:
            return _NOTHING
        table = Table(self._layers, self._starts, step.copy_scalars_to_host(self._sums))
        self._reset()
        return table
