"""Records which rank was killed first, in the moment before the launcher ends rank 0 too.

`torchrun` stops the other ranks within a tenth of a second of one's death, so polling would be too late. Rank 0 instead
blocks on the processes of the ranks on its own machine, with Linux's process file descriptors.
"""

from __future__ import annotations

import ctypes
import json
import os
import select
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...runs.failures import failure_path
from ...runs.logformat import encode_line
from . import wire
from .job import closed_ranks
from .wire import KeyReader

_PIDFD_OPEN = 434  # the system call's number on x86, Arm, PowerPC and RISC-V
_STOP_CHECK_MS = 500


def _processes_key() -> str | None:
    """The store's key for the ranks that share this process's ids: same boot, same container. None if not on Linux."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"processes/{boot}/{os.readlink('/proc/self/ns/pid')}"
    return None


def announce_process(store: Any, rank: int) -> None:
    """Called on every rank but 0, before it posts its first step."""
    if (key := _processes_key()) is not None:
        store.append(key, wire.json_line([rank, os.getpid()]))


def _open_process(pid: int) -> int | None:
    """A descriptor that turns readable when the process ends. None if it has ended, or Linux is older than 5.3.

    This makes the system call itself, since some builds of Python, such as conda-forge's 3.10, lack `os.pidfd_open`.
    """
    descriptor: int = ctypes.CDLL(None).syscall(_PIDFD_OPEN, pid, 0)
    return descriptor if descriptor >= 0 else None


class ExitWatcher:
    """A thread on rank 0 that writes a failure file for the first local rank to end without closing its monitor."""

    def __init__(self, store: Any, connect: Callable[[], Any], log_dir: Path) -> None:
        """``store`` is the caller's connection, and ``connect`` opens one for the thread."""
        self._connect, self._log_dir = connect, log_dir
        self._stopping = False
        ranks: dict[int, int] = {}  # by file descriptor
        if (key := _processes_key()) is not None:
            for rank, pid in map(json.loads, KeyReader(key).read(store).splitlines()):
                if (descriptor := _open_process(pid)) is not None:
                    ranks[descriptor] = rank
        self._thread = threading.Thread(target=self._run, args=(ranks,), name="deepseed-ranks", daemon=True)
        if ranks:
            with suppress(RuntimeError):  # Python 3.12 starts no thread at exit
                self._thread.start()

    def stop(self) -> None:
        self._stopping = True

    def _run(self, ranks: Mapping[int, int]) -> None:
        try:
            # A dead store or disk gives its warning on the pipeline's thread.
            with suppress(OSError, RuntimeError):
                self._watch(ranks, self._connect())
        finally:
            for descriptor in ranks:
                os.close(descriptor)

    def _watch(self, ranks: Mapping[int, int], store: Any) -> None:
        poll = select.poll()
        for descriptor in ranks:
            poll.register(descriptor, select.POLLIN)
        while not self._stopping:
            for descriptor, _ in poll.poll(_STOP_CHECK_MS):
                poll.unregister(descriptor)
                rank = ranks[descriptor]
                if rank not in closed_ranks(store):
                    error = "The process was killed, or crashed outside Python"
                    with failure_path(self._log_dir, rank).open("ab") as file:
                        file.write(encode_line({"rank": rank, "time": time.time(), "error": error, "killed": True}))
                    return
