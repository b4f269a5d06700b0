"""Makes sure that a run is written out when its monitor is forgotten or the process ends."""

from __future__ import annotations

import os
import sys
import weakref
from multiprocessing import util
from typing import TYPE_CHECKING

from .outlet import Outlet

if TYPE_CHECKING:
    from .cycle import Cycle

# Held weakly: a monitor that nobody closed must not keep a deleted model on the GPU.
_cycles: weakref.WeakSet[Cycle] = weakref.WeakSet()
_outlets: weakref.WeakSet[Outlet] = weakref.WeakSet()
_pid: int | None = None


def register(cycle: Cycle, outlet: Outlet) -> None:
    global _pid
    if _pid != os.getpid():
        _pid = os.getpid()
        _cycles.clear()  # after a fork, those are the parent's
        _outlets.clear()
        # Unlike `atexit`, this also runs in the children of `multiprocessing`, and only in the process that asked.
        util.Finalize(None, close_all, exitpriority=10)
    _cycles.add(cycle)
    _outlets.add(outlet)
    outlet.collector = weakref.WeakMethod(cycle.collect)
    weakref.finalize(cycle, outlet.orphan).atexit = False


def open_cycles() -> list[Cycle]:
    return [cycle for cycle in _cycles if not cycle.closed] if _pid == os.getpid() else []


def close_all() -> None:
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)  # what ended a script, if anything
    for cycle in open_cycles():
        cycle.close(error)
    for outlet in list(_outlets):
        outlet.wait()
