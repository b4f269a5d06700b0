"""Squared L2 norms by layer, with one fused call for each device and dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..instrument.step import DeferredValue, Step
from ..sharding.shards import Shard, Shards
from ..torch_utils.tensors import norms, real_values


def group_by_device_and_dtype(shards: Shards) -> list[Shards]:
    """Convert the shards to dense real tensors, drop the empty ones, and group the rest for fused calls."""
    kinds = {(tensor.device, tensor.dtype, tensor.layout) for tensor in shards.tensors}
    if len(kinds) == 1 and all(tensor.numel() for tensor in shards.tensors):
        _, dtype, layout = kinds.pop()
        if layout is torch.strided and not dtype.is_complex:
            return [shards]  # not detached, so that `Weights` can keep the parameters themselves through an update
    groups: dict[Any, list[Shard]] = {}
    for shard in shards:
        tensor = real_values(shard.tensor)
        if tensor.numel():
            groups.setdefault((tensor.device, tensor.dtype), []).append(shard._replace(tensor=tensor))
    return list(map(Shards.of, groups.values()))


class SquaredNorms:
    """Takes tensors' norms on their device, and later adds up the squares by layer or by parameter.

    It keeps no reference to the tensors. Call `of` or `add_norms`, then `copy_to_host`, then `add_to` in a finisher.
    """

    def __init__(self) -> None:
        self._owners: list[tuple[Sequence[str], Sequence[str], Sequence[float]]] = []
        self._device_norms: list[torch.Tensor] = []
        self._host_norms: list[DeferredValue] = []

    @classmethod
    def of(cls, shards: Shards) -> SquaredNorms:
        """Take the norms of the shards as they are now."""
        squares = cls()
        for group in group_by_device_and_dtype(shards):
            squares.add_norms(norms(group.tensors), group.layers, group.shares, group.names)
        return squares

    def add_norms(
        self, l2_norms: torch.Tensor, layers: Sequence[str], shares: Sequence[float], names: Sequence[str] = ()
    ) -> None:
        """Add a vector of norms. The other arguments have one item for each norm, as in `Shards`."""
        self._owners.append((layers, names, shares))
        self._device_norms.append(l2_norms)

    def __bool__(self) -> bool:
        return bool(self._owners)

    def copy_to_host(self, step: Step) -> SquaredNorms:
        self._host_norms += map(step.copy_to_host, self._device_norms)
        self._device_norms = []
        return self

    def add_to(self, sums: dict[str, float], divisor: float = 1.0, by_name: bool = False) -> None:
        """Add the square of each ``norm / divisor``, times its share, to its layer's or parameter's sum."""
        factor = 1 / divisor / divisor if divisor else float("nan")
        for (layers, names, shares), host_norms in zip(self._owners, self._host_norms, strict=True):
            for owner, share, norm in zip(names if by_name else layers, shares, host_norms.values, strict=True):
                sums[owner] = sums.get(owner, 0.0) + share * norm * norm * factor
