"""How long each rank waits for a core, which tells a busy machine from a slow job."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any


class Contention:
    def __init__(self) -> None:
        self._samples: dict[int, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=300))

    def note(self, signals: Mapping[int, Mapping[str, Any]]) -> None:
        for rank, said in signals.items():
            if "waited" in said:
                waited, elapsed = said["waited"]
                self._samples[rank].append((waited, elapsed))

    def share(self, seconds: float, rank: int = 0) -> float:
        """The share of about the last ``seconds`` that was spent waiting, or 0 where that is unknown."""
        waited_s = total_s = 0.0
        for waited, elapsed in reversed(self._samples[rank]):
            waited_s, total_s = waited_s + waited, total_s + elapsed
            if total_s >= seconds:
                break
        return min(max(waited_s / total_s, 0.0), 1.0) if total_s else 0.0
