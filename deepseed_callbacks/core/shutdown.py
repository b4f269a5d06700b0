"""Makes sure that a run is written out when the process ends with its monitor still open."""

from __future__ import annotations

import os
import sys
import weakref
from multiprocessing import util
from typing import Any, Protocol


class Closable(Protocol):
    closed: bool

    def close(self, error: BaseException | None = None) -> None: ...


class Waitable(Protocol):
    def wait(self) -> None: ...


# Held weakly: a monitor that nobody closed must not keep a deleted model on the GPU.
_monitors: weakref.WeakSet[Closable] = weakref.WeakSet()
_workers: weakref.WeakSet[Waitable] = weakref.WeakSet()
_pid: int | None = None


def register(monitor: Closable, worker: Waitable) -> None:
    """At exit, close ``monitor`` if it still exists, and wait for its background ``worker`` in any case."""
    global _pid
    if _pid != os.getpid():
        _pid = os.getpid()
        _monitors.clear()  # after a fork, those are the parent's
        _workers.clear()
        # Unlike `atexit`, this also runs in the children of `multiprocessing`, and only in the process that asked.
        util.Finalize(None, close_all, exitpriority=10)
    _monitors.add(monitor)
    _workers.add(worker)


def open_monitors() -> list[Any]:
    """The step monitors of this process that have not been closed."""
    return [monitor for monitor in _monitors if not monitor.closed] if _pid == os.getpid() else []


def close_all() -> None:
    """Close every open monitor, with the exception that ended the script if there was one."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for monitor in open_monitors():
        monitor.close(error)
    for worker in list(_workers):
        worker.wait()
