"""Reads and writes TensorBoard's event file format.

TensorBoard's own writer is not used, because it computes checksums in pure Python and blocks on a full disk.
"""

from __future__ import annotations

import io
import math
import os
import struct
import time
from collections.abc import Iterable
from pathlib import Path

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

_SUFFIX = ".deepseed"  # tells DeepSeed's event files from the user's
_FLOAT32_MAX = 3.4028234e38
_pack_float = struct.Struct("<f").pack


def summary_prefix(tag: str) -> bytes:
    """A serialized summary of one scalar, without the four bytes of its value. Summaries can be concatenated."""
    return bytes(Summary(value=[Summary.Value(tag=tag, simple_value=1.0)]).SerializeToString()[:-4])


def encode_value(value: float) -> bytes:
    """The four bytes that follow a `summary_prefix`. A value too large for float32 becomes infinite."""
    return _pack_float(value * math.inf if abs(value) > _FLOAT32_MAX else value)


def encode_event(event: Event) -> bytes:
    """The event as a TFRecord: its length and its data, each followed by a checksum."""
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join((length, _checksum(length), data, _checksum(data)))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)  # TFRecord's masking


def event_folder(directory: Path) -> Path:
    """Create and return the folder for DeepSeed's event files: ``directory``, or a subfolder if the user writes there.

    Given two live event files in one folder, TensorBoard's Python loader stops reading one of them.
    """
    directory.mkdir(parents=True, exist_ok=True)
    if any("tfevents" in name and not name.endswith(_SUFFIX) for name in os.listdir(directory)):
        directory /= "deepseed"
        directory.mkdir(exist_ok=True)
    return directory


def create_event_file(directory: Path) -> io.FileIO:
    folder = event_folder(directory)
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return io.FileIO(folder / f"events.out.tfevents.{seconds}.{nanoseconds:09d}{_SUFFIX}", "x")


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
                    break  # the last event was only partly written
                event = Event.FromString(data)
                points.update((value.tag, event.step, str(value.simple_value)) for value in event.summary.value)
    return points
