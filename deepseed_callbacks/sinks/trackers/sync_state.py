"""Records which tracker run a run log is sent to, and how much of it has been sent."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class SyncState:
    """Upload progress, saved so that a resumed job or `deepseed sync` continues where the last upload stopped.

    It is stored in the run directory as ``deepseed-<tracker>.json``. The field names are that file's keys, so they must
    not change.
    """

    identity: str  # of the DeepSeed run. A directory that is used again from step 1 has a new one.
    place: str | None = None  # the server or store, without credentials
    run_id: str | None = None
    ours: bool = False  # whether DeepSeed created that run, and not the user
    details: dict[str, Any] = field(default_factory=dict)  # tracker-specific state, such as the W&B project
    sent: dict[str, int] = field(default_factory=dict)  # segment number → records sent
    ended: dict[str, int] = field(default_factory=dict)  # segment number → its length when it was fully sent
    drawn: int = 0  # the total of `sent` when the charts were last uploaded

    @classmethod
    def load(cls, path: Path, identity: str) -> SyncState:
        """The saved state, or an empty one if the file is missing, damaged or belongs to another run."""
        try:
            state = cls(**json.loads(path.read_text()))
        except (OSError, ValueError, TypeError):
            return cls(identity)
        return state if state.identity == identity else cls(identity)

    def save(self, path: Path) -> None:
        temporary = path.with_suffix(f".{os.getpid()}.tmp")
        temporary.write_text(json.dumps(asdict(self)))
        temporary.replace(path)

    def set_destination(self, place: str) -> None:
        """Record the server. A change resets the progress, since the new server has none of the data."""
        if place != self.place:
            self.place = place
            self.forget_sent()

    def forget_sent(self) -> None:
        self.sent, self.ended, self.drawn = {}, {}, 0
