"""Reads records back from the run log, one segment at a time."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.schema import Alert, Record
from ..runs import logformat

_RECORD = b'{"step"'
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, OverflowError)  # as `load_run` does, we skip such lines


@dataclass(frozen=True)
class Segment:
    number: int
    path: Path
    meta: Mapping[str, Any]
    replaced_from: int | None = None  # the step from which a later segment replaces this one

    def stands(self, record: Record) -> bool:
        return self.replaced_from is None or record.step < self.replaced_from

    def count(self) -> int:
        return sum(1 for _ in Cursor(self).lines())

    def records(self) -> Iterator[Record]:
        for line in Cursor(self).lines():
            if (record := self.decode(line)) is not None and self.stands(record):
                yield record

    def decode(self, line: bytes) -> Record | None:
        """Without its bins and ranks, which reach a tracker only in the charts."""
        try:
            entry = json.loads(line)
            layers = {
                key: {
                    name: float(cell) for name, cell in zip(self.meta["layers"], row, strict=True) if cell is not None
                }
                for key, row in entry.get("layers", {}).items()
            }
            scalars = {key: float(value) for key, value in entry["scalars"].items()}
            alerts = tuple(Alert(**alert) for alert in entry.get("alerts", ()))
            return Record(int(entry["step"]), float(entry["time"]), scalars, layers, alerts=alerts)
        except _DAMAGE:
            return None


class Cursor:
    """A place in a segment that may still be growing."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.passed = 0  # records
        self._offset = 0

    def lines(self) -> Iterator[bytes]:
        """The records' lines from here on."""
        with self.segment.path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                if line.startswith(_RECORD):
                    self.passed += 1
                    yield line


def read_segments(directory: Path) -> list[Segment]:
    """The segments since the run last began at step 1, oldest first."""
    found: list[Segment] = []
    cut: int | None = None
    for number, path in reversed((logformat.segments(directory) if directory.is_dir() else {}).items()):
        try:
            with path.open("rb") as file:
                header = json.loads(file.readline())
            first_step, meta = header["first_step"], dict(header["meta"])
        except _DAMAGE:
            continue
        found.append(Segment(number, path, meta | {"first_step": first_step}, cut))
        if first_step is not None:
            cut = first_step if cut is None else min(cut, first_step)
            if cut <= 1:
                break
    return found[::-1]
