"""Finds the runs under a set of folders, and shares their histories between request threads."""

from __future__ import annotations

import itertools
import json
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath

from ..runs.failures import failure_files
from ..runs.history import History
from ..runs.logformat import find_runs, segments
from ..runs.reader import RunReader

MAX_COMPARED_RUNS = 6  # the number of series colours in a theme

_SEARCH_TIMEOUT_S = 0.5  # how long a request waits for a search before using the previous search's result
_SEARCH_BACKOFF_FACTOR = 5  # after a search that exceeds the timeout, pause for this many times its duration
_MAX_HEADER_BYTES = 1 << 20  # bounds the read that finds a run's start time


class UnknownRun(LookupError):
    """No run has that name."""


class RunLibrary:
    """Finds runs, and keeps the most recently opened ones in memory.

    ``roots`` holds pairs of a prefix for run names and a folder. A run name is only looked up among the runs found, and
    never joined to a path, so it cannot be used for path traversal.
    """

    def __init__(self, roots: Sequence[tuple[str, Path]], max_open: int = MAX_COMPARED_RUNS) -> None:
        self._roots = roots
        self._max_open = max_open
        self._lock = threading.Lock()
        self._found: dict[str, Path] = {}
        self._added: dict[str, Path] = {}
        self._search: threading.Thread | None = None
        self._next_search_at = -math.inf
        self._open: OrderedDict[Path, tuple[threading.RLock, RunReader]] = OrderedDict()

    def has_runs(self) -> bool:
        """Whether any run exists.

        Returns quickly even for large folders: a slow search's result is used by later calls.
        """
        return any(map(_segments, self._found.values())) or bool(self._search_runs(_SEARCH_TIMEOUT_S))

    def names(self) -> list[str]:
        """The run names, most recently started first.

        Sorting by last write would make live runs keep swapping places.
        """
        found = self._search_runs(_SEARCH_TIMEOUT_S if self._found else None)
        return [*sorted(found, key=lambda name: (_start_time(found[name]), name), reverse=True), *self._added]

    def add(self, name: str, file: Path) -> str:
        """Add a run that is a single file outside the folders, and return the unique name given to it."""
        with self._lock:
            names = (f"{name} (dropped{f' {n}' if n > 1 else ''})" for n in itertools.count(1))
            name = next(name for name in names if name not in self._added and name not in self._found)
            self._added = self._added | {name: file}
        return name

    def sizes(self, name: str) -> list[int]:
        """The sizes of a run's files, as a cheap way to detect that the run has changed."""
        try:
            directory = self._found[name]
            return [path.stat().st_size for path in (*_segments(directory), *failure_files(directory).values())]
        except (KeyError, OSError):
            return []

    @contextmanager
    def open_all(self, names: Sequence[str]) -> Iterator[dict[str, History]]:
        """`open` several runs at once, and yield their histories by name."""
        with ExitStack() as stack:
            # Lock the runs in a fixed order, or two requests could deadlock.
            opened = {name: stack.enter_context(self.open(name)) for name in sorted(set(names), key=self._locate)}
            yield {name: opened[name] for name in names}

    @contextmanager
    def open(self, name: str) -> Iterator[History]:
        """Yield the run's up-to-date history, locked against other threads until the block ends."""
        directory = self._locate(name)
        with self._lock:
            lock, reader = self._open.setdefault(directory, (threading.RLock(), RunReader(directory, compact=True)))
            self._open.move_to_end(directory)
            while len(self._open) > self._max_open:
                self._open.popitem(last=False)
        with lock:
            reader.refresh()
            yield reader.history

    def _locate(self, name: str) -> Path:
        if name in self._added:
            return self._added[name]
        directory = self._found.get(name) or self._search_runs(None).get(name)
        if directory is None or not _segments(directory):
            raise UnknownRun(f"There is no run named {name!r}.")
        return directory

    def _search_runs(self, timeout_s: float | None) -> dict[str, Path]:
        """Start a background search if one is due, wait up to ``timeout_s`` for it, and return the runs known."""
        with self._lock:
            if not (self._search and self._search.is_alive()) and time.monotonic() >= self._next_search_at:
                self._search = threading.Thread(target=self._walk, name="deepseed-find-runs", daemon=True)
                self._search.start()
            search = self._search
        if search:
            search.join(timeout_s)
        return self._found

    def _walk(self) -> None:
        began = time.monotonic()
        found: dict[str, Path] = {}
        for prefix, root in self._roots:
            for directory in find_runs(root):
                name = str(PurePosixPath(prefix, directory.relative_to(root).as_posix()))
                found[f"{name} ({root})" if name in found else name] = directory
        self._found = found
        elapsed = time.monotonic() - began
        if elapsed > _SEARCH_TIMEOUT_S:
            self._next_search_at = time.monotonic() + _SEARCH_BACKOFF_FACTOR * elapsed


def _segments(directory: Path) -> list[Path]:
    try:
        return list(segments(directory).values())
    except OSError:
        return []


def _start_time(directory: Path) -> float:
    """When the run last started, from its newest segment's header, or else that file's modification time."""
    try:
        path = _segments(directory)[-1]
        written = path.stat().st_mtime
        with path.open("rb") as file:
            header = file.readline(_MAX_HEADER_BYTES)
    except (OSError, IndexError):
        return 0.0
    try:
        return float(json.loads(header)["meta"]["started"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return written
