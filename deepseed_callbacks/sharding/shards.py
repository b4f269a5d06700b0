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
    layer: str
    tensor: torch.Tensor
    share: float = 1.0  # what its sum of squares is multiplied by, to count for the whole
    name: str = ""  # the parameter's, in the bare model


@dataclass(slots=True)
class Shards:
    """Many of them by column, so that a model's worth takes no Python loop to make or to read."""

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
        if all(keep):
            return self
        columns: list[Sequence[Any]] = [self.layers, self.tensors, self.shares, self.names]
        return Shards(*(list(compress(column, keep)) for column in columns))
