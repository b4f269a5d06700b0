"""Tells a page that its runs have changed. It says only that; the page then asks for its charts as usual."""

from __future__ import annotations

import hashlib
import math
import threading
import time
from collections.abc import Iterator, Sequence

from ..views.library import RunLibrary

MAX_STREAMS = 16  # each holds one of the server's threads; further pages poll

_POLL_INTERVAL_S = 0.2
_SEARCH_INTERVAL_S = 1.0
_HEARTBEAT_INTERVAL_S = (
    1.0  # even with no news: that is how the page knows that no proxy buffers, and we that it has gone
)


class ChangeNotifier:
    def __init__(self, library: RunLibrary) -> None:
        self._library = library
        self._names: list[str] = []
        self._searched_at = -math.inf
        self._closed = threading.Event()
        self.streams = threading.BoundedSemaphore(MAX_STREAMS)

    def fingerprint(self, runs: Sequence[str]) -> str:
        """A word that changes when one of these runs grows, or the list of runs does."""
        if time.monotonic() - self._searched_at > _SEARCH_INTERVAL_S:
            self._searched_at = time.monotonic()
            self._names = self._library.names()
        return hashlib.sha256(ascii([self._names, *map(self._library.sizes, runs)]).encode()).hexdigest()[:16]

    def events(self, runs: Sequence[str]) -> Iterator[bytes]:
        last_sent, sent_at = "", -math.inf
        while not self._closed.is_set():
            fingerprint = self.fingerprint(runs)
            if fingerprint != last_sent or time.monotonic() - sent_at >= _HEARTBEAT_INTERVAL_S:
                last_sent, sent_at = fingerprint, time.monotonic()
                yield f"data: {fingerprint}\n\n".encode()
            self._closed.wait(_POLL_INTERVAL_S)

    def close(self) -> None:
        self._closed.set()
