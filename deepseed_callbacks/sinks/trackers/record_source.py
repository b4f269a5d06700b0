"""Supplies the records of one run log segment to a tracker's upload."""

from __future__ import annotations

import threading
from collections import deque
from itertools import islice

from ...core.schema import Record
from ..replay import Cursor, Segment

_MAX_BUFFERED = 100_000  # numbers held in memory; older records are read back from the run log
_DISK_BATCH = 64  # records in one read
# The run log is at most a second late unless its disk has failed, so after this many empty reads records count as lost.
_MAX_EMPTY_READS = 5


class RecordSource:
    """A segment's records in order: from memory while the tracker keeps up, and from the run log otherwise.

    Pass ``segment`` for a finished segment. For the segment being written, pass none and call `add` or `skip` for each
    record. Those two methods may be called from a different thread than the others.
    """

    def __init__(self, segment: Segment | None = None) -> None:
        self.total = 0 if segment is None else segment.count()
        self.ended = segment is not None  # whether no more records will be added
        self.taken = 0
        self.lost = 0  # records that were neither in memory nor on disk
        self._cursor = None if segment is None else Cursor(segment)
        self._buffer: deque[tuple[Record, int]] = deque()  # the newest records, each with its size
        self._buffer_size = 0
        self._empty_reads = 0
        self._lock = threading.Lock()

    @property
    def segment(self) -> Segment | None:
        return None if self._cursor is None else self._cursor.segment

    def set_segment(self, segment: Segment) -> None:
        """Name the run log segment that the added records are also written to."""
        self._cursor = Cursor(segment)

    def add(self, record: Record, size: int) -> None:
        """Buffer a record of about ``size`` numbers, evicting the oldest ones if the buffer is full."""
        with self._lock:
            self.total += 1
            self._buffer.append((record, size))
            self._buffer_size += size
            while self._buffer and self._buffer_size > _MAX_BUFFERED:
                self._buffer_size -= self._buffer.popleft()[1]

    def skip(self, count: int) -> None:
        """Count records without buffering them, while there is no run to send to. The run log has them."""
        with self._lock:
            self.total, self._buffer_size = self.total + count, 0
            self._buffer.clear()

    def take(self) -> list[tuple[int, Record]]:
        """Some of the next records, each with its position in the segment, counted from 1.

        Damaged and replaced records are left out, so an empty list does not mean that the source is exhausted. `taken`
        advances whenever a record was available.
        """
        with self._lock:
            unbuffered = self.total - len(self._buffer)
            if self.taken >= unbuffered:
                if not self._buffer:
                    return []
                record, size = self._buffer.popleft()
                self._buffer_size -= size
                self.taken += 1
                return [(self.taken, record)]
        return self._read_from_disk(unbuffered)

    def _read_from_disk(self, until: int) -> list[tuple[int, Record]]:
        before, records = self.taken, []
        if (cursor := self._cursor) is not None and cursor.segment.path.exists():
            wanted = (line for line in cursor.lines() if cursor.records_read > before)
            for line in islice(wanted, min(until - before, _DISK_BATCH)):
                self.taken += 1
                if (record := cursor.segment.decode(line)) is not None and cursor.segment.is_current(record):
                    records.append((self.taken, record))
        self._empty_reads = 0 if self.taken > before else self._empty_reads + 1
        if self._empty_reads > (0 if self.ended else _MAX_EMPTY_READS):
            self.lost, self.taken, self._empty_reads = self.lost + until - before, until, 0
        return records
