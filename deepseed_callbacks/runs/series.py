"""Compact in-memory storage for one scalar's values over steps."""

from __future__ import annotations

from array import array

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Steps = NDArray[np.int64]

_MIN_CHUNK_LENGTH = 32  # shorter batches, as from a live run, would take more memory as separate numpy arrays


class Series:
    """The steps and values of one scalar. Absent values are not stored, so every NaN here was measured."""

    def __init__(self) -> None:
        self._chunks: list[tuple[Steps, Floats]] = []  # in the order written
        self._steps, self._values = array("q"), array("d")  # values added since the last chunk

    def __len__(self) -> int:
        return len(self._steps) + sum(len(steps) for steps, _ in self._chunks)

    def __bool__(self) -> bool:
        return bool(self._chunks or self._steps)

    def append(self, step: int, value: float) -> None:
        self._steps.append(step)
        self._values.append(value)

    def extend(self, steps: Steps, values: Floats) -> None:
        """Append many values.

        The arrays may be stored without a copy and are never modified, so series can share them.
        """
        if len(steps) < _MIN_CHUNK_LENGTH:
            self._steps.frombytes(steps.tobytes())
            self._values.frombytes(values.tobytes())
        else:
            self._chunks = self._all_chunks()
            self._chunks.append((steps, values))
            self._steps, self._values = array("q"), array("d")

    def truncate(self, first_step: int) -> None:
        """Remove the values from ``first_step`` on."""
        parts = ((steps, values, steps < first_step) for steps, values in self._all_chunks())
        self._chunks = [
            (steps, values) if kept.all() else (steps[kept], values[kept])
            for steps, values, kept in parts
            if kept.any()
        ]
        self._steps, self._values = array("q"), array("d")

    def arrays(self) -> tuple[Steps, Floats]:
        """New arrays of the sorted steps and their values. If a step has two values, the one written later is used."""
        parts = [(np.empty(0, np.int64), np.empty(0)), *self._all_chunks()]
        steps, values = (np.concatenate(columns) for columns in zip(*parts, strict=True))
        if np.all(steps[1:] > steps[:-1]):
            return steps, values
        order = np.argsort(steps, kind="stable")
        last = order[np.append(np.diff(steps[order]) > 0, True)]
        return steps[last], values[last]

    def last(self, count: int) -> Floats:
        """The last ``count`` values, in the order written."""
        found = np.array(self._values[-count:], dtype=np.float64)
        for _, values in reversed(self._chunks):
            if len(found) >= count:
                break
            found = np.concatenate([values[len(found) - count :], found])
        return found

    def _all_chunks(self) -> list[tuple[Steps, Floats]]:
        if not self._steps:
            return self._chunks
        return [*self._chunks, (np.array(self._steps, dtype=np.int64), np.array(self._values, dtype=np.float64))]
