"""Weights & Biases: in the user's run if there is one, and else in a run that the user's code never sees."""

from __future__ import annotations

import atexit
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ....core import shutdown
from ....core.schema import Alert
from ....runs.history import History
from ..base import Tracker, flat_facts
from ..rate_limit import Limits, Rate
from ..rows import Row
from .run_opener import OFFLINE, Opener
from .shared_rows import AXIS, SharedRows

_LEVELS = {"info": "INFO", "warning": "WARN", "error": "ERROR"}
_FRAMEWORK_LOGGERS = ("WandbCallback", "WandbLogger")
_SUMMARY_EVERY_S = 30.0
# W&B asks for at most 1000 rows and 100,000 values a minute. A minute of catching up uses four fifths of that.
_PACE = Limits(rows=Rate(350, 400), values=Rate(40_000, 35_000))


def _close_monitors() -> None:
    shutdown.close_all()


def _before_wandb_exits() -> None:
    """Exit handlers run last to first, and W&B's, which stops its service, is registered later than DeepSeed's."""
    atexit.unregister(_close_monitors)
    atexit.register(_close_monitors)


def _is_framework_logger(host: Any) -> bool:
    return any(kind.__name__ in _FRAMEWORK_LOGGERS for kind in type(host).__mro__)


class WandbSink(Tracker):
    key = "wandb"
    title = "W&B"
    limits = Limits(rows=Rate(300, 120), values=Rate(30_000, 12_000))

    def __init__(self, hosts: Sequence[Any] = (), named: bool = True) -> None:
        super().__init__(hosts, named)
        self._run: Any = None
        self._opener: Opener | None = None
        self._shared: SharedRows | None = None
        self._defined: set[str] = set()
        self._latest: dict[str, Any] = {}  # not yet in the summary
        self._summary_at = 0.0
        self._failed = False
        self._pid = os.getpid()

    def look(self) -> None:
        if os.environ.get("WANDB_MODE") == "disabled":
            self.named, self.settled = False, True
            return
        wandb = sys.modules.get("wandb")
        if wandb is None:
            return
        # Lightning's public `experiment` would open a run.
        runs = [getattr(host, name, None) for host in self.hosts for name in ("_experiment", "run")]
        for run in (*runs, getattr(wandb, "run", None)):
            if type(run).__module__.startswith("wandb.") and not getattr(run, "_is_finished", False):
                self._join(run)
                return

    def _join(self, run: Any) -> None:
        if run.disabled:
            self.named, self.settled = False, True
            return
        self._run, self.joined = run, True
        self._shared = SharedRows(run, any(map(_is_framework_logger, self.hosts)))
        # `finish` often comes before our `close`, and a finished run takes nothing. W&B has no public hook for it.
        kinds = sys.modules[type(run).__module__]
        run._teardown_hooks.append(kinds.TeardownHook(self._run_ends, kinds.TeardownStage.EARLY))
        atexit.register(self._run_ends)
        _before_wandb_exits()

    def _run_ends(self) -> None:
        """On the user's thread, from `run.finish()` or at exit."""
        if os.getpid() == self._pid and not self.gone:
            atexit.unregister(self._run_ends)
            self.guard.attempt("sending the last rows to W&B", self._send_last_rows, hold=True)
            self.gone = True

    def _send_last_rows(self) -> None:
        self.last_call()
        if self._shared is not None:
            self._shared.commit_all()

    def locate(self, stored: bool) -> None:
        if self.joined:
            self.ledger.move_to(OFFLINE if self._run.offline else self._run.settings.base_url)
            return
        if self._opener is None:
            self._opener = Opener(self.guard, may_go_offline=not stored)
            _before_wandb_exits()
        self.ledger.move_to(self._opener.place)

    def open(self, meta: Mapping[str, Any]) -> None:
        ledger = self.ledger
        if self._run is None and self._opener is not None:
            name = None if ledger.run_id else Path(meta["log_dir"]).name
            known = {key: ledger.details.get(key) for key in ("project", "entity")}
            self._run, self._defined = self._opener.open(ledger.run_id or ledger.identity, name, **known), set()
            ledger.move_to(self._opener.place)
        run = self._run
        if run.id != ledger.run_id:
            ledger.run_id, ledger.ours = run.id, not self.joined
        ledger.details.update(project=run.project, entity=run.entity or None)
        self._next_row = max(ledger.details.get("rows", 0), run.step)
        self.pace = None if ledger.place == OFFLINE else _PACE
        if not self._defined:
            run.define_metric(AXIS, hidden=True)
        if meta["first_step"] is not None:
            run.config.update({"deepseed": flat_facts(meta)}, allow_val_change=True)

    def send(self, rows: Sequence[Row]) -> None:
        filled = [row for row in rows if row.values]
        for row in filled:
            self._define(row.values)
        if self._shared is not None:
            self._shared.add(filled)
            self._shared.advance(self.step)
            for row in filled:
                self._latest.update(row.values)
        else:
            for row in filled:
                self._commit({**row.values, AXIS: row.step})
        for row in rows:
            for alert in row.alerts:
                self._alert(alert)

    def _define(self, names: Mapping[str, Any]) -> None:
        """One by one, since a pattern of ours can lose to the host's ``*``."""
        for name in names:
            if name not in self._defined and "*" not in name:
                self._run.define_metric(name, step_metric=AXIS, step_sync=False)
                self._defined.add(name)

    def _commit(self, values: dict[str, Any]) -> None:
        # Numbered by us, because a run that is opened again offline would count from 0.
        self._run.log(values, step=self._next_row, commit=True)
        self._next_row += 1
        self.ledger.details["rows"] = self._next_row

    def _alert(self, alert: Alert) -> None:
        # W&B refuses a title over 64 characters, and mutes repeats of one title.
        title = f"DeepSeed: {alert.kind} at step {alert.step}"[:64]
        self._run.alert(title, f"{alert.message} {alert.hint}".strip()[:4096], _LEVELS[alert.severity])

    def tick(self) -> None:
        if self._shared is not None:
            self._shared.advance(self.step)
            if time.monotonic() >= self._summary_at:
                self._summarise()

    def _summarise(self) -> None:
        """While rows wait, the summary shows the present. It is no row, so it moves no counter."""
        if self._shared and self._latest:
            self._run.summary.update(self._latest)
        self._latest, self._summary_at = {}, time.monotonic() + _SUMMARY_EVERY_S

    def draw(self, name: str, history: History) -> Iterator[None]:
        import wandb
        from plotly.graph_objects import Figure

        from ....views import export

        figures = export.figures(history)
        yield
        panels = {
            f"deepseed_charts/{chart}": wandb.Plotly(Figure(figure, skip_invalid=True))
            for chart, figure in figures.items()
        }
        if self._shared is None:
            self._commit(panels | {AXIS: int(history.times.arrays()[0][-1])})
        else:
            self._run.log(panels, commit=False)
            self._run.summary.update(panels)

    def conclude(self, failed: bool) -> None:
        self._failed = failed

    def close(self) -> None:
        if self._shared is not None:
            self._shared.advance(self.step)
            self._summarise()
            self.ledger.details["rows"] = self._run.step + len(self._shared) + 1
        elif self._opener is not None:
            run, self._run = self._run, None
            self._opener.finish(run, self._failed)
