"""Writes one segment of the run log."""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from ..core.schema import Record
from ..runs import logformat
from .appendfile import AppendFile

_encoder = msgspec.json.Encoder()


class RunLog:
    """A new segment file in the run directory: a header with the run's metadata, then one line for each record."""

    def __init__(self, directory: Path, meta: Mapping[str, Any]) -> None:
        self._directory = directory
        self._layer_names = list(meta["layers"])
        self._file = AppendFile(self._create)
        self._file.append(logformat.encode_header(meta["first_step"], meta))

    def _create(self) -> io.FileIO:
        """Create the segment with the next free number. Another process may be taking the same number."""
        self._directory.mkdir(parents=True, exist_ok=True)
        number = max(logformat.segments(self._directory), default=0)
        while True:
            number += 1
            try:
                return io.FileIO(logformat.segment_path(self._directory, number), "x")
            except FileExistsError:
                continue

    def write(self, record: Record) -> bool:
        """Buffer a record until the next `flush`. Returns False if the buffer is full and the record was dropped."""
        return self._file.append(logformat.encode_record(record, self._layer_names, _encoder.encode))

    def amend(self, meta: Mapping[str, Any]) -> None:
        """Append metadata that has changed since the header was written."""
        self._file.append(logformat.encode_line({"meta": meta}))

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()
