"""Downsamples long histories for drawing.

Every value kept is a measured one. Nothing is averaged, so a spike keeps its height.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from .history import Floats, Steps

Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]


def keep_indices(values: Floats, limit: int) -> Indices:
    """Choose at most ``limit`` indices of a line, in ascending order.

    The values are split into equal buckets. Both ends of the line are kept, and so are each bucket's minimum, maximum
    and first non-finite value.
    """
    if limit < 5:
        raise ValueError(f"limit must be at least 5, to hold both ends and one stretch; it is {limit}.")
    count = len(values)
    if count <= limit:
        return np.arange(count)
    edges = _bucket_edges(count, (limit - 2) // 3)
    # One row per bucket. Shorter buckets are padded by repeating their last index.
    positions = np.minimum(edges[:-1, None] + np.arange(np.diff(edges).max()), edges[1:, None] - 1)
    rows = values[positions]
    finite = np.isfinite(rows)
    lowest, highest = np.where(finite, rows, np.inf).argmin(axis=1), np.where(finite, rows, -np.inf).argmax(axis=1)
    bucket = np.arange(len(rows))
    non_finite = positions[bucket, finite.argmin(axis=1)][~finite.all(axis=1)]
    return np.unique(
        np.concatenate([[0, count - 1], positions[bucket, lowest], positions[bucket, highest], non_finite])
    )


@dataclass(frozen=True)
class PooledRows:
    """A step × label matrix in which a row covers the steps from its ``first_steps`` to its ``last_steps`` entry."""

    first_steps: Steps
    last_steps: Steps
    values: Floats
    measured: Mask  # distinguishes a measured NaN from an absent value


def pool_rows(steps: Steps, values: Floats, measured: Mask, limit: int, *, log: bool = False) -> PooledRows:
    """Merge neighbouring rows until at most ``limit`` remain.

    A merged cell is non-finite if any of its values was. Otherwise it takes the maximum, or the minimum if that is a
    clear dip: more than twice as far from the median. With ``log``, the distances are compared as ratios.
    """
    if len(steps) <= limit:
        return PooledRows(steps, steps, values, measured)
    edges = _bucket_edges(len(steps), limit)
    finite = np.where(np.isfinite(values), values, np.nan)
    starts = edges[:-1]
    lowest, highest = np.fmin.reduceat(finite, starts), np.fmax.reduceat(finite, starts)
    # The median includes one more row on each side, since two values alone cannot show which is the outlier.
    medians = np.array([_lower_median(finite[max(start - 1, 0) : end + 1]) for start, end in pairwise(edges)])
    with np.errstate(all="ignore"):
        if log:
            # Zero counts as a tenfold dip instead of an infinite one, so that it cannot hide a real spike.
            rise, dip = np.log10(highest / medians), np.where(lowest == 0, 1.0, np.log10(medians / lowest))
        else:
            rise, dip = highest - medians, medians - lowest
        # Preferring the maximum keeps noise from alternating between high and low cells.
        pooled = np.where(dip > 2 * rise, lowest, highest)
    nan = measured & np.isnan(values)
    for non_finite, cells in ((-np.inf, np.isneginf(values)), (np.inf, np.isposinf(values)), (np.nan, nan)):
        pooled[np.logical_or.reduceat(cells, starts)] = non_finite
    return PooledRows(steps[starts], steps[edges[1:] - 1], pooled, np.logical_or.reduceat(measured, starts))


def _bucket_edges(count: int, buckets: int) -> Indices:
    return np.arange(buckets + 1) * count // buckets


def _lower_median(rows: Floats) -> Floats:
    """Each column's lower median, ignoring NaNs. `np.nanmedian` is far slower on many small blocks, and it warns."""
    middle = np.maximum((~np.isnan(rows)).sum(axis=0) - 1, 0) // 2
    return np.sort(rows, axis=0)[middle, np.arange(rows.shape[1])]
