"""Writes and reads a whole run as one JSON file, with the lines of all its segments in one list.

`docs/run-log.md` describes the format.
"""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from .logformat import VERSION, check_version, encode_line, segments
from .parsing import parse

FORMAT = "deepseed-export"

_OPENING = f'{{"format":"{FORMAT}","version":{VERSION},"log":['.encode()
_CLOSING = b"]}"
# Bytes searched for the format name at each end of a file, since another tool may have reordered the keys.
_SNIFF_BYTES = 4096


def is_export(path: Path) -> bool:
    """Whether the file is a JSON export, as opposed to a run log segment or an unrelated file."""
    with path.open("rb") as file:
        start = file.read(_SNIFF_BYTES)
        file.seek(max(path.stat().st_size - _SNIFF_BYTES, 0))
        return f'"{FORMAT}"'.encode() in start + file.read() and not start.startswith(b'{"format":"deepseed-run"')


def write_export(source: Path, file: IO[bytes]) -> None:
    """Write the run at ``source`` with one entry per line, skipping lines that are not JSON objects."""
    file.write(_OPENING)
    separator = b"\n"
    for entry in _source_entries(source):
        if isinstance(entry, dict):
            file.write(separator + encode_line(entry).rstrip())
            separator = b",\n"
    file.write(b"\n" + _CLOSING + b"\n")


def read_entries(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each entry of an export with its line number, or its position in the list if the file was reformatted.

    A damaged entry is None.
    """
    with path.open("rb") as file:
        if file.readline(_SNIFF_BYTES).removeprefix(codecs.BOM_UTF8).strip() == _OPENING:
            # The file has not been reformatted, so it can be read line by line and a bad line loses only itself.
            for number, line in enumerate(map(bytes.strip, file), 2):
                if line and line != _CLOSING:
                    yield number, parse(line.removesuffix(b","))
            return
    document = parse(path.read_bytes())
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{path} is not a DeepSeed export: it is not one JSON object of the format {FORMAT!r}.")
    check_version(document.get("version"), str(path))
    if not isinstance(document.get("log"), list):
        raise ValueError(f"{path} is a damaged export: it has no 'log' list.")
    yield from enumerate(document["log"], 1)


def _source_entries(source: Path) -> Iterator[Any]:
    """Yield the parsed entries of an export, a single segment or a run directory."""
    if source.is_file() and is_export(source):
        yield from (entry for _, entry in read_entries(source))
        return
    for path in [source] if source.is_file() else segments(source).values():
        with path.open("rb") as file:
            yield from map(parse, file)
