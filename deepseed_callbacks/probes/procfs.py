"""Cheap reads of this process's counters in Linux's ``/proc``."""

from __future__ import annotations

import mmap
import os
import weakref
from contextlib import suppress

import psutil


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


class ProcessMemory:
    """Reads this process's memory use from ``/proc``, or from psutil on a system without it."""

    def __init__(self) -> None:
        self._statm = CounterFile("/proc/self/statm")

    def read(self) -> tuple[int, int]:
        """The resident bytes, and how many of those are shared, such as the pages of a memory-mapped file."""
        if len(pages := self._statm.read()) > 2:
            return pages[1] * mmap.PAGESIZE, pages[2] * mmap.PAGESIZE
        return psutil.Process().memory_info().rss, 0
