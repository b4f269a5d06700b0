"""Sends a stored run to a tracker. Sending it again adds nothing."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.guard import Guard
from .factory import make_tracker
from .replay import read_segments
from .tensorboard.sink import TensorBoardSink, our_event_files, read_points
from .trackers.uploader import Courier


class SyncError(Exception):
    """The tracker did not take the whole run."""


def sync(directory: Path, meta: Mapping[str, Any], target: str) -> str:
    """Send what ``target`` lacks, and say what was done."""
    if target == "tensorboard":
        return _rewrite_events(directory)
    tracker = make_tracker(target)
    guard = Guard(strict=True)  # so it holds faults instead of warning: the courier's last one is reported below
    # A log that says "running" was left by a job that was killed.
    failed = meta.get("state") != "finished"
    courier = Courier(tracker, {**meta, "log_dir": str(directory), "state": "stored"}, guard)
    if not courier.complete(math.inf, failed):
        raise SyncError(f"{tracker.title} did not get the whole run ({courier.fault}). Run this again to go on.")
    where = f"{tracker.title} run {tracker.ledger.run_id} ({tracker.ledger.place})"
    return f"Sent {courier.values_sent} values to {where}." if courier.values_sent else f"{where} has it all already."


def _rewrite_events(directory: Path) -> str:
    """An event file cannot take earlier steps, so ours are replaced whole. The user's are left alone."""
    old = our_event_files(directory)
    with tempfile.TemporaryDirectory() as scratch:
        for segment in read_segments(directory):
            sink = TensorBoardSink()
            sink.open({"log_dir": scratch, "first_step": segment.meta["first_step"]})
            for count, record in enumerate(segment.records(), 1):
                sink.write(record)
                if count % 1000 == 0:
                    sink.flush()
            sink.close()
        new = our_event_files(Path(scratch))
        lacking = read_points(new) - read_points(old)
        if not lacking:
            return f"The event files in {directory} have it all already."
        folder = TensorBoardSink.folder_in(directory)
        for path in new:
            shutil.copyfile(path, folder / path.name)
    for path in old:
        path.unlink()
    return f"Added {len(lacking)} values to the event files in {folder}."
