"""Writes scalars to a TensorBoard event file. The DeepSeed tab does not need them: it reads the run log."""

from __future__ import annotations

import io
import math
import os
import struct
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from ...core.schema import Record, tracker_name
from ...core.sink import Sink
from ..appendfile import DISK_TOPIC, AppendFile
from ..downsampler import Downsampler, Point

_SUFFIX = ".deepseed"
_FLOAT32_MAX = 3.4028234e38
_pack_float = struct.Struct("<f").pack


def _summary_prefix(tag: str) -> bytes:
    """A summary of one scalar, less the four bytes of its value. Summaries can be joined end to end."""
    return bytes(Summary(value=[Summary.Value(tag=tag, simple_value=1.0)]).SerializeToString()[:-4])


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)  # TFRecord's masking


def our_event_files(directory: Path) -> list[Path]:
    return sorted(path for folder in (directory, directory / "deepseed") for path in folder.glob(f"events.*{_SUFFIX}"))


def read_points(paths: Iterable[Path]) -> set[tuple[str, int, str]]:
    """The tag, step and value of each scalar. The value is text, so that NaN equals itself."""
    points: set[tuple[str, int, str]] = set()
    for path in paths:
        with path.open("rb") as file:
            while len(header := file.read(12)) == 12 and header[8:] == _checksum(header[:8]):
                data = file.read(struct.unpack("<Q", header[:8])[0])
                if file.read(4) != _checksum(data):
                    break  # torn
                event = Event.FromString(data)
                points.update((value.tag, event.step, str(value.simple_value)) for value in event.summary.value)
    return points


class TensorBoardSink(Sink):
    """Frames the events itself: TensorBoard's writer checksums in pure Python, and blocks on a full disk."""

    topic = DISK_TOPIC
    patient = True

    def open(self, meta: Mapping[str, Any]) -> None:
        self._directory = Path(meta["log_dir"])
        self._file = AppendFile(self._create)
        self._scalars: Downsampler[str] = Downsampler(per_doubling=1024, max_gap_s=30)
        self._layers: dict[str, Downsampler[str]] = defaultdict(lambda: Downsampler(per_doubling=64, max_gap_s=600))
        self._prefixes: dict[str | None, dict[str, bytes]] = defaultdict(dict)
        self._events: dict[int, tuple[float, list[bytes]]] = {}  # by step: the time, and the encoded values
        self._append(Event(wall_time=time.time(), file_version="brain.Event:2"))
        if meta["first_step"] is not None:
            # The Python loader forgets older points from this step on. The Rust loader does so when a step repeats.
            start = SessionLog(status=SessionLog.START)
            self._append(Event(wall_time=time.time(), step=meta["first_step"], session_log=start))

    @staticmethod
    def folder_in(directory: Path) -> Path:
        directory.mkdir(parents=True, exist_ok=True)
        if any("tfevents" in name and not name.endswith(_SUFFIX) for name in os.listdir(directory)):
            # Given two live event files in one folder, the Python loader stops reading one of them.
            directory /= "deepseed"
            directory.mkdir(exist_ok=True)
        return directory

    def _create(self) -> io.FileIO:
        directory = self.folder_in(self._directory)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        return io.FileIO(directory / f"events.out.tfevents.{seconds}.{nanoseconds:09d}{_SUFFIX}", "x")

    def write(self, record: Record) -> None:
        self._add(self._scalars.offer(record.step, record.time, record.scalars))
        for key, values in record.layers.items():
            self._add(self._layers[key].offer(record.step, record.time, values), key)

    def _add(self, points: Iterable[tuple[str, Point]], metric: str | None = None) -> None:
        """The points are of scalars, or of the layers of ``metric``."""
        prefixes, events = self._prefixes[metric], self._events
        for name, (step, wall_time, value) in points:
            if name not in prefixes:
                prefixes[name] = _summary_prefix(tracker_name(name) if metric is None else tracker_name(metric, name))
            if step not in events:
                events[step] = (wall_time, [])
            if abs(value) > _FLOAT32_MAX:
                value *= math.inf
            events[step][1].append(prefixes[name] + _pack_float(value))

    def _append(self, event: Event) -> None:
        data = event.SerializeToString()
        length = struct.pack("<Q", len(data))
        self._file.append(length + _checksum(length) + data + _checksum(data))

    def flush(self) -> None:
        events, self._events = self._events, {}
        for step, (wall_time, values) in sorted(events.items()):
            event = Event(wall_time=wall_time, step=step)
            event.summary.MergeFromString(b"".join(values))
            self._append(event)
        self._file.flush()

    def close(self) -> None:
        self._add(self._scalars.take_remaining())
        for key, downsampler in self._layers.items():
            self._add(downsampler.take_remaining(), key)
        self.flush()
        self._file.close()
