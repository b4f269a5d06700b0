"""Rank 0's side of the exchange: collects the other ranks' metrics from the store, on the background thread."""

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
from .wire import KeyReader, Rows, Wire

GRACE_S = 2.5  # how long a step waits for a late rank, unless steps are longer than that
_LONGEST_GRACE_S = 60.0  # so that records still appear when steps are very long
_GRACE_STEPS = 1.5  # step times to wait instead, where that is longer than GRACE_S
_MAX_WAITING = 10_000  # steps held for late ranks, which bounds memory
_NEED_EVERY_RANK = ("train/loss", "throughput/samples_per_s", "throughput/tokens_per_s", "progress/tokens")
_NEED_EVERY_SHARD = ("grad_norm", "weight_norm", "update_ratio")
_TOPIC = "exchanging readings between ranks"


class Gatherer:
    """The gatherer for a single process, which passes metrics straight through. The base of `StoreGatherer`."""

    waiting = 0  # how many of rank 0's `RankMetrics` are held until other ranks report
    others_open = False  # whether another rank may yet post something

    def gather(self, own_metrics: Sequence[RankMetrics], stop_waiting: bool = False) -> list[Merged]:
        """Add rank 0's new metrics, and return the steps that are ready. With ``stop_waiting``, all are."""
        return [Merged.alone(metrics) for metrics in own_metrics]

    def broadcast_alerts(self, alerts: Sequence[Alert]) -> None:
        """Pass alerts on to the other ranks."""

    def close(self) -> None:
        """Stop using the store. Called at the run's end, and after a fault in the exchange."""


