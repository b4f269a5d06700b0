"""Files dropped on the page. They come in pieces, so that one limit on a request's size serves every route."""

from __future__ import annotations

import tempfile
import threading
from pathlib import Path

from ..runs.history import PARSE_ERRORS
from ..runs.locate import open_run
from ..views.library import RunLibrary
from .store import RequestRefused

MAX_UPLOAD_BYTES = 2 << 30  # in all the files together


class UploadStore:
    """Holds them in a temporary folder until the server stops."""

    def __init__(self, library: RunLibrary) -> None:
        self._library = library
        self._folder = tempfile.TemporaryDirectory(prefix="deepseed-dropped-")
        self._in_progress: dict[str, Path] = {}
        self._count = 0
        self._lock = threading.Lock()

    def add_chunk(self, name: str, size: int, offset: int, chunk: bytes) -> str | None:
        """Add a piece of a file of ``size`` bytes. After the last, give the name of its run."""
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
        self._in_progress[name] = folder / f"dropped-{self._count}"  # never the sender's name
        self._in_progress[name].touch()

    def close(self) -> None:
        self._folder.cleanup()
