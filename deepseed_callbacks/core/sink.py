"""The interface for a destination of records."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from .schema import Record


class Sink(ABC):
    """A destination for records. Its methods are called in order, on a background thread of its own.

    They may block or raise without harm to training: records queue up to a bound, and a fault gives one warning.

        class LossPrinter(Sink):
            def write(self, record):
                print(record.step, record.scalars.get("train/loss"))
    """

    def open(self, meta: Mapping[str, Any]) -> None:  # noqa: B027
        """Called before a run's first record, with what is known of `run.meta` at its start."""

    @abstractmethod
    def write(self, record: Record) -> None:
        """Take one record. Other sinks share it, so leave it unchanged."""

    def flush(self) -> None:  # noqa: B027
        """Called after each batch of records."""

    def close(self) -> None:  # noqa: B027
        """Called after a run's last record."""
