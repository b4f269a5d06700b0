"""Carries a run to a tracker: during training, after an outage, and for `deepseed sync`."""

from __future__ import annotations

import copy
import hashlib
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...core.guard import Guard
from ...runs.history import History
from ...runs.reader import RunReader
from ..appendfile import DISK_TOPIC
from ..replay import Segment, read_segments
from .base import Tracker
from .rate_limit import Allowance, Backoff
from .record_source import Feed
from .rows import Row, Sampler
from .sync_state import Ledger

_BATCH_VALUES = 1000
_BATCH_ROWS = 50
_LAST_TRIES = 3
_LEAST_FOR_CHARTS_S = 2.0


class _Stream:
    """One segment on its way. The records that were sent before pass the sampler too, so it thins as it did then."""

    def __init__(self, number: int, feed: Feed, sampler: Sampler) -> None:
        self.number, self.feed = str(number), feed
        self.rows: deque[tuple[int, Row]] = deque()  # each with the place of the record that released it
        self.drained = False
        self._sampler = sampler

    def fill(self, already_sent: int) -> None:
        while not self.drained and len(self.rows) < _BATCH_ROWS:
            ended, before = self.feed.ended, self.feed.taken
            for place, record in self.feed.take():
                rows = self._sampler.take(record)
                if place > already_sent:
                    self.rows.extend((place, row) for row in rows)
            if self.feed.taken == before:
                if ended:
                    self.rows.extend((before + 1, row) for row in self._sampler.rest())
                    self.drained = True
                return

    def batch(self) -> list[Row]:
        rows: list[Row] = []
        values = 0
        for _, row in self.rows:
            values += len(row.values)
            if rows and (values > _BATCH_VALUES or len(rows) == _BATCH_ROWS):
                break
            rows.append(row)
        return rows

    @property
    def done(self) -> int:
        """Records whose rows have all gone."""
        return self.rows[0][0] - 1 if self.rows else self.feed.taken


