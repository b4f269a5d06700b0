"""What the kernel knows of this process, read as cheaply as can be."""

from __future__ import annotations

import mmap
import os
import weakref
from contextlib import suppress

import psutil


class CounterFile:
    """One of Linux's files of counters. It stays open, since opening costs many times as much as reading."""

    def __init__(self, path: str) -> None:
        self._file: int | None = None
        with suppress(OSError):
            self._file = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._file)

    def read(self) -> list[int]:
        """Nothing, where there is no such file."""
        try:
            return [] if self._file is None else list(map(int, os.pread(self._file, 256, 0).split()))
        except (OSError, ValueError):
            return []


class ProcessMemory:
    def __init__(self) -> None:
        self._statm = CounterFile("/proc/self/statm")

    def read(self) -> tuple[int, int]:
        """The resident bytes, and how many of them are shared, as those of a mapped file are."""
        if len(pages := self._statm.read()) > 2:
            return pages[1] * mmap.PAGESIZE, pages[2] * mmap.PAGESIZE
        return psutil.Process().memory_info().rss, 0
