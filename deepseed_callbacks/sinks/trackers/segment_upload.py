"""Turns one run log segment into batches of rows for a tracker."""

from __future__ import annotations

from collections import deque

from .record_source import RecordSource
from .rows import Row, RowSampler

_BATCH_VALUES = 1000  # MLflow's limit for one request
_BATCH_ROWS = 50


class SegmentUpload:
    """The queue of rows still to be sent for one run log segment.

    Records that an earlier upload sent also pass through the sampler, and their rows are discarded. That puts the
    sampler in the same state as before, so a resumed upload sends exactly the missing points.
    """

    def __init__(self, number: int, source: RecordSource, sampler: RowSampler) -> None:
        self.number, self.source = str(number), source
        self.rows: deque[tuple[int, Row]] = deque()  # each with the position of the record that produced it
        self.drained = False  # whether the segment has ended and all its rows have been queued
        self._sampler = sampler

    def fill(self, already_sent: int) -> None:
        """Read records until a batch of rows is queued, skipping the rows of the first ``already_sent`` records."""
        while not self.drained and len(self.rows) < _BATCH_ROWS:
            ended, before = self.source.ended, self.source.taken
            for position, record in self.source.take():
                rows = self._sampler.sample(record)
                if position > already_sent:
                    self.rows.extend((position, row) for row in rows)
            if self.source.taken == before:
                if ended:
                    self.rows.extend((before + 1, row) for row in self._sampler.take_remaining())
                    self.drained = True
                return

    def next_batch(self) -> list[Row]:
        """The rows for the next request. They stay queued until the caller removes them."""
        rows: list[Row] = []
        values = 0
        for _, row in self.rows:
            values += len(row.values)
            if rows and (values > _BATCH_VALUES or len(rows) == _BATCH_ROWS):
                break
            rows.append(row)
        return rows

    @property
    def records_done(self) -> int:
        """The number of records whose rows have all been sent."""
        return self.rows[0][0] - 1 if self.rows else self.source.taken
