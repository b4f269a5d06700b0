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
    def __init__(self, directory: Path, meta: Mapping[str, Any]) -> None:
        self._directory = directory
        self._layer_names = list(meta["layers"])
        self._file = AppendFile(self._create)
        self._file.append(logformat.encode_header(meta["first_step"], meta))

    def _create(self) -> io.FileIO:
        self._directory.mkdir(parents=True, exist_ok=True)
        number = max(logformat.segments(self._directory), default=0)
        while True:
            number += 1
            try:
                return io.FileIO(logformat.segment_path(self._directory, number), "x")
            except FileExistsError:
                continue

    def write(self, record: Record) -> bool:
        """Whether there was room for it."""
        return self._file.append(logformat.encode_record(record, self._layer_names, _encoder.encode))

    def amend(self, meta: Mapping[str, Any]) -> None:
        self._file.append(logformat.encode_line({"meta": meta}))

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()
