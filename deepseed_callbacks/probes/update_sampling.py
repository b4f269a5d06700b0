"""Which elements of the weights stand for them all, when an update is measured."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

_SAMPLE_IN_ALL = 4_000_000  # elements; with its temporaries the copy stays under 64 MB
_LARGEST_EXACT = 1 << 16  # elements of a layer
_STRIDE = 47  # in a larger layer, within the next two limits
_LEAST_SAMPLE, _MOST_SAMPLE = 1 << 12, 1 << 18
_SAMPLE_PER_TENSOR = 256  # a bias or a norm moves far more, for its size, than the matrix beside it

Outline = tuple[tuple[str, ...], tuple[int, ...], tuple[float, ...]]  # of a group: each tensor's layer, size and share


class Plan(NamedTuple):
    """How a group of like tensors is sampled. Within a stretch of the sample, every element counts the same."""

    places: list[int]  # of the tensors in the group, in the sample's order
    counts: list[tuple[int]]  # of the elements taken from each
    strides: list[tuple[int]]
    sizes: list[int]  # of the stretches
    layers: list[str]
    shares: list[float]  # what a stretch's sum of squares is multiplied by
    estimated: set[str]


def _stride(size: int, wanted: float) -> int:
    """About ``wanted``, and sharing no factor with the size, so that the sample meets every column alike."""
    stride = math.ceil(min(wanted, size / _SAMPLE_PER_TENSOR))
    while stride > 1 and math.gcd(stride, size) > 1:
        stride += 1
    return max(stride, 1)


@lru_cache(maxsize=8)
def plans(groups: tuple[Outline, ...], layer_count: int) -> Sequence[Plan]:
    totals: Counter[str] = Counter()
    for layers, sizes, _ in groups:
        for layer, size in zip(layers, sizes, strict=True):
            totals[layer] += size
    most = min(_MOST_SAMPLE, _SAMPLE_IN_ALL / max(layer_count, 1))
    wanted = {
        layer: total / min(most, total if total <= _LARGEST_EXACT else max(total / _STRIDE, _LEAST_SAMPLE))
        for layer, total in totals.items()
    }
    return [_plan(group, wanted) for group in groups]


def _plan(group: Outline, wanted: dict[str, float]) -> Plan:
    stretches: dict[tuple[str, int, float], list[tuple[int, int]]] = {}
    for place, (layer, size, share) in enumerate(zip(*group, strict=True)):
        stretches.setdefault((layer, _stride(size, wanted[layer]), share), []).append((place, size))
    plan = Plan([], [], [], [], [], [], {layer for layer, stride, _ in stretches if stride > 1})
    for (layer, stride, share), members in stretches.items():
        counts = [-(-size // stride) for _, size in members]
        plan.places.extend(place for place, _ in members)
        plan.counts.extend((count,) for count in counts)
        plan.strides.extend([(stride,)] * len(members))
        plan.sizes.append(sum(counts))
        plan.layers.append(layer)
        plan.shares.append(share * sum(size for _, size in members) / plan.sizes[-1])
    return plan
