"""On a CPU, layers' outputs are set aside, and summed only if the loss or the gradient then shows harm.

A sum costs several times as much as a reference, and a CPU's loss can be read at once. An accelerator's cannot.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..tensors import first_tensor, version_of

_ROOM = 16 << 20  # bytes, for one forward; outputs beyond it are summed at once
_LEAST = 1024  # bytes, what the smallest counts for
_NONE: frozenset[str] = frozenset()


class Shelf:
    """Takes only the outputs of layers that were seen, on the last deep step, not to be overwritten later."""

    def __init__(self) -> None:
        self.takes: frozenset[str] = frozenset()  # the layers whose outputs need no sum now
        self.entries: list[tuple[str, Tensor, int]] = []  # layer, output, and its version
        self.lasting: frozenset[str] = frozenset()
        self._room, self._detaches = _ROOM, True

    def open(self, briefly: bool = False) -> None:
        """``briefly`` is until the forward ends, and so long an output's graph lives anyway."""
        self.takes, self._detaches = self.lasting, not briefly

    def shut(self) -> None:
        self.takes, self._detaches = _NONE, True

    def put(self, layer: str, output: Any) -> bool:
        """Whether it was taken. This runs unguarded, so it raises nothing."""
        if type(output) is tuple and output:
            output = output[0]
        if type(output) is not Tensor:
            return False
        try:
            entry = (layer, output.detach() if self._detaches else output, output._version)
            room = self._room - output.nbytes - _LEAST
        except RuntimeError:  # sparse, nested, or made in inference mode
            return False
        if room < 0:
            return False
        self._room = room
        self.entries.append(entry)
        return True

    def try_out(self, layer: str, output: Any) -> None:
        """On a deep step. A view of a weight will not do: a fused optimizer changes it and leaves its version alone."""
        tensor = first_tensor(output)
        if tensor is not None and not isinstance(tensor._base, torch.nn.Parameter):
            self.put(layer, output)

    def put_sum(self, layer: str, total: Tensor) -> None:
        """Keep the order of the layers, where one had to be summed at once."""
        self.entries.append((layer, total, version_of(total)))

    def learn(self) -> None:
        """See which of a deep step's outputs would have served, and let them go."""
        spoilt = {
            layer
            for layer, output, version in self.entries
            if not _intact(output, version) or output.untyped_storage().nbytes() > 2 * output.nbytes  # a small view
        }
        self.lasting = frozenset(layer for layer, _, _ in self.entries) - spoilt
        self.clear()

    def take(self) -> Iterator[tuple[str, Tensor]]:
        """Empty it, giving the outputs that are still as they were."""
        entries = self.entries
        self.clear()
        return ((layer, output) for layer, output, version in entries if _intact(output, version))

    def clear(self) -> None:
        self.entries, self._room = [], _ROOM


def _intact(output: Tensor, version: int) -> bool:
    """False too once its memory has been given back, as pipeline schedules do."""
    if version_of(output) != version or not output.is_floating_point() or output.layout is not torch.strided:
        return False
    return not torch._C._functorch.is_functorch_wrapped_tensor(output) and output.untyped_storage().nbytes() > 0
