"""Hooks that run DeepSeed's code before W&B finishes a run or shuts down. Each can be removed again."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

_teardown_hooks_lock = threading.Lock()  # two monitors may edit one run's list of hooks


class ExitHandler:
    """Calls ``callback`` at interpreter exit while enabled, before every handler that was registered earlier."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._enabled = False
        self._pid = os.getpid()

    def set_enabled(self, enabled: bool) -> None:
        if enabled != self._enabled:
            self._enabled = enabled
            if enabled:
                self._install()
            else:
                self._remove()

    def _install(self) -> None:
        atexit.register(self._call)

    def _remove(self) -> None:
        atexit.unregister(self._call)

    def _call(self) -> None:
        if os.getpid() == self._pid:  # a forked child inherits the handler, but not the run
            self._callback()


class FinishHook(ExitHandler):
    """Calls ``callback`` while ``run`` still accepts data: at the start of ``run.finish()``, or else at exit.

    W&B has no public hook for this, so its private list of teardown hooks is used.
    """

    def __init__(self, run: Any, callback: Callable[[], None]) -> None:
        super().__init__(callback)
        module = sys.modules[type(run).__module__]
        self._run = run
        self._hook = module.TeardownHook(self._call, module.TeardownStage.EARLY)

    def _install(self) -> None:
        with _teardown_hooks_lock:
            self._run._teardown_hooks.append(self._hook)
        super()._install()

    def _remove(self) -> None:
        # The list is replaced and not edited: `run.finish()` may be iterating over it, and would skip the next hook.
        with _teardown_hooks_lock:
            self._run._teardown_hooks = [hook for hook in self._run._teardown_hooks if hook is not self._hook]
        super()._remove()