class Courier:
    """Used by one thread. Its faults go to the guard, and the latest is in ``fault``."""

    def __init__(self, tracker: Tracker, meta: Mapping[str, Any], guard: Guard, live: Feed | None = None) -> None:
        """``live`` has the records of the segment that ``meta`` heads. Without it, this is about a stored run."""
        self.fault: str | None = None
        self.values_sent = 0
        self._tracker, self._guard, self._live = tracker, guard, live
        self._directory = Path(meta["log_dir"])
        self._segments = read_segments(self._directory)
        number = 0
        if live is not None and self._segments and self._segments[-1].meta.get("started") == meta.get("started"):
            live.follow(self._segments[-1])
            number = self._segments.pop().number
        starts = [each for each in (*(segment.meta for segment in self._segments), meta) if "started" in each]
        self._meta = {**(starts[-1] if starts else {}), **meta}
        self._ledger_path = self._directory / f"deepseed-{tracker.key}.json"
        if not hasattr(tracker, "ledger"):
            birth = f"{starts[0]['started']} {starts[0].get('log_dir')}" if starts else str(self._directory)
            tracker.ledger = Ledger.load(self._ledger_path, hashlib.sha256(birth.encode()).hexdigest()[:16])
        tracker.guard = guard
        self._saved = copy.deepcopy(tracker.ledger)
        self._live_stream = None if live is None else _Stream(number, live, Sampler(meta["layers"], tracker.limits))
        self._streams: deque[_Stream] = deque()
        self._opened = self._needless = self._has_alerts = False
        self._pace: Allowance | None = None
        self._rows_backoff, self._files_backoff = Backoff(), Backoff()
        self._reader = RunReader(self._directory)

    @property
    def unsent(self) -> int:
        """Records that the tracker lacks. The last points of a segment count as one."""
        streams = list(self._streams) if self._opened else [self._live_stream] if self._live_stream else []
        sent = self._tracker.ledger.sent
        return sum(max(each.feed.total - sent.get(each.number, 0), bool(each.rows)) for each in streams)

    @property
    def is_current(self) -> bool:
        """Whether the tracker answers, and no row waits for it."""
        return self._opened and not self._rows_backoff.failures and not any(each.rows for each in self._streams)

    def deliver(self, stop: Callable[[], bool] = lambda: False) -> None:
        """Send what there is, as far as the pace and the back-off allow."""
        if self._try(self._rows_backoff, self._send_rows, stop) and self._has_alerts:
            self._try(self._files_backoff, self._annotate)

    def tick(self) -> None:
        if self._opened:
            self._try(self._rows_backoff, self._tracker.tick)

    def draw(self, deadline: float = math.inf) -> bool:
        """Whether the tracker has the charts of all that was sent."""
        return self._try(self._files_backoff, self._draw, deadline) and self._tracker.ledger.drawn == self._sent_in_all

    def complete(self, deadline: float, failed: bool | None, charts: bool = True) -> bool:
        """Send all that is left and close, and say if that worked. ``failed`` is None if the run's state is to stay."""
        if self._live is not None:
            self._live.ended = True
        self._rows_backoff.reset()
        self._files_backoff.reset()
        while time.monotonic() < deadline:
            self.deliver(lambda: time.monotonic() >= deadline)
            if self._needless:
                return True
            if (self._opened and not self._streams) or self._rows_backoff.failures >= _LAST_TRIES:
                break
            time.sleep(0.1)
        if not self._opened:
            return False
        whole = not self._streams and not self._has_alerts
        if failed is not None and self._rows_backoff.failures < _LAST_TRIES:
            whole &= self._try(Backoff(), self._tracker.conclude, failed)
        if charts and not self._streams:
            whole &= self.draw(deadline - _LEAST_FOR_CHARTS_S)
        return self._try(Backoff(), self._tracker.close) and whole

    def _try(self, backoff: Backoff, work: Callable[..., object], *args: Any) -> bool:
        if not backoff.is_due(time.monotonic()):
            return False
        topic = f"sending to {self._tracker.title}, which is tried again from the run log,"
        fault = self._guard.attempt(topic, work, *args, hold=True)
        self._save()
        if fault is None:
            backoff.reset()
        else:
            self.fault = fault
            backoff.fail(time.monotonic())
        return fault is None

    def _save(self) -> None:
        if self._tracker.ledger != self._saved:
            self._saved = copy.deepcopy(self._tracker.ledger)
            self._guard.attempt(DISK_TOPIC, self._saved.save, self._ledger_path, hold=True)

    def _open(self) -> None:
        self._tracker.locate(stored=self._live is None)
        if self._live is None and self._has_everything():
            self._needless = True
            return
        self._tracker.open(self._meta)
        self._pace = None if self._tracker.pace is None else Allowance(self._tracker.pace)
        stored = [stream for stream in map(self._stored, self._segments) if stream is not None]
        self._streams = deque(stored + ([self._live_stream] if self._live_stream else []))
        if self._live_stream is not None:  # with no run log, every opening has the number 0
            self._tracker.ledger.sent.pop(self._live_stream.number, None)
        self._opened = True

    def _has_everything(self) -> bool:
        return self._tracker.ledger.drawn == self._sent_in_all and not any(map(self._stored, self._segments))

    def _stored(self, segment: Segment) -> _Stream | None:
        ended = self._tracker.ledger.ended.get(str(segment.number))
        if ended is not None and (self._live is not None or ended >= segment.count()):
            return None
        return _Stream(segment.number, Feed(segment), Sampler(segment.meta.get("layers", ()), self._tracker.limits))

    def _send_rows(self, stop: Callable[[], bool]) -> None:
        if not self._opened:
            self._open()
        ledger = self._tracker.ledger
        while self._streams and not stop():
            stream = self._streams[0]
            stream.fill(ledger.sent.get(stream.number, 0))
            if batch := stream.batch():
                if self._pace is not None and not self._pace.is_open(time.monotonic()):
                    return
                self._send(stream, batch)
            ledger.sent[stream.number] = max(stream.done, ledger.sent.get(stream.number, 0))
            if stream.drained and not stream.rows:
                ledger.ended[stream.number] = stream.feed.total
                self._streams.popleft()
            elif not batch:
                return
            self._save()

    def _send(self, stream: _Stream, batch: list[Row]) -> None:
        self._tracker.send(batch)
        self._rows_backoff.reset()
        values = sum(len(row.values) for row in batch)
        self.values_sent += values
        self._has_alerts |= any(row.alerts for row in batch)
        if self._pace is not None:
            self._pace.spend(len(batch), values)
        for _ in batch:
            stream.rows.popleft()

    def _history(self) -> History:
        if self._directory.is_dir():
            self._reader.refresh()
        return self._reader.history

    def _annotate(self) -> None:
        self._tracker.annotate(self._history)
        self._has_alerts = False

    @property
    def _sent_in_all(self) -> int:
        return sum(self._tracker.ledger.sent.values())

    def _draw(self, deadline: float) -> None:
        if self._tracker.ledger.drawn == self._sent_in_all or time.monotonic() >= deadline:
            return
        history = self._history()
        if len(history.times):
            self._tracker.annotate(lambda: history)
            for _ in self._tracker.draw(self._directory.name, history):
                if time.monotonic() >= deadline:
                    return
        self._tracker.ledger.drawn = self._sent_in_all
