"""MLflow, through its client and by run id. The active run belongs to the user's thread, and is only read."""

from __future__ import annotations

import hashlib
import io
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, fields
from functools import lru_cache
from pathlib import Path
from typing import Any

from ....core.schema import Alert
from ....runs.history import History
from ..base import Tracker, flat_facts
from ..rate_limit import Limits, Rate
from ..rows import Row
from .retries import impatiently, without_credentials

CHARTS_FILE = "deepseed/charts.html"
ALERTS_FILE = "deepseed/alerts.json"
IDENTITY_TAG = "deepseed.run"

_HEATMAPS = ("gradient_norm", "forward_time", "gate_heatmap")
_LONGEST_NAME = 250
_LONGEST_TAG = 5000


@lru_cache(maxsize=16384)
def valid_name(name: str) -> str:
    """The name itself if MLflow takes it. Otherwise a cleaned one, which a hash of the original keeps distinct."""
    parts = re.sub(r"[^\w\-./ ]", "_", name).split("/")
    clean = "/".join(part if part.strip(".") else "_" for part in parts)
    if clean == name and len(name) <= _LONGEST_NAME:
        return name
    return f"{clean[: _LONGEST_NAME - 9]}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


class MLflowSink(Tracker):
    key = "mlflow"
    title = "MLflow"
    # MLflow states no rate. This one keeps a SQLite store, which runs inside our process, under half of the budget.
    limits = Limits(rows=Rate(1000, 1000), values=Rate(6000, 1200))

    def __init__(self, hosts: Sequence[Any] = (), named: bool = True) -> None:
        super().__init__(hosts, named)
        self._uri: str | None = None
        self._run_id: str | None = None
        self._client: Any = None
        self._alerts_sent: list[Alert] = []

    def look(self) -> None:
        fluent = sys.modules.get("mlflow.tracking.fluent")
        if not hasattr(fluent, "active_run"):
            return
        for host in self.hosts:
            # Lightning's logger sets no active run, and its public `run_id` would call the server.
            if hasattr(host, "_mlflow_client") and getattr(host, "_run_id", None):
                self._uri, self._run_id, self.joined = host._tracking_uri, host._run_id, True
                return
        if fluent is not None and (run := fluent.active_run()) is not None:
            self._uri = sys.modules["mlflow"].get_tracking_uri()
            self._run_id, self.joined = run.info.run_id, True

    def locate(self, stored: bool) -> None:
        import mlflow

        ledger = self.ledger
        if self._uri is None:
            remembered = None if mlflow.is_tracking_uri_set() else ledger.place
            self._uri = remembered or mlflow.get_tracking_uri()
        place = without_credentials(self._uri).rstrip("/")
        if place != ledger.place:
            ledger.run_id = None
        ledger.move_to(place)
        if (theirs := self._run_id or os.environ.get("MLFLOW_RUN_ID")) and theirs != ledger.run_id:
            if not self.joined:
                ledger.forget_sent()
            ledger.run_id, ledger.ours = theirs, False

    def open(self, meta: Mapping[str, Any]) -> None:
        import mlflow
        from mlflow.entities import RunTag

        ledger = self.ledger
        with impatiently():
            self._client = mlflow.MlflowClient(self._uri)
            if ledger.run_id is None:
                ledger.run_id, ledger.ours = self._find_or_create(Path(meta["log_dir"]).name)
            if meta["first_step"] is not None:
                facts = {f"deepseed.{name}": value for name, value in flat_facts(meta).items()}
                facts[IDENTITY_TAG] = ledger.identity
                tags = [RunTag(valid_name(name), str(value)[:_LONGEST_TAG]) for name, value in facts.items()]
                self._client.log_batch(ledger.run_id, tags=tags, synchronous=True)
                if self._is_ours and meta.get("state") == "running":
                    self._client.update_run(ledger.run_id, status="RUNNING")

    @property
    def _is_ours(self) -> bool:
        return self.ledger.ours and not self.joined

    def _find_or_create(self, name: str) -> tuple[str, bool]:
        """Searching first opens no second run when an answer was lost, or the run log was copied."""
        from mlflow.tracking.fluent import _get_experiment_id

        experiment, identity = _get_experiment_id() or "0", self.ledger.identity
        found = self._client.search_runs([experiment], f"tags.`{IDENTITY_TAG}` = '{identity}'", max_results=1)
        tags = {IDENTITY_TAG: identity, "deepseed.opened": "true"}
        run = found[0] if found else self._client.create_run(experiment, tags=tags, run_name=name)
        return run.info.run_id, "deepseed.opened" in run.data.tags

    def send(self, rows: Sequence[Row]) -> None:
        from mlflow.entities import Metric

        # MLflow would store infinity as the number 1.8e308. It drops exact repeats, so a retry adds nothing.
        metrics = [
            Metric(valid_name(name), value if math.isfinite(value) else math.nan, round(row.time * 1000), row.step)
            for row in rows
            for name, value in row.values.items()
        ]
        with impatiently():
            self._client.log_batch(self.ledger.run_id, metrics=metrics, synchronous=True)

    def annotate(self, history: Callable[[], History]) -> None:
        alerts = list(history().alerts)
        if alerts == self._alerts_sent:
            return
        run_id, columns = self.ledger.run_id, [field.name for field in fields(Alert)]
        with impatiently():
            # `log_table` marks the file as a table, but it appends, and so cannot be repeated.
            if not any(file.path == ALERTS_FILE for file in self._client.list_artifacts(run_id, "deepseed")):
                self._client.log_table(run_id, {column: [] for column in columns}, ALERTS_FILE)
            self._client.log_dict(run_id, {"columns": columns, "data": list(map(astuple, alerts))}, ALERTS_FILE)
        self._alerts_sent = alerts

    def draw(self, name: str, history: History) -> Iterator[None]:
        from PIL import Image

        from ....views import export

        page = export.html_report({name: history})
        with impatiently():
            self._client.log_text(self.ledger.run_id, page, CHARTS_FILE)
        step = int(history.times.arrays()[0][-1])
        pictured = self.ledger.details.setdefault("pictured", {})
        for chart in _HEATMAPS:
            yield
            if pictured.get(chart) != [self.ledger.run_id, step] and (picture := export.png(history, chart)):
                with impatiently(), Image.open(io.BytesIO(picture)) as image:
                    key = f"deepseed_charts/{chart}"
                    self._client.log_image(self.ledger.run_id, image, key=key, step=step, synchronous=True)
                pictured[chart] = [self.ledger.run_id, step]

    def conclude(self, failed: bool) -> None:
        if self._is_ours:
            with impatiently():
                self._client.set_terminated(self.ledger.run_id, "FAILED" if failed else "FINISHED")
