"""One segment's records in order: from memory while a tracker keeps up, and from the run log when it does not."""

from __future__ import annotations

import threading
from collections import deque
from itertools import islice

from ...core.schema import Record
from ..replay import Cursor, Segment

_RECENT = 100_000  # numbers
_FROM_DISK = 64  # records in one read


class Feed:
    """`add` and `skip` may be called from another thread than the rest."""

    def __init__(self, segment: Segment | None = None) -> None:
        self.total = 0 if segment is None else segment.count()
        self.ended = segment is not None
        self.taken = 0
        self.lost = 0  # records that were neither in memory nor on disk
        self._cursor = None if segment is None else Cursor(segment)
        self._recent: deque[tuple[Record, int]] = deque()  # the last of the ``total``, each with its size
        self._size = 0
        self._misses = 0
        self._lock = threading.Lock()

    @property
    def segment(self) -> Segment | None:
        return None if self._cursor is None else self._cursor.segment

    def follow(self, segment: Segment) -> None:
        """Say where the records that are added also go."""
        self._cursor = Cursor(segment)

    def add(self, record: Record, size: int) -> None:
        with self._lock:
            self.total += 1
            self._recent.append((record, size))
            self._size += size
            while self._recent and self._size > _RECENT:
                self._size -= self._recent.popleft()[1]

    def skip(self, count: int) -> None:
        """Count records that nobody wants yet. The run log has them."""
        with self._lock:
            self.total, self._size = self.total + count, 0
            self._recent.clear()

    def take(self) -> list[tuple[int, Record]]:
        """Some of the next records, each with its place from 1. `taken` moves unless there are none yet."""
        with self._lock:
            forgotten = self.total - len(self._recent)
            if self.taken >= forgotten:
                if not self._recent:
                    return []
                record, size = self._recent.popleft()
                self._size -= size
                self.taken += 1
                return [(self.taken, record)]
        return self._read(forgotten)

    def _read(self, until: int) -> list[tuple[int, Record]]:
        before, records = self.taken, []
        if (cursor := self._cursor) is not None and cursor.segment.path.exists():
            wanted = (line for line in cursor.lines() if cursor.passed > before)
            for line in islice(wanted, min(until - before, _FROM_DISK)):
                self.taken += 1
                if (record := cursor.segment.decode(line)) is not None and cursor.segment.stands(record):
                    records.append((self.taken, record))
        self._misses = 0 if self.taken > before else self._misses + 1
        if self._misses > (0 if self.ended else 5):  # the run log is a second late at most, unless its disk has failed
            self.lost, self.taken, self._misses = self.lost + until - before, until, 0
        return records
