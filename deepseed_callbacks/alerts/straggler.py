"""The rank that the others wait for."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from statistics import median, median_high, median_low
from typing import NamedTuple

from ..core.schema import Record
from .rule import Rule, RuleContext, SignalsByRank
from .words import ms

_PHASES = ("data", "forward", "backward", "optimizer", "other")


class _Vote(NamedTuple):
    rank: int
    late_ms: float
    step_ms: float


class Straggler(Rule):
    """Every rank's step takes as long as the slowest's, so the slow one is the one that does not wait.

    The others wait inside collectives: in backward under DDP, and in forward too where weights are sharded. So the
    evidence is, in turn: least time in collectives; most outside forward and backward; most outside backward.
    """

    kind = "straggler"
    reads = ()

    WINDOW, VOTES = 20, 18
    SHARE = 0.25
    LEAST_MS = 5.0

    def __init__(self, run: RuleContext) -> None:
        super().__init__(run)
        self._votes: deque[_Vote | None] = deque(maxlen=self.WINDOW)
        self._named: dict[int, int] = {}  # rank → the last step at which it was late

    def examine(self, record: Record, signals: SignalsByRank) -> None:
        steps = record.ranks.get("time/step_ms")
        if not steps or len(steps) < 2:
            return
        step_ms = max(steps.values())
        least = max(self.SHARE * step_ms, self.LEAST_MS)
        vote = next((_Vote(rank, late, step_ms) for rank, late in _lateness(record.ranks) if late >= least), None)
        self._votes.append(vote)
        if vote is None:
            return
        if record.step - self._named.get(vote.rank, -(10**9)) <= 5 * self.WINDOW:
            self._named[vote.rank] = record.step
            return
        votes = [each for each in self._votes if each is not None and each.rank == vote.rank]
        if len(votes) < self.VOTES:
            return
        late, step_ms = median(each.late_ms for each in votes), median(each.step_ms for each in votes)
        waits = {rank: self.run.contention.share(self.WINDOW * step_ms / 1000, rank) for rank in steps}
        own_wait = waits.pop(vote.rank, 0.0)
        # Only half of the others' wait for a core is set against its own, since some of theirs is inside collectives.
        if late / step_ms - max(own_wait - median(waits.values()) / 2, 0.0) < self.SHARE:
            return  # it is the machine that is busy
        self._named[vote.rank] = record.step
        phase = _longer_phase(record.ranks, vote.rank, late)
        self.alert(
            record.step,
            f"rank {vote.rank} holds up the others by {ms(late)} of a {ms(step_ms)} step, on {len(votes)} of the last "
            f"{len(self._votes)} steps" + (f"; it loses the time in {phase}" if phase else ""),
            "Compare that rank with the others: its share of the data and their lengths, its GPU's clocks, its "
            "node's disk and CPUs, and any work that only it does.",
            rank=vote.rank,
        )


def _lateness(ranks: Mapping[str, Mapping[int, float]]) -> Iterator[tuple[int, float]]:
    if len(waits := ranks.get("time/comm_ms", {})) > 1:
        rank = min(waits, key=waits.__getitem__)
        yield rank, median_high(waits.values()) - waits[rank]
    own = dict.fromkeys(ranks["time/step_ms"], 0.0)
    for phases in (("data", "optimizer", "other"), ("forward",)):
        for phase in phases:
            if len(times := ranks.get(f"time/{phase}_ms", {})) == len(own):
                own = {rank: total + times[rank] for rank, total in own.items()}
        rank = max(own, key=own.__getitem__)
        yield rank, own[rank] - median_low(own.values())


def _longer_phase(ranks: Mapping[str, Mapping[int, float]], rank: int, late_ms: float) -> str | None:
    excess = {
        phase: times[rank] - median_low(times.values())
        for phase in _PHASES
        if rank in (times := ranks.get(f"time/{phase}_ms", {}))
    }
    return max(excess, key=excess.__getitem__) if max(excess.values(), default=0) >= late_ms / 2 else None
