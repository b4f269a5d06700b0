"""What a rule is, and what rules share."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ..core.heartbeat import Heartbeat
from ..core.progress import Progress
from ..core.schema import Alert, Record, Severity
from ..core.signals import Signals
from .contention import Contention

SignalsByRank = Mapping[int, Signals]  # has only the ranks that sent some


@dataclass
class RuleContext:
    """The run that is being examined."""

    meta: Mapping[str, Any]
    heartbeat: Heartbeat
    progress: Progress
    contention: Contention = field(default_factory=Contention)
    alerts: list[Alert] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.hardware: Mapping[str, Any] = self.meta.get("hardware") or {}
        self.world_size: int = self.hardware.get("world_size") or 1
        self.layers: list[str] = list(self.meta.get("layers") or ())
        self.places = {name: place for place, name in enumerate(self.layers)}
        self.steps_before: int = (self.meta.get("first_step") or 1) - 1  # the steps done before this start

    def by_rank(self, record: Record, key: str) -> Mapping[int, float]:
        """Every rank's value of a scalar, where it was measured."""
        return record.ranks.get(key) or ({0: record.scalars[key]} if key in record.scalars else {})


class Rule:
    """One kind of alert. Add it to `alert_engine.RULES` and to `docs/alerts.md`."""

    kind: ClassVar[str]
    deep_only: ClassVar[bool] = False
    # With these set, it is spared the ordinary steps that have none of them, no signal and no other rank.
    reads: ClassVar[tuple[str, ...] | None] = None
    finite_only: ClassVar[bool] = False  # not shown steps that were skipped, or whose loss is not finite

    def __init__(self, run: RuleContext) -> None:
        self.run = run

    def examine(self, record: Record, signals: SignalsByRank) -> None:
        raise NotImplementedError

    def rank(self, rank: int | None) -> int | None:
        """A single process has no rank to name."""
        return rank if self.run.world_size > 1 else None

    def on_rank(self, rank: int | None) -> str:
        return "" if self.rank(rank) is None else f" on rank {rank}"

    def alert(
        self,
        step: int,
        message: str,
        hint: str,
        *,
        severity: Severity = "warning",
        layer: str | None = None,
        rank: int | None = None,
    ) -> None:
        self.run.alerts.append(
            Alert(self.kind, severity, step, layer, self.rank(rank), f"step {step}: {message}", hint)
        )


class Episodes:
    """For each key, an episode begins after ``begin`` bad observations in a row and ends after ``end`` good ones."""

    def __init__(self, begin: int, end: int) -> None:
        self._begin, self._end = begin, end
        self._bad: dict[Hashable, int] = {}
        self._good: dict[Hashable, int] = {}  # has the keys whose episode is open

    def begins(self, bad: bool, key: Hashable = None) -> bool:
        """Take an observation, and say whether an episode begins with it."""
        if key in self._good:
            self._good[key] = 0 if bad else self._good[key] + 1
            if self._good[key] >= self._end:
                del self._good[key]
        elif not bad:
            self._bad.pop(key, None)
        else:
            self._bad[key] = self._bad.get(key, 0) + 1
            if self._bad[key] >= self._begin:
                del self._bad[key]
                self._good[key] = 0
                return True
        return False

    @property
    def at_rest(self) -> bool:
        """Whether good observations would change nothing."""
        return not (self._bad or self._good)

    def is_open(self, key: Hashable = None) -> bool:
        return key in self._good
