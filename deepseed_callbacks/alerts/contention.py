"""How long each rank waits for a CPU core, which tells a busy machine from a slow job."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping

from ..core.signals import CpuWait, Signals

_MAX_SAMPLES = 300  # `CpuWait` signals kept for each rank, which bounds memory


class Contention:
    """Keeps each rank's recent `CpuWait` signals, for the rules about speed."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[CpuWait]] = defaultdict(lambda: deque(maxlen=_MAX_SAMPLES))

    def add(self, signals: Mapping[int, Signals]) -> None:
        for rank, rank_signals in signals.items():
            if rank_signals.cpu_wait is not None:
                self._samples[rank].append(rank_signals.cpu_wait)

    def waiting_share(self, seconds: float, rank: int = 0) -> float:
        """The share of about the last ``seconds`` that was spent waiting, or 0 where that is unknown."""
        waited_s = total_s = 0.0
        for sample in reversed(self._samples[rank]):
            waited_s, total_s = waited_s + sample.waited_s, total_s + sample.elapsed_s
            if total_s >= seconds:
                break
        return min(max(waited_s / total_s, 0.0), 1.0) if total_s else 0.0
