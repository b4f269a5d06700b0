"""The FLOP convention behind every MFU, measured or planned.

A weight costs 2 FLOPs per element and position in forward, 2 more to pass a gradient back, and 2 more to get its own.
Attention counts its whole score matrix, causal or not, as in the PaLM paper. Replayed forwards are not counted.
"""

from __future__ import annotations


def weight_flops(size: float, passes_back: bool, trains: bool) -> float:
    """The FLOPs of ``size`` weight elements for one position.

    ``passes_back`` is false below the first trainable parameter, where no gradient is passed back.
    """
    return 2 * size * (1 + passes_back + trains)


def pair_flops(width: int, share_passing_back: float) -> float:
    """Attention's FLOPs for one query and one key in one layer. ``width`` is the queries' plus the values'."""
    return 2 * width * (1 + 2 * share_passing_back)


def attention_pairs(length: int, window: int | None) -> int:
    """The query-key pairs in one sequence, with an optional sliding window."""
    return length * min(length, window or length)
