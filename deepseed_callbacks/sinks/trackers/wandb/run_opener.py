"""Opens and ends a W&B run of our own, online if that can be done without asking, and else offline."""

from __future__ import annotations

import os
import shlex
from typing import Any

from ....core.guard import Guard
from .login import HOW_TO_ATTACH, answers, find_key

OFFLINE = "offline"

_INIT_WAIT_S = 20
_FINISH_WAIT_S = 5


class Opener:
    """Decides once where its runs go, which is in ``place``. Making one starts W&B's service."""

    def __init__(self, guard: Guard, may_go_offline: bool) -> None:
        import wandb

        self._guard, self._may_go_offline = guard, may_go_offline
        self._library = wandb.setup()
        self._key: str | None = None
        self._why_offline: str | None = None
        usual = self._library.settings
        self.place: str = OFFLINE if usual.mode in (OFFLINE, "dryrun") else usual.base_url
        if usual.mode == "disabled":
            raise ConnectionError("W&B is disabled in its settings")
        if self.place != OFFLINE:
            self._key = find_key(self.place)
            if self._key is None and not os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
                self._go_offline("there is no API key")
            elif not answers(self.place):
                self._go_offline("its server does not answer")

    def _go_offline(self, reason: str) -> None:
        if not self._may_go_offline:
            raise ConnectionError(reason)
        self.place, self._why_offline = OFFLINE, reason

    def open(self, run_id: str, name: str | None, project: str | None, entity: str | None) -> Any:
        """The user's ``WANDB_*`` settings come before the arguments."""
        usual, runs = self._library.settings, []
        identity = {
            "run_id": usual.run_id or run_id,
            "run_name": usual.run_name or name,
            "project": project or usual.project or "deepseed",
            "entity": entity,
        }
        if self.place != OFFLINE:
            online = {"api_key": self._key, "resume": "allow", "init_timeout": _INIT_WAIT_S}
            # A strict guard holds the fault and does not show it, for it could quote the key.
            fault = Guard(strict=True).attempt("", lambda: runs.append(self._init(identity | online)), hold=True)
            if fault is None:
                return runs[0]
            self._library.assert_service().inform_finish(run_id=identity["run_id"])  # or its id stays "in use"
            self._go_offline(f"it did not open a run ({fault.replace(self._key, '***') if self._key else fault})")
        run = self._init(identity | {"mode": OFFLINE})
        if self._why_offline is not None:
            later = f"To upload this run later: {_sync_command(run)}"
            self._guard.warn(f"W&B logs offline, because {self._why_offline}. {HOW_TO_ATTACH} {later}", "W&B offline")
        return run

    def _init(self, settings: dict[str, Any]) -> Any:
        import wandb

        if self._may_go_offline and "finish_timeout" in wandb.Settings.model_fields:
            settings |= {"finish_timeout": _FINISH_WAIT_S, "finish_timeout_raises": True}
        given = {name: value for name, value in settings.items() if value is not None}
        run = wandb.init(settings=wandb.Settings(console="off", quiet=True, reinit="create_new", **given))
        self._library.remove_active_run(run)  # or the user's own `wandb.init()` would be handed this run
        return run

    def finish(self, run: Any, failed: bool) -> None:
        try:
            run.finish(exit_code=int(failed))
        except TimeoutError:
            self._guard.warn(f"W&B's server did not take the whole run in time. To send it: {_sync_command(run)}")


def _sync_command(run: Any) -> str:
    return f"wandb sync {shlex.quote(run.settings.sync_dir)}"
