"""Stands in front of the function through which every ``backward()`` and ``autograd.grad()`` goes.

A hook on each parameter would tell as much, but torch goes on calling a parameter's hook table once it is empty.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _current_graph_task_id

_NAME = "_engine_run_backward"
_lock = threading.Lock()


class Tap:
    """Tells its owner of the outermost backwards of the thread that made it, and does not keep the owner alive.

    The owner has ``before_backward(accumulates)`` and ``after_backward(completed)``, which raise nothing.
    """

    def __init__(self, owner: Any) -> None:
        self._owner: Callable[[], Any] = weakref.ref(owner)
        self._thread = threading.get_ident()
        with _lock:
            self._run = _without_spent(getattr(torch.autograd, _NAME))
            setattr(torch.autograd, _NAME, self)

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner, completed = self._owner(), False
        if owner is None or threading.get_ident() != self._thread or _current_graph_task_id() != -1:
            return self._run(*args, **kwargs)
        owner.before_backward(kwargs.get("accumulate_grad", False))
        try:
            result, completed = self._run(*args, **kwargs), True
        finally:
            owner.after_backward(completed)
        return result

    def remove(self) -> None:
        """If another tool has since put its own function in front, this stays behind that one and does nothing."""
        self._owner = lambda: None
        with _lock:
            setattr(torch.autograd, _NAME, _without_spent(getattr(torch.autograd, _NAME)))


def _without_spent(run: Any) -> Any:
    if not isinstance(run, Tap):
        return run
    run._run = _without_spent(run._run)
    return run._run if run._owner() is None else run
