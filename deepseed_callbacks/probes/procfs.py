"""Reads the counters in Linux's ``/proc`` that psutil does not give."""

from __future__ import annotations

import os
import weakref
from contextlib import suppress


class CounterFile:
    """A file of integers in ``/proc``. It stays open, since opening costs many times as much as reading."""

    def __init__(self, path: str) -> None:
        self._file: int | None = None
        with suppress(OSError):
            self._file = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._file)

    def read(self) -> list[int]:
        """The file's integers, or an empty list if the file does not exist or cannot be read."""
        try:
            return [] if self._file is None else list(map(int, os.pread(self._file, 256, 0).split()))
        except (OSError, ValueError):
            return []
