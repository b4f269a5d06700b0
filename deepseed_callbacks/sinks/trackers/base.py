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
from .sync_state import Ledger

_FACTS = ("framework", "model", "hardware", "versions", "options")


class Tracker(Sink):
    """A service that keeps runs. It may be opened again after it was closed, and then goes on in the same run.

    Any call but `look` may block, or raise and be made again.
    """

    key: ClassVar[str]  # as in ``sinks=[...]``
    title: ClassVar[str]
    limits: ClassVar[Limits]  # what the records are thinned to, on their own clock
    pace: Limits | None = None  # how fast a backlog may go, on the wall clock

    # Set before `locate`.
    ledger: Ledger
    guard: Guard

    def __init__(self, hosts: Sequence[Any] = (), named: bool = True) -> None:
        self.hosts = hosts  # the framework's loggers or callbacks, until our run is known
        self.named = named  # whether to open a run when the user has none
        self.joined = False  # whether `look` has found the user's run
        self.settled = False  # whether it is too late to look
        self.gone = False  # whether the user has ended a run that takes nothing after its end
        self.step = 0  # the last step that training has ended
        self.last_call: Callable[[], None] = lambda: None  # sends all there is, before the user's run ends
        self.in_use = threading.Lock()

    @abstractmethod
    def look(self) -> None:
        """On the training thread: note the user's run if there is one. No import, no network, nearly free."""

    @abstractmethod
    def locate(self, stored: bool) -> None:
        """Before `open`: enter the server and what is known of the run in the ledger. ``stored`` is for a sync."""

    def write(self, record: Record) -> None:
        raise TypeError(f"{self.title} takes thinned rows, from a Courier.")

    @abstractmethod
    def send(self, rows: Sequence[Row]) -> None:
        """Deliver rows. After a fault the same rows come again."""

    def tick(self) -> None:
        """Called about once a second while open."""

    def annotate(self, history: Callable[[], History]) -> None:
        """Called after rows with alerts were sent."""

    @abstractmethod
    def draw(self, name: str, history: History) -> Iterator[None]:
        """Send the charts, yielding between the parts so that the caller can run out of time."""

    def conclude(self, failed: bool) -> None:
        """Training has ended and every row is sent. The last charts and `close` follow."""


def flat_facts(meta: Mapping[str, Any]) -> dict[str, Any]:
    """The model, hardware, versions and options, under names such as ``model.parameters``."""

    def flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Mapping):
            for key, item in value.items():
                yield from flatten(f"{name}.{key}", item)
        elif value is not None:
            yield name, value

    return {name: value for key in _FACTS for name, value in flatten(key, meta.get(key))}
