"""What MLflow and W&B each supply. Thinning, pacing, retries and catching up are done for them, by `Courier`."""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from ...core.guard import Guard
from ...core.schema import Record
from ...core.sink import Sink
from ...runs.history import History
from .rate_limit import Limits
from .rows import Row
from .sync_state import SyncState

_METADATA_KEYS = ("framework", "model", "hardware", "versions", "options")


class Tracker(Sink):
    """A service that keeps runs. It may be opened again after it was closed, and then goes on in the same run.

    Any call but `look` may block, or raise and be made again.
    """

    key: ClassVar[str]  # as in ``sinks=[...]``
    display_name: ClassVar[str]
    sampling_limits: ClassVar[Limits]  # what the records are thinned to, on their own clock
    upload_limits: Limits | None = None  # how fast a backlog may go, on the wall clock

    # Set before `locate`.
    sync_state: SyncState
    guard: Guard

    def __init__(self, framework_loggers: Sequence[Any] = (), may_create_run: bool = True) -> None:
        self.framework_loggers = framework_loggers  # the framework's loggers or callbacks, until our run is known
        self.may_create_run = may_create_run  # whether to open a run when the user has none
        self.in_user_run = False  # whether `look` has found the user's run
        self.search_done = False  # whether it is too late to look
        self.run_finished = False  # whether the user has ended a run that takes nothing after its end
        self.step = 0  # the last step that training has ended
        self.send_remaining: Callable[[], None] = lambda: None  # sends all there is, before the user's run ends
        self.upload_lock = threading.Lock()

    @abstractmethod
    def find_active_run(self) -> None:
        """On the training thread: note the user's run if there is one. No import, no network, nearly free."""

    @abstractmethod
    def resolve_destination(self, stored: bool) -> None:
        """Before `open`: enter the server and what is known of the run in the ledger. ``stored`` is for a sync."""

    def write(self, record: Record) -> None:
        raise TypeError(f"{self.display_name} takes thinned rows, from a Courier.")

    @abstractmethod
    def send(self, rows: Sequence[Row]) -> None:
        """Deliver rows. After a fault the same rows come again."""

    def tick(self) -> None:
        """Called about once a second while open."""

    def upload_alerts(self, history: Callable[[], History]) -> None:
        """Called after rows with alerts were sent."""

    @abstractmethod
    def upload_charts(self, name: str, history: History) -> Iterator[None]:
        """Send the charts, yielding between the parts so that the caller can run out of time."""

    def set_final_status(self, failed: bool) -> None:
        """Training has ended and every row is sent. The last charts and `close` follow."""


def flatten_metadata(meta: Mapping[str, Any]) -> dict[str, Any]:
    """The model, hardware, versions and options, under names such as ``model.parameters``."""

    def flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Mapping):
            for key, item in value.items():
                yield from flatten(f"{name}.{key}", item)
        elif value is not None:
            yield name, value

    return {name: value for key in _METADATA_KEYS for name, value in flatten(key, meta.get(key))}
