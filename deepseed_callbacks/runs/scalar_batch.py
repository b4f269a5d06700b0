"""Decodes the scalars of many records into one table.

Building a dict for each record would take most of the time spent reading a log.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from .history import PARSE_ERRORS, History
from .parsing import parse

_MAX_KEYS = 256  # limits the table's width; records with further keys go through the general JSON parser
_LEADING_COLUMNS = 2  # columns before the scalars: the step and the time
_ABSENT_BITS = 0x7FF8_0000_0000_0AB5  # marks an absent value: a NaN whose bits differ from those of a parsed "nan"
(_ABSENT,) = struct.unpack("=d", struct.pack("=q", _ABSENT_BITS))
_Step = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


def _decoder(keys: Sequence[str]) -> msgspec.json.Decoder[Any]:
    """Build a decoder for records that hold a step, a time, any of these scalars and nothing else.

    Raises ValueError for a key that needs escaping in JSON.
    """
    names = {f"key{column}": key for column, key in enumerate(keys)}
    struct_options: dict[str, Any] = {"forbid_unknown_fields": True, "gc": False}
    scalars = msgspec.defstruct("Scalars", [(name, float, _ABSENT) for name in names], rename=names, **struct_options)
    fields: list[Any] = [("step", _Step), ("time", float), ("scalars", scalars)]
    # Not strict, so that the strings "nan" and "inf" decode as floats.
    return msgspec.json.Decoder(msgspec.defstruct("Head", fields, **struct_options), strict=False)


class ScalarBatch:
    """Collects records as rows of packed numbers, and appends them to a `History` column by column.

    The table has a column for each scalar key seen so far.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self._rows = bytearray()
        self._set_keys([])

    def try_add(self, text: bytes) -> int | None:
        """Add a record that holds only a step, a time and scalars, and return its step. Return None for any other."""
        try:
            record = self._decode(text)
        except (msgspec.DecodeError, *PARSE_ERRORS):
            return self.try_add(text) if self._add_new_keys(text) else None
        self._rows += self._pack(record.step, record.time, *astuple(record.scalars))
        step: int = record.step
        return step

    def flush(self) -> None:
        """Move the collected rows into the history."""
        if not self._rows:
            return
        table = np.frombuffer(self._rows, np.int64).reshape(-1, _LEADING_COLUMNS + len(self._keys)).T
        self._rows = bytearray()
        steps, present = table[0].copy(), table[_LEADING_COLUMNS:] != _ABSENT_BITS
        self._history.times.extend(steps, table[1].view(np.float64).copy())
        steps_by_pattern = {}  # keys that appear in the same records share one array of steps
        for column in np.flatnonzero(present.any(axis=1)).tolist():
            rows = present[column]
            if (pattern := rows.tobytes()) not in steps_by_pattern:
                steps_by_pattern[pattern] = steps if rows.all() else steps[rows]
            values = table[_LEADING_COLUMNS + column][rows].view(np.float64)
            self._history.scalars[self._keys[column]].extend(steps_by_pattern[pattern], values)

    def _add_new_keys(self, text: bytes) -> bool:
        """Add columns for a record's unseen keys, and return whether any were added."""
        try:
            keys = list(dict.fromkeys([*self._keys, *parse(text)["scalars"].keys()]))
            if not len(self._keys) < len(keys) <= _MAX_KEYS:
                return False
            self._set_keys(keys)
        except PARSE_ERRORS:
            return False
        return True

    def _set_keys(self, keys: list[str]) -> None:
        """Flush the rows that have the old columns, and switch to these columns."""
        decoder = _decoder(keys)
        self.flush()
        self._keys: list[str] = keys
        self._decode, self._pack = decoder.decode, struct.Struct(f"=qd{len(keys)}d").pack
