"""Every other rank's side: posts its readings to the store, from a background thread."""

from __future__ import annotations

import json
import time
from collections import defaultdict, deque
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...core.guard import Guard
from ...core.metadata import Facts
from ...core.rank_metrics import Reading
from ...core.schema import Alert
from ...runs.logformat import encode_line
from ...sinks.appendfile import DISK_TOPIC
from ..alert_handler import Responder
from ..metrics_worker import Outlet
from . import wire
from .job import Job
from .wire import Tail, Wire

_MOST_UNSENT = 2000
_MOST_AHEAD = 20_000  # steps posted past rank 0's last merge, which bounds what the store holds
_LAST_WORDS = 20  # readings that a dying rank writes down
_LEADER_WAIT_S = 2.5


class Reporter(Outlet):
    def __init__(self, job: Job, whole: bool, facts: Facts, guard: Guard, responder: Responder) -> None:
        super().__init__(facts, guard, responder)
        self._job: Job | None = job
        self._rank, self._whole = job.rank, whole
        self._wire = Wire(job.world_size, self._meta["layers"])
        self._store: Any = None
        self._announced = False
        self._unsent: deque[Reading] = deque(maxlen=_MOST_UNSENT)
        self._recent: deque[Reading] = deque(maxlen=_LAST_WORDS)
        self._alerts = Tail(wire.ALERTS)

    def _settled(self) -> bool:
        return False  # the verdict comes from rank 0, and only the responder knows when it has

    def handle(self, items: list[Reading]) -> None:
        self._unsent += items
        self._recent += items
        # At the end rank 0 may be gone, and its store with it, which is no fault.
        guard = Guard(strict=False, quiet=True) if self._finishing else self._guard
        if self._job is not None and guard.attempt("exchanging readings between ranks", self._exchange, hold=True):
            self._job = self._store = None

    def _exchange(self) -> None:
        if self._store is None and self._job is not None:
            self._store = self._job.connect()
        store = self._store
        if not self._announced:
            if not store.check([wire.LOG_DIR, wire.MERGED]):
                return
            self._announced, self.log_dir = True, Path(store.get(wire.LOG_DIR).decode())
        if self._unsent:
            self._post(int(store.get(wire.MERGED)))
        if self._finishing:
            store.add(wire.CLOSED, 1)
        if self._responder.acts:
            for line in self._alerts.read(store).splitlines():
                self._offer_alert(Alert(**json.loads(line)), announce=False)

    def _post(self, merged: int) -> None:
        parts: dict[int, tuple[list[bytes], ...]] = defaultdict(lambda: ([], [], []))
        while self._unsent and self._unsent[0].step <= merged + _MOST_AHEAD:
            reading = self._unsent.popleft()
            # What is logged after a step, or comes too late for it, travels with a step that is still open.
            follows = not reading.trained and "error" not in reading.signals
            notes, squares, scalars = parts[self._wire.block(max(reading.step + follows, merged + 1))]
            if note := self._wire.note(self._rank, reading):
                notes.append(wire.json_line(note))
            if reading.trained and reading.step > merged:
                scalars.append(self._wire.scalar_row(self._rank, reading).tobytes())
                if reading.squares and not self._whole:
                    squares.append(self._wire.squares_row(self._rank, reading).tobytes())
        for block, lists in parts.items():
            for key, data in zip(self._wire.keys(block), lists, strict=True):
                if data:
                    self._store.append(key, b"".join(data))

    def end(self) -> None:
        until = min(time.monotonic() + _LEADER_WAIT_S, self._deadline - 1)
        while self._job is not None and not self._announced and time.monotonic() < until:
            time.sleep(0.05)
            self.handle([])
        self._job = self._store = None
        meta = self._facts.snapshot()
        if meta["state"] == "failed":
            self._guard.attempt(DISK_TOPIC, self._write_last_words, meta["error"], hold=True)

    def _write_last_words(self, error: str) -> None:
        """Rank 0 is often killed before it can hear of the error."""
        self.log_dir.mkdir(parents=True, exist_ok=True)
        with (self.log_dir / f"rank-{self._rank}-failure.jsonl").open("ab") as file:
            file.writelines(encode_line(asdict(reading)) for reading in self._recent if reading.trained)
            file.write(encode_line({"rank": self._rank, "time": time.time(), "error": error}))
