"""Chooses the strided sample of the weights from which the size of an update is measured."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

_MAX_TOTAL_SAMPLE = 4_000_000  # elements; with its temporaries the copy stays under 64 MB
_LARGEST_EXACT = 1 << 16  # elements; a layer up to this size is copied whole, if the total allows
_STRIDE = 47  # in a larger layer, as far as the next two limits allow
_MIN_LAYER_SAMPLE, _MAX_LAYER_SAMPLE = 1 << 12, 1 << 18  # elements
_MIN_TENSOR_SAMPLE = 256  # elements; a bias or a norm's weight changes far more, for its size, than a matrix

GroupSpec = tuple[tuple[str, ...], tuple[int, ...], tuple[float, ...]]  # each tensor's layer, size and share


class Plan(NamedTuple):
    """How to sample a group of tensors that share a device and a dtype.

    The sample is one flat tensor, made of segments. A segment comes from the tensors that have the same layer, stride
    and share, so all of its elements have the same weight in the estimate.
    """

    tensor_indices: list[int]  # the tensors' indices in the group, in the sample's order
    counts: list[tuple[int]]  # for each of those tensors: the elements to take, as `as_strided` expects
    strides: list[tuple[int]]
    sizes: list[int]  # the elements in each segment
    layers: list[str]  # each segment's layer
    shares: list[float]  # what each segment's sum of squares is multiplied by
    estimated: set[str]  # the layers that are sampled rather than copied whole


def _stride(size: int, target_stride: float) -> int:
    """A stride near the target that is coprime with the size, so that the sample covers all columns evenly."""
    stride = math.ceil(min(target_stride, size / _MIN_TENSOR_SAMPLE))
    while stride > 1 and math.gcd(stride, size) > 1:
        stride += 1
    return max(stride, 1)


@lru_cache(maxsize=8)
def sampling_plans(groups: tuple[GroupSpec, ...], layer_count: int) -> Sequence[Plan]:
    """A plan for each group. A layer's sample size depends on the layer's elements in all groups together."""
    totals: Counter[str] = Counter()
    for layers, sizes, _ in groups:
        for layer, size in zip(layers, sizes, strict=True):
            totals[layer] += size
    max_sample = min(_MAX_LAYER_SAMPLE, _MAX_TOTAL_SAMPLE / max(layer_count, 1))
    target_strides = {
        layer: total / min(max_sample, total if total <= _LARGEST_EXACT else max(total / _STRIDE, _MIN_LAYER_SAMPLE))
        for layer, total in totals.items()
    }
    return [_plan(group, target_strides) for group in groups]


def _plan(group: GroupSpec, target_strides: dict[str, float]) -> Plan:
    segments: dict[tuple[str, int, float], list[tuple[int, int]]] = {}
    for index, (layer, size, share) in enumerate(zip(*group, strict=True)):
        segments.setdefault((layer, _stride(size, target_strides[layer]), share), []).append((index, size))
    plan = Plan([], [], [], [], [], [], {layer for layer, stride, _ in segments if stride > 1})
    for (layer, stride, share), members in segments.items():
        counts = [-(-size // stride) for _, size in members]
        plan.tensor_indices.extend(index for index, _ in members)
        plan.counts.extend((count,) for count in counts)
        plan.strides.extend([(stride,)] * len(members))
        plan.sizes.append(sum(counts))
        plan.layers.append(layer)
        plan.shares.append(share * sum(size for _, size in members) / plan.sizes[-1])
    return plan
