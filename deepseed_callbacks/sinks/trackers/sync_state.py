"""Remembers which tracker run a run log goes to, and how much of it has gone there."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Ledger:
    """Kept in the run directory, so that a resumed job and `deepseed sync` go on where the last sender stopped."""

    identity: str  # of the DeepSeed run. A directory that is used again from step 1 has a new one.
    place: str | None = None  # the server or store, without credentials
    run_id: str | None = None
    ours: bool = False  # whether we opened that run
    details: dict[str, Any] = field(default_factory=dict)  # what else the tracker needs to find it again
    sent: dict[str, int] = field(default_factory=dict)  # segment number → records
    ended: dict[str, int] = field(default_factory=dict)  # segment number → its records when its last points went
    drawn: int = 0  # records sent when the last charts were

    @classmethod
    def load(cls, path: Path, identity: str) -> Ledger:
        try:
            ledger = cls(**json.loads(path.read_text()))
        except (OSError, ValueError, TypeError):
            return cls(identity)
        return ledger if ledger.identity == identity else cls(identity)

    def save(self, path: Path) -> None:
        draft = path.with_suffix(f".{os.getpid()}.tmp")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(path)

    def move_to(self, place: str) -> None:
        """Another server has nothing of what was sent."""
        if place != self.place:
            self.place = place
            self.forget_sent()

    def forget_sent(self) -> None:
        self.sent, self.ended, self.drawn = {}, {}, 0
