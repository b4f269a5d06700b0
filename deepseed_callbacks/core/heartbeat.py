"""What the training thread was last seen doing."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Heartbeat:
    """Written by the training thread at each event, and read by the background thread to detect a stall."""

    clock: Callable[[], float]  # the clock of `at` and of `RankMetrics.clock`
    at: float = 0.0  # the time of the latest event of any kind, evaluation batches included
    last_step: int = 0  # the last step that has ended
    phase: str = "data"  # one of the step's phases, or "idle" during evaluation and saving
    thread_id: int = field(default_factory=threading.get_ident)  # of the thread that ends steps
