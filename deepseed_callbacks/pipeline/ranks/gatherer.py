"""Rank 0's side: collects the other ranks' readings from the store, on the background thread."""

from __future__ import annotations

import json
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from ...core.guard import Guard
from ...core.metadata import RunMetadata
from ...core.rank_metrics import RankMetrics
from ...core.schema import Alert
from . import wire
from .job import Job
from .merge import Merged, Merger
from .wire import Rows, Tail, Wire

GRACE_S = 2.5  # how long a step waits for a late rank, unless steps are longer than that
_LONGEST_GRACE_S = 60.0
_MOST_WAITING = 10_000
_NEED_EVERY_RANK = ("train/loss", "throughput/samples_per_s", "throughput/tokens_per_s", "progress/tokens")
_NEED_EVERY_SHARD = ("grad_norm", "weight_norm", "update_ratio")
_TOPIC = "exchanging readings between ranks"


class Gatherer:
    """With one process there is nothing to gather."""

    waiting = 0
    others_open = False  # whether another rank may yet post something

    def take(self, all_metrics: Sequence[RankMetrics], give_up: bool = False) -> list[Merged]:
        """Take rank 0's new readings, and give those that are ready. With ``give_up``, all are."""
        return [Merged.alone(metrics) for metrics in all_metrics]

    def share(self, alerts: Sequence[Alert]) -> None:
        """Pass alerts on to the other ranks."""

    def close(self) -> None: ...


