"""How long collectives take. Ranks are ordered tp, cp, dp, pp, so that tensor parallelism stays inside a node."""

from __future__ import annotations

import math

from .spec import Hardware

_EFFICIENCY = 0.8  # the share of a link's rate that a collective reaches
_INTRA_LATENCY_S, _INTER_LATENCY_S = 5e-6, 15e-6  # for each doubling of a group


class Network:
    """A group has ``size`` ranks, ``stride`` apart."""

    def __init__(self, hardware: Hardware) -> None:
        self._per_node = hardware.devices_per_node
        self._intra_bytes_s = _EFFICIENCY * hardware.intra_node_gbyte_s * 1e9
        self._inter_bytes_s = _EFFICIENCY * hardware.inter_node_gbit_s_per_device * 1e9 / 8

    def _ranks_on_node(self, size: int, stride: int) -> int:
        """The ranks of a group that share a node."""
        return max(1, min(size, self._per_node // stride))

    def all_gather_s(self, nbytes: float, size: int, stride: int) -> float:
        """An all-gather or a reduce-scatter, of ``nbytes`` in all. An all-reduce is one of each."""
        if size == 1 or not nbytes:
            return 0.0
        on_node = self._ranks_on_node(size, stride)
        if on_node == size:
            return nbytes * (size - 1) / size / self._intra_bytes_s + _INTRA_LATENCY_S * math.log2(size)
        # parallel rings leave a node by all of the group's cards
        rate = min(self._intra_bytes_s, on_node * self._inter_bytes_s)
        return nbytes * (size - 1) / size / rate + _INTER_LATENCY_S * math.log2(size)

    def all_to_all_s(self, nbytes: float, size: int, stride: int, copies: int = 1) -> float:
        """An all-to-all, of ``nbytes`` from each rank. Of ``copies`` of one token, only one crosses to each node."""
        if size == 1:
            return 0.0
        on_node = self._ranks_on_node(size, stride)
        latency = (_INTRA_LATENCY_S if on_node == size else _INTER_LATENCY_S) * math.log2(size)
        crossing = (size / on_node - 1) * (1 - (1 - on_node / size) ** copies) / copies
        return nbytes * max((1 - 1 / on_node) / self._intra_bytes_s, crossing / self._inter_bytes_s) + latency

    def send_s(self, nbytes: float, size: int, stride: int) -> float:
        """To the next rank, over the slowest hop in the group."""
        if self._ranks_on_node(size, stride) == size:
            return nbytes / self._intra_bytes_s + _INTRA_LATENCY_S
        return nbytes / self._inter_bytes_s + _INTER_LATENCY_S
