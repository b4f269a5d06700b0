"""The constants that are fitted to published runs. ``benchmarks/planner_accuracy.py --fit`` prints them anew."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


def _fitted(value: float, fits: str, low: float, high: float) -> Any:
    """``fits`` names the runs that set it, and the bounds are what is physically plausible."""
    return field(default=value, metadata={"fits": fits, "range": (low, high)})


@dataclass(frozen=True)
class Constants:
    # The memory that the allocator loses between short-lived tensors, as a share of them.
    fragmentation: float = _fitted(0.08, "memory", 0.0, 0.3)
    # The share of the device's best measured matmul rate that training reaches, apart from moving the operands.
    matmul_efficiency: float = _fitted(0.91, "dense", 0.7, 1.0)
    # The same for fused attention, with kernels written for the device.
    attention_efficiency: float = _fitted(0.82, "dense", 0.4, 0.9)
    # And for FlashAttention-2 on Hopper and later, whose new instructions it does not use.
    flash2_on_hopper_efficiency: float = _fitted(0.3, "dense", 0.3, 0.6)
    # How often a step reads or writes each byte that a layer keeps, outside its matmuls: op by op, and when fused.
    eager_passes: float = _fitted(16.0, "dense", 6.0, 16.0)
    fused_passes: float = _fitted(10.0, "dense", 3.0, 10.0)
    # The time that a ring of context-parallel ranks waits for its slowest, over attention's own.
    ring_wait: float = _fitted(0.41, "dense", 0.0, 1.0)
    # The share of a dense matmul's rate that the experts' small, uneven and padded ones reach.
    expert_matmul_efficiency: float = _fitted(0.33, "MoE", 0.2, 1.0)


FITTED = Constants()