class StoreGatherer(Gatherer):
    def __init__(
        self,
        job: Job,
        meta: Mapping[str, Any],
        batch_replicas: int,
        whole: bool,
        metadata: RunMetadata,
        guard: Guard,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._job: Job | None = job
        self._world_size, self._log_dir, self._whole = job.world_size, meta["log_dir"], whole
        self._metadata, self._guard, self._clock = metadata, guard, clock
        self._wire = Wire(job.world_size, meta["layers"])
        self._merger = Merger(job.world_size, batch_replicas, whole, self._wire)
        self._store: Any = None
        self._merged: int = meta["first_step"] - 1  # the last step given out
        self._own: deque[tuple[RankMetrics, float]] = deque()  # with the time at which each stops waiting
        self._tails: dict[int, list[Tail]] = {}
        self._scalars: dict[int, list[Rows]] = defaultdict(list)
        self._squares: dict[int, list[Rows]] = defaultdict(list)
        self._notes: dict[int, list[dict[str, Any]]] = defaultdict(list)
        self._logged: dict[int, dict[str, dict[int, float]]] = defaultdict(dict)  # step → the user's key → rank → value
        self._urgent: list[Merged] = []
        self._heard = False
        self._closed = 0

    @property
    def waiting(self) -> int:  # type: ignore[override]
        return len(self._own)

    @property
    def others_open(self) -> bool:  # type: ignore[override]
        self._use_store(self._count_closed)
        return self._job is not None and self._closed < self._world_size - 1

    def _count_closed(self) -> None:
        self._closed = 0 if self._store is None else self._store.add(wire.CLOSED, 0)

    def _use_store(self, work: Callable[..., None], *args: Any) -> None:
        if self._job is not None and self._guard.attempt(_TOPIC, work, *args, hold=True):
            self.close()

    def close(self) -> None:
        self._job = self._store = None

    def share(self, alerts: Sequence[Alert]) -> None:
        self._use_store(lambda: self._store.append(wire.ALERTS, b"".join(wire.json_line(asdict(a)) for a in alerts)))

    def take(self, all_metrics: Sequence[RankMetrics], give_up: bool = False) -> list[Merged]:
        now = self._clock()
        for metrics in all_metrics:
            grace_s = min(max(GRACE_S, 1.5 * metrics.scalars.get("time/step_ms", 0) / 1000), _LONGEST_GRACE_S)
            self._own.append((metrics, now + grace_s))
            if metrics.trained:
                self._scalars[metrics.step].append(self._wire.scalar_row(0, metrics)[None])
                if metrics.squares and not self._whole:
                    self._squares[metrics.step].append(self._wire.squares_row(0, metrics)[None])
        self._use_store(self._collect)
        before, ready = self._merged, []
        while self._own:
            metrics, until = self._own[0]
            patient = not give_up and self._job is not None and now < until and len(self._own) < _MOST_WAITING
            if metrics.trained and patient and sum(map(len, self._scalars[metrics.step])) < self._world_size:
                break
            self._own.popleft()
            self._note_logged(0, metrics.step, metrics.scalars)
            ready += self._merge(metrics) if metrics.trained else [Merged.alone(metrics)]
        if give_up:
            ready += self._release_logged(self._merged + 2)
        if self._merged > before:
            self._use_store(self._tidy)
        ready, self._urgent = ready + self._urgent, []
        return ready

    def _collect(self) -> None:
        if self._store is None and self._job is not None:
            self._store = self._job.connect()
            self._store.multi_set([wire.LOG_DIR, wire.MERGED], [self._log_dir, str(self._merged)])
        last = max((metrics.step for metrics, _ in self._own), default=self._merged)
        for block in range(self._wire.block(self._merged + 1), self._wire.block(last + 1) + 1):
            notes, squares, scalars = self._tails.setdefault(block, [Tail(key) for key in self._wire.keys(block)])
            self._file(scalars.read(self._store), self._wire.scalar_width, self._scalars)
            self._file(squares.read(self._store), self._wire.squares_width, self._squares)
            for note in json.loads(b"[%b]" % b",".join(notes.read(self._store).splitlines())):  # one call for all ranks
                self._read_note(note)

    def _file(self, data: bytes, width: int, by_step: dict[int, list[Rows]]) -> None:
        if data:
            self._heard = True
            rows = np.frombuffer(data).reshape(-1, width)
            rows = rows[np.argsort(rows[:, wire.STEP], kind="stable")]
            steps, starts = np.unique(rows[:, wire.STEP], return_index=True)
            for step, part in zip(steps.tolist(), np.split(rows, starts[1:]), strict=True):
                if step > self._merged:
                    by_step[int(step)].append(part)

    def _read_note(self, note: dict[str, Any]) -> None:
        self._note_logged(note["rank"], note["step"], note["scalars"])
        if note["trained"] and note["step"] > self._merged:
            self._notes[note["step"]].append(note)
        elif note["signals"]:  # an error, or news of a step that has gone out
            metrics = RankMetrics(note["step"], time.time(), trained=False, signals=wire.signals_in(note))
            self._urgent.append(Merged.alone(metrics, note["rank"]))

    def _note_logged(self, rank: int, step: int, scalars: Mapping[str, float]) -> None:
        for key in filter(wire.is_users, scalars):
            self._logged[step].setdefault(key, {})[rank] = scalars[key]

    def _release_logged(self, before_step: int) -> list[Merged]:
        """What other ranks logged. A key that one rank alone has is a scalar too."""
        released = []
        for step in sorted(step for step in self._logged if step < before_step):
            if ranks := {key: values for key, values in self._logged.pop(step).items() if set(values) != {0}}:
                scalars = {key: next(iter(values.values())) for key, values in ranks.items() if len(values) == 1}
                released.append(Merged(RankMetrics(step, time.time(), trained=False, scalars=scalars), ranks))
        return released

    def _merge(self, own: RankMetrics) -> list[Merged]:
        step, had_squares = own.step, set(own.squares)
        scalars = np.concatenate(self._scalars.pop(step))
        squares = np.concatenate([np.empty((0, self._wire.squares_width)), *self._squares.pop(step, ())])
        merged = self._merger.merge(own, scalars, squares)
        for note in self._notes.pop(step, ()):
            own.estimated += note["estimated"]
            if note["signals"]:
                merged.signals[note["rank"]] = wire.signals_in(note)
        if own.partial:
            self._explain_late(scalars)
        if had_squares - set(own.squares):
            self._metadata.mark_unavailable(
                _NEED_EVERY_SHARD, "On some deep steps, not every rank reported its shards."
            )
        self._merged = step
        return [*self._release_logged(step), merged]

    def _explain_late(self, scalars: Rows) -> None:
        late = min(set(range(len(scalars) + 1)) - set(scalars[:, wire.RANK].tolist()))
        self._metadata.mark_unavailable(
            _NEED_EVERY_RANK, f"Some steps lack whole-job values: rank {late} did not report in time."
        )
        if not self._heard and self._job is not None:
            self._guard.warn("no other rank has reported, so whole-job values are missing. Watch on every rank.")

    def _tidy(self) -> None:
        self._store.set(wire.MERGED, str(self._merged))
        for block in [block for block in self._tails if block < self._wire.block(self._merged + 1)]:
            for tail in self._tails.pop(block):
                self._store.delete_key(tail.key)
