"""Reduces gate values to a few numbers on their own device."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..core.rank_metrics import RankMetrics
from ..core.schema import GATE_BINS, GATE_CLOSED, GATE_OPEN

_CHUNK_ELEMENTS = 1 << 21  # reduced at a time, which bounds the memory of the temporaries


def by_position(gates: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor | None:
    """Reshape the gates to one row for each of the mask's positions. None if their shape does not fit the mask."""
    if mask is None:
        return gates.reshape(-1, gates.shape[-1] if gates.dim() else 1)
    rows, length = mask.shape
    if gates.shape[:2] == (rows, length) or gates.shape[:1] == (rows * length,):
        return gates.reshape(rows * length, -1)
    if gates.dim() >= 3 and (gates.shape[0], gates.shape[2]) == (rows, length):  # heads before positions
        return gates.transpose(1, 2).reshape(rows * length, -1)
    if gates.shape[:2] == (length, rows):
        return gates.transpose(0, 1).reshape(rows * length, -1)
    if gates.shape[:1] == (rows,) and gates.dim() <= 2:  # one gate for each sample
        return gates.reshape(rows, 1, -1).expand(rows, length, -1).reshape(rows * length, -1)
    return None


def summarise(rows: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """Reduce gates to ``[*histogram counts, sum, min, max]``. The counts and the sum leave out padding rows.

    `histc` and `bincount` would wait for the device or refuse to run deterministically, and so would mask indexing.
    """
    chunk_rows = max(_CHUNK_ELEMENTS // rows.shape[1], 1)
    parts = []
    for start in range(0, len(rows), chunk_rows):
        values = rows[start : start + chunk_rows].float()
        is_token = (
            None
            if mask is None
            else (mask.reshape(-1, 1)[start : start + chunk_rows] != 0).to(rows.device, non_blocking=True)
        )
        bins = (values * GATE_BINS).nan_to_num_(0).clamp_(0, GATE_BINS - 1).long()
        counts = values.new_zeros(len(values), GATE_BINS).scatter_add_(1, bins, values.new_ones(()).expand_as(values))
        totals = torch.cat([counts, values.sum(1, keepdim=True)], dim=1)
        parts.append((totals if is_token is None else totals.where(is_token, 0)).sum(0))
    return torch.cat([torch.stack(parts).sum(0), torch.stack(torch.aminmax(rows)).float()])


def out_of_range(summary: Sequence[float]) -> bool:
    """Whether a result of `summarise` shows a value outside [0, 1]."""
    return summary[-2] < 0 or summary[-1] > 1


def record(metrics: RankMetrics, layer: str, summaries: Sequence[Sequence[float]]) -> None:
    """Pool a layer's results of `summarise` into its gate metrics."""
    *counts, total = (sum(summary[index] for summary in summaries) for index in range(GATE_BINS + 1))
    count = sum(counts)
    if not count:
        return
    fractions = tuple(math.nan if math.isnan(total) else part / count for part in counts)
    values = {
        "gate_mean": total / count,
        "gate_closed": sum(fractions[: round(GATE_CLOSED * GATE_BINS)]),
        "gate_open": sum(fractions[round(GATE_OPEN * GATE_BINS) :]),
    }
    for key, value in values.items():
        metrics.layers.setdefault(key, {})[layer] = value
    metrics.bins.setdefault("gate_histogram", {})[layer] = fractions
