"""An optimizer's parameters and their layers, which cost far less to check than to work out again."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ..layers import LayerMap
from ..tensors import GRADIENT
from .shards import Shards

_TRAINS = attrgetter("requires_grad")


def built(parameters: list[Any]) -> list[torch.Tensor]:
    """Without those of lazy modules that have yet to run."""
    return parameters if set(map(type, parameters)) <= {nn.Parameter} else [p for p in parameters if not is_lazy(p)]


def _same(some: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(some) == len(others) and all(map(is_, some, others))


class Trainees:
    """What the last of some optimizers updates, given what each of them lists."""

    def __init__(self, listed: list[list[torch.Tensor]], layers: LayerMap) -> None:
        self._listed, self._trains = listed, list(map(_TRAINS, listed[-1]))
        ready, taken = built(listed[-1]), set(map(id, chain(*listed[:-1])))
        self._complete = len(ready) == len(listed[-1])
        self.parameters = list({id(p): p for p in ready if p.requires_grad and id(p) not in taken}.values())
        owners, names = tuple(map(layers.owner, self.parameters)), tuple(map(layers.name_of, self.parameters))
        self.weights = Shards(owners, self.parameters, (1.0,) * len(owners), names)

    def is_current(self, listed: list[list[torch.Tensor]]) -> bool:
        return self._complete and all(map(_same, listed, self._listed)) and [*map(_TRAINS, listed[-1])] == self._trains

    def gradients(self) -> Shards:
        weights, gradients = self.weights, list(map(GRADIENT, self.parameters))
        shards = Shards(weights.layers, gradients, weights.shares, weights.names)
        return shards.where([each is not None for each in gradients])
