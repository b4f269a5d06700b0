"""This rank's parts of parameters, or of their gradients."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import torch


def full_shape(parameter: torch.Tensor) -> torch.Size:
    """A parameter's shape before sharding. Under ZeRO-3 the tensor itself is empty."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


class Shard(NamedTuple):
    """This rank's part of one parameter or gradient. Without sharding it is the whole tensor."""

    layer: str
    tensor: torch.Tensor
    share: float = 1.0  # multiplies its sum of squares, so that elements on several ranks count once in the total
    name: str = ""  # the parameter's name in the unwrapped model


@dataclass(slots=True)
class Shards:
    """A list of `Shard`, stored as one sequence for each field, so that the tensors can go straight to a fused call."""

    layers: Sequence[str] = ()
    tensors: Sequence[torch.Tensor] = ()
    shares: Sequence[float] = ()
    names: Sequence[str] = ()

    @classmethod
    def of(cls, shards: Iterable[Shard]) -> Shards:
        return cls(*zip(*shards, strict=True))

    def __len__(self) -> int:
        return len(self.tensors)

    def __iter__(self) -> Iterator[Shard]:
        return map(Shard, self.layers, self.tensors, self.shares, self.names)

    def select(self, keep: Sequence[bool]) -> Shards:
        """The shards for which ``keep`` is true."""
        if all(keep):
            return self
        columns: list[Sequence[Any]] = [self.layers, self.tensors, self.shares, self.names]
        return Shards(*(list(compress(column, keep)) for column in columns))
