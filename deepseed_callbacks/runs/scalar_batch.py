"""Reads the scalars of many records into one table, since a dict for each record would take most of a read's time."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from .history import PARSE_ERRORS, History
from .parsing import parse

_MAX_KEYS = 256
_LEADING_COLUMNS = 2  # columns before the scalars: the step and the time
_ABSENT_BITS = 0x7FF8_0000_0000_0AB5  # a NaN, and not the one that "nan" is read as
(_ABSENT,) = struct.unpack("=d", struct.pack("=q", _ABSENT_BITS))
_Step = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


def _decoder(keys: Sequence[str]) -> msgspec.json.Decoder[Any]:
    """For a record with any of these scalars and nothing else. Raises ValueError for a key that needs escaping."""
    names = {f"key{column}": key for column, key in enumerate(keys)}
    struct_options: dict[str, Any] = {"forbid_unknown_fields": True, "gc": False}
    scalars = msgspec.defstruct("Scalars", [(name, float, _ABSENT) for name in names], rename=names, **struct_options)
    fields: list[Any] = [("step", _Step), ("time", float), ("scalars", scalars)]
    return msgspec.json.Decoder(
        msgspec.defstruct("Head", fields, **struct_options), strict=False
    )  # lax, for "nan" and "inf"


class ScalarBatch:
    """Gathers records, and hands their scalars to a history by column. It has a column for each key seen so far."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._rows = bytearray()
        self._set_keys([])

    def try_add(self, text: bytes) -> int | None:
        """Keep a record that has a step, a time, scalars and nothing else, and give its step. None for any other."""
        try:
            record = self._decode(text)
        except (msgspec.DecodeError, *PARSE_ERRORS):
            return self.try_add(text) if self._add_new_keys(text) else None
        self._rows += self._pack(record.step, record.time, *astuple(record.scalars))
        step: int = record.step
        return step

    def flush(self) -> None:
        if not self._rows:
            return
        table = np.frombuffer(self._rows, np.int64).reshape(-1, _LEADING_COLUMNS + len(self._keys)).T
        self._rows = bytearray()
        steps, present = table[0].copy(), table[_LEADING_COLUMNS:] != _ABSENT_BITS
        self._history.times.extend(steps, table[1].view(np.float64).copy())
        steps_by_pattern = {}  # keys that are in the same records share one array of steps
        for column in np.flatnonzero(present.any(axis=1)).tolist():
            rows = present[column]
            if (pattern := rows.tobytes()) not in steps_by_pattern:
                steps_by_pattern[pattern] = steps if rows.all() else steps[rows]
            values = table[_LEADING_COLUMNS + column][rows].view(np.float64)
            self._history.scalars[self._keys[column]].extend(steps_by_pattern[pattern], values)

    def _add_new_keys(self, text: bytes) -> bool:
        """Add columns for a record's new keys, and say whether it had any."""
        try:
            keys = list(dict.fromkeys([*self._keys, *parse(text)["scalars"].keys()]))
            if not len(self._keys) < len(keys) <= _MAX_KEYS:
                return False
            self._set_keys(keys)
        except PARSE_ERRORS:
            return False
        return True

    def _set_keys(self, keys: list[str]) -> None:
        decoder = _decoder(keys)
        self.flush()
        self._keys: list[str] = keys
        self._decode, self._pack = decoder.decode, struct.Struct(f"=qd{len(keys)}d").pack
