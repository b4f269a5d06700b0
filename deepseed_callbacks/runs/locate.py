"""Resolves a path given by the user to one run, and opens that run."""

from __future__ import annotations

import os
from pathlib import Path

from .logformat import find_runs, segments
from .reader import RunReader


def open_run(path: str | os.PathLike[str], *, eager: bool = False, compact: bool = False) -> RunReader:
    """Locate and read a run, and return its reader. Raises FileNotFoundError or ValueError with the cause."""
    found = locate(Path(path).expanduser())
    reader = RunReader(found, eager=eager, compact=compact)
    if not reader.refresh() and found.is_file():
        raise ValueError(f"{found} is not a DeepSeed run log or export: it holds no whole header.")
    return reader


def locate(path: Path) -> Path:
    """The run's directory, or its file if ``path`` is an export or a renamed segment."""
    if not path.exists():
        raise FileNotFoundError(f"There is no run at {path}: the path does not exist.")
    if not path.is_dir():
        return path.parent if path in segments(path.parent).values() else path
    if segments(path):
        return path
    runs = find_runs(path)
    if not runs:
        raise FileNotFoundError(f"There is no DeepSeed run under {path}: no folder there has a deepseed-*.jsonl file.")
    if len(runs) > 1:
        names = ", ".join(str(run.relative_to(path)) for run in runs[:10]) + (", …" if len(runs) > 10 else "")
        raise ValueError(f"{path} holds {len(runs)} runs. Give one of them: {names}")
    return runs[0]


def run_name(path: Path) -> str:
    return Path(os.path.abspath(path)).name or str(path)
