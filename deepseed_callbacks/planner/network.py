"""Estimates the time of collectives.

Ranks are assumed to be ordered tp, cp, dp, pp, so that tensor parallelism stays inside a node.
"""

from __future__ import annotations

import math

from .spec import Hardware

_EFFICIENCY = 0.8  # the fraction of a link's bandwidth that a collective reaches
_INTRA_LATENCY_S, _INTER_LATENCY_S = 5e-6, 15e-6  # per doubling of the group size


class Network:
    """The communication cost model of a cluster. In each method, a group has ``size`` ranks, ``stride`` apart."""

    def __init__(self, hardware: Hardware) -> None:
        self._per_node = hardware.devices_per_node
        self._intra_bytes_s = _EFFICIENCY * hardware.intra_node_gbyte_s * 1e9
        self._inter_bytes_s = _EFFICIENCY * hardware.inter_node_gbit_s_per_device * 1e9 / 8

    def _ranks_on_node(self, size: int, stride: int) -> int:
        """The number of a group's ranks that are on the same node."""
        return max(1, min(size, self._per_node // stride))

    def all_gather_s(self, nbytes: float, size: int, stride: int) -> float:
        """Seconds for an all-gather or reduce-scatter of ``nbytes`` in total. An all-reduce is one of each."""
        if size == 1 or not nbytes:
            return 0.0
        on_node = self._ranks_on_node(size, stride)
        if on_node == size:
            return nbytes * (size - 1) / size / self._intra_bytes_s + _INTRA_LATENCY_S * math.log2(size)
        # Parallel rings use the NICs of all of the group's ranks on a node.
        rate = min(self._intra_bytes_s, on_node * self._inter_bytes_s)
        return nbytes * (size - 1) / size / rate + _INTER_LATENCY_S * math.log2(size)

    def all_to_all_s(self, nbytes: float, size: int, stride: int, copies: int = 1) -> float:
        """Seconds for an all-to-all in which each rank sends ``nbytes``.

        ``copies`` is the number of copies of each token that are deduplicated: at most one crosses to each node.
        """
        if size == 1:
            return 0.0
        on_node = self._ranks_on_node(size, stride)
        latency = (_INTRA_LATENCY_S if on_node == size else _INTER_LATENCY_S) * math.log2(size)
        crossing = (size / on_node - 1) * (1 - (1 - on_node / size) ** copies) / copies
        return nbytes * max((1 - 1 / on_node) / self._intra_bytes_s, crossing / self._inter_bytes_s) + latency

    def send_s(self, nbytes: float, size: int, stride: int) -> float:
        """Seconds to send ``nbytes`` to the next rank, over the slowest link in the group."""
        if self._ranks_on_node(size, stride) == size:
            return nbytes / self._intra_bytes_s + _INTRA_LATENCY_S
        return nbytes / self._inter_bytes_s + _INTER_LATENCY_S
