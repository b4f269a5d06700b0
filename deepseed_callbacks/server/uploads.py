"""Receives the files that a user drags onto the page.

Files arrive in chunks, so that one limit on the request size can apply to every route.
"""

from __future__ import annotations

import tempfile
import threading
from pathlib import Path

from ..runs.history import PARSE_ERRORS
from ..runs.locate import open_run
from ..views.library import RunLibrary
from .store import RequestRefused

MAX_UPLOAD_BYTES = 2 << 30  # for all uploaded files together


class UploadStore:
    """Keeps uploaded files in a temporary folder until the server stops, and lists them as runs."""

    def __init__(self, library: RunLibrary) -> None:
        self._library = library
        self._folder = tempfile.TemporaryDirectory(prefix="deepseed-dropped-")
        self._in_progress: dict[str, Path] = {}
        self._count = 0
        self._lock = threading.Lock()

    def add_chunk(self, name: str, size: int, offset: int, chunk: bytes) -> str | None:
        """Add a chunk of a file of ``size`` bytes. Return the run's name after the last chunk, and None before it."""
        with self._lock:
            if offset == 0:
                self._begin(name, size)
            path = self._in_progress.get(name)
            if path is None or path.stat().st_size != offset or offset + len(chunk) > size:
                raise RequestRefused(409, f"A piece of {name} is out of order. Drop it again.")
            with path.open("ab") as file:
                file.write(chunk)
            if offset + len(chunk) < size:
                return None
            del self._in_progress[name]
        try:
            open_run(path)
        except PARSE_ERRORS as error:
            path.unlink()
            raise RequestRefused(422, str(error).replace(str(path), name)) from None
        return self._library.add(name, path)

    def _begin(self, name: str, size: int) -> None:
        folder = Path(self._folder.name)
        if unfinished := self._in_progress.pop(name, None):
            unfinished.unlink()
        if size + sum(path.stat().st_size for path in folder.iterdir()) > MAX_UPLOAD_BYTES:
            raise RequestRefused(
                413, f"Dropped files are limited to {MAX_UPLOAD_BYTES >> 30} GiB in all. Copy the run into the folder."
            )
        self._count += 1
        # The name given by the client is never used as a path.
        self._in_progress[name] = folder / f"dropped-{self._count}"
        self._in_progress[name].touch()

    def close(self) -> None:
        self._folder.cleanup()
