"""Locates per-layer and per-rank values in a run log, so that they can stay on disk until they are needed.

These values make up most of a log's bytes, and few of them are ever drawn.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .parsing import parse

_SECTIONS = (b"layers", b"bins", b"ranks")


@dataclass(frozen=True, slots=True)
class LazySection:
    """The location in a segment file of one record's "layers", "bins" or "ranks" section."""

    path: Path
    offset: int
    length: int
    line: int
    on_damage: Callable[[Path, int], None]

    def read(self, key: str) -> list[Any]:
        """Read one metric's list of values from the file. Raises ValueError if the list is damaged."""
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offset)
            section = file.read(self.length)
        opening = f'"{key}":['.encode()
        start = section.index(opening) + len(opening) - 1
        next_key = section.find(b'":', start)
        cells = parse(section[start : section.rindex(b"]", start, next_key if next_key > 0 else None) + 1])
        if not isinstance(cells, list):
            raise ValueError("the list is damaged")
        return cells

    def report_damage(self) -> None:
        self.on_damage(self.path, self.line)


def find_sections(line: bytes, start: int) -> list[tuple[str, int, int, list[str]]] | None:
    """The name, start offset, end offset and metric keys of each section of a record's line after ``start``.

    Returns None unless the line is formatted exactly as DeepSeed writes it. The search jumps from one quotation mark to
    the next, so it parses no numbers.
    """
    if not line.endswith((b"]}}\n", b"]}}\r\n")) or line.find(b"\\", start) >= 0:
        return None
    found: list[tuple[str, int, list[str]]] = []
    closing = start - 1
    while (opening := line.find(b'"', closing + 1)) >= 0:
        closing = line.find(b'"', opening + 1)
        name, after = line[opening + 1 : closing], line[closing + 1 : closing + 3]
        if closing < 0 or not name.isascii():
            return None
        if after == b":{" and name in _SECTIONS:
            found.append((name.decode(), closing + 2, []))
        elif after == b":[" and found and name != b"alerts":
            found[-1][2].append(name.decode())
        elif name not in (b"nan", b"inf", b"-inf"):
            return None
    if not found:
        return None
    ends = [*(begin for _, begin, _ in found[1:]), len(line)]
    return [(name, begin, end, keys) for (name, begin, keys), end in zip(found, ends, strict=True)]