class StoreGatherer(Gatherer):
    """Holds each of rank 0's steps until every rank has reported it or its grace time is over, and then merges it."""

    def __init__(
        self,
        job: Job,
        meta: Mapping[str, Any],
        batch_replicas: int,
        holds_whole_tensors: bool,
        metadata: RunMetadata,
        guard: Guard,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._job: Job | None = job  # None once closed
        self._world_size, self._log_dir = job.world_size, meta["log_dir"]
        self._holds_whole_tensors = holds_whole_tensors
        self._metadata, self._guard, self._clock = metadata, guard, clock
        self._wire = Wire(job.world_size, meta["layers"])
        self._merger = Merger(job.world_size, batch_replicas, holds_whole_tensors, self._wire)
        self._store: Any = None
        self._last_merged_step: int = meta["first_step"] - 1  # late rows for steps up to this one are dropped
        self._own_metrics: deque[tuple[RankMetrics, float]] = deque()  # each with its deadline for the other ranks
        self._readers: dict[int, list[KeyReader]] = {}  # by block of steps
        self._scalars: dict[int, list[Rows]] = defaultdict(list)  # by step, like the next two
        self._squares: dict[int, list[Rows]] = defaultdict(list)
        self._notes: dict[int, list[dict[str, Any]]] = defaultdict(list)
        self._user_scalars: dict[int, dict[str, dict[int, float]]] = defaultdict(dict)  # step → key → rank → value
        self._signals_only: list[Merged] = []  # returned at once, without waiting for any step
        self._any_rank_reported = False
        self._closed_ranks = 0

    @property
    def waiting(self) -> int:  # type: ignore[override]
        return len(self._own_metrics)

    @property
    def others_open(self) -> bool:  # type: ignore[override]
        self._use_store(self._count_closed)
        return self._job is not None and self._closed_ranks < self._world_size - 1

    def _count_closed(self) -> None:
        self._closed_ranks = 0 if self._store is None else self._store.add(wire.CLOSED, 0)

    def _use_store(self, work: Callable[..., None], *args: Any) -> None:
        """Run ``work`` guarded. After a fault the store is not used again."""
        if self._job is not None and self._guard.attempt(_TOPIC, work, *args, hold=True):
            self.close()

    def close(self) -> None:
        self._job = self._store = None

    def broadcast_alerts(self, alerts: Sequence[Alert]) -> None:
        self._use_store(lambda: self._store.append(wire.ALERTS, b"".join(wire.json_line(asdict(a)) for a in alerts)))

    def gather(self, own_metrics: Sequence[RankMetrics], stop_waiting: bool = False) -> list[Merged]:
        now = self._clock()
        for metrics in own_metrics:
            grace_s = min(max(GRACE_S, _GRACE_STEPS * metrics.scalars.get("time/step_ms", 0) / 1000), _LONGEST_GRACE_S)
            self._own_metrics.append((metrics, now + grace_s))
            if metrics.trained:
                self._scalars[metrics.step].append(self._wire.scalar_row(0, metrics)[None])
                if metrics.squares and not self._holds_whole_tensors:
                    self._squares[metrics.step].append(self._wire.squares_row(0, metrics)[None])
        self._use_store(self._read_store)
        before, ready = self._last_merged_step, []
        while self._own_metrics:
            metrics, deadline = self._own_metrics[0]
            may_wait = (
                not stop_waiting and self._job is not None and now < deadline and len(self._own_metrics) < _MAX_WAITING
            )
            if metrics.trained and may_wait and sum(map(len, self._scalars[metrics.step])) < self._world_size:
                break
            self._own_metrics.popleft()
            self._add_user_scalars(0, metrics.step, metrics.scalars)
            ready += self._merge(metrics) if metrics.trained else [Merged.alone(metrics)]
        if stop_waiting:
            ready += self._release_user_scalars(self._last_merged_step + 2)
        if self._last_merged_step > before:
            self._use_store(self._delete_merged_blocks)
        ready, self._signals_only = ready + self._signals_only, []
        return ready

    def _read_store(self) -> None:
        """Read what the other ranks have appended. The first call connects, and announces rank 0."""
        if self._store is None and self._job is not None:
            self._store = self._job.connect()
            self._store.multi_set([wire.LOG_DIR, wire.MERGED], [self._log_dir, str(self._last_merged_step)])
        last = max((metrics.step for metrics, _ in self._own_metrics), default=self._last_merged_step)
        for block in range(self._wire.block(self._last_merged_step + 1), self._wire.block(last + 1) + 1):
            notes, squares, scalars = self._readers.setdefault(
                block, [KeyReader(key) for key in self._wire.keys(block)]
            )
            self._group_by_step(scalars.read(self._store), self._wire.scalar_width, self._scalars)
            self._group_by_step(squares.read(self._store), self._wire.squares_width, self._squares)
            # Joining the lines into one array takes one call to the parser, however many ranks there are.
            for note in json.loads(b"[%b]" % b",".join(notes.read(self._store).splitlines())):
                self._read_note(note)

    def _group_by_step(self, data: bytes, width: int, by_step: dict[int, list[Rows]]) -> None:
        if data:
            self._any_rank_reported = True
            rows = np.frombuffer(data).reshape(-1, width)
            rows = rows[np.argsort(rows[:, wire.STEP], kind="stable")]
            steps, starts = np.unique(rows[:, wire.STEP], return_index=True)
            for step, part in zip(steps.tolist(), np.split(rows, starts[1:]), strict=True):
                if step > self._last_merged_step:
                    by_step[int(step)].append(part)

    def _read_note(self, note: dict[str, Any]) -> None:
        self._add_user_scalars(note["rank"], note["step"], note["scalars"])
        if note["trained"] and note["step"] > self._last_merged_step:
            self._notes[note["step"]].append(note)
        elif note["signals"]:  # an error, or signals for a step that is already merged
            metrics = RankMetrics(note["step"], time.time(), trained=False, signals=wire.signals_in(note))
            self._signals_only.append(Merged.alone(metrics, note["rank"]))

    def _add_user_scalars(self, rank: int, step: int, scalars: Mapping[str, float]) -> None:
        for key in filter(wire.is_user_key, scalars):
            self._user_scalars[step].setdefault(key, {})[rank] = scalars[key]

    def _release_user_scalars(self, before_step: int) -> list[Merged]:
        """What users logged on other ranks, as per-rank values. A key that only one rank has is a scalar too."""
        released = []
        for step in sorted(step for step in self._user_scalars if step < before_step):
            if ranks := {key: values for key, values in self._user_scalars.pop(step).items() if set(values) != {0}}:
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
            self._report_late_rank(scalars)
        if had_squares - set(own.squares):
            self._metadata.mark_unavailable(
                _NEED_EVERY_SHARD, "On some deep steps, not every rank reported its shards."
            )
        self._last_merged_step = step
        return [*self._release_user_scalars(step), merged]

    def _report_late_rank(self, scalars: Rows) -> None:
        late = min(set(range(len(scalars) + 1)) - set(scalars[:, wire.RANK].tolist()))
        self._metadata.mark_unavailable(
            _NEED_EVERY_RANK, f"Some steps lack whole-job values: rank {late} did not report in time."
        )
        if not self._any_rank_reported and self._job is not None:
            self._guard.warn("no other rank has reported, so whole-job values are missing. Watch on every rank.")

    def _delete_merged_blocks(self) -> None:
        """Tell the other ranks the last merged step, and delete the store's keys for finished blocks."""
        self._store.set(wire.MERGED, str(self._last_merged_step))
        for block in [block for block in self._readers if block < self._wire.block(self._last_merged_step + 1)]:
            for reader in self._readers.pop(block):
                self._store.delete_key(reader.key)
