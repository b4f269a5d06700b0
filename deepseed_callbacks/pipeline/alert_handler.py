"""Does what ``on_alert`` asks."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable

from ..core.schema import Alert, TrainingStopped

_log = logging.getLogger("deepseed_callbacks.alerts")


class AlertHandler:
    """Takes alerts from the background, and acts on them on the training thread."""

    def __init__(self, on_alert: str | Callable[[Alert], object]) -> None:
        self._on_alert = on_alert
        self._pending: deque[Alert] = deque(maxlen=1000)
        self.acts = on_alert != "warn"

    def offer(self, alert: Alert, announce: bool) -> None:
        if announce and isinstance(self._on_alert, str):
            _log.log(logging.getLevelName(alert.severity.upper()), "DeepSeed: %s. %s", alert.message, alert.hint)
        if self.acts:
            self._pending.append(alert)

    def handle_pending(self, may_stop: bool = True) -> None:
        """An exception from the user's own function is theirs, and goes through: it may be their way to stop."""
        while self._pending:
            alert = self._pending.popleft()
            if callable(self._on_alert):
                self._on_alert(alert)
            elif alert.severity == "error" and may_stop:
                raise TrainingStopped(alert)
