"""Stands in front of the function through which every ``backward()`` and ``autograd.grad()`` goes.

A hook on each parameter would tell as much, but torch goes on calling a parameter's hook table once it is empty.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any, Protocol

import torch
from torch._C import _current_graph_task_id
from torch._dynamo.eval_frame import skip_code

from ..hooks import eagerly

_NAME = "_engine_run_backward"
_lock = threading.Lock()


class Listener(Protocol):
    def before_backward(self, roots: Any, accumulates: bool) -> bool:
        """Whether it wants to hear of the end."""

    def after_backward(self, completed: bool) -> None: ...


class Tap:
    """Tells a listener of each outermost backward in the process, and does not keep the listener alive."""

    def __init__(self, listener: Listener) -> None:
        self._listener: weakref.ref[Listener] | None = weakref.ref(listener)
        with _lock:
            self._run = _without_spent(getattr(torch.autograd, _NAME))
            setattr(torch.autograd, _NAME, self)

    def __call__(self, roots: Any, *args: Any, **kwargs: Any) -> Any:
        listener = None if self._listener is None or _current_graph_task_id() != -1 else self._listener()
        if listener is None or not eagerly(listener.before_backward, roots, kwargs.get("accumulate_grad", False)):
            return self._run(roots, *args, **kwargs)
        completed = False
        try:
            result, completed = self._run(roots, *args, **kwargs), True
        finally:
            eagerly(listener.after_backward, completed)
        return result

    def remove(self) -> None:
        """If another tool has since put its own function in front, this stays behind that one and does nothing."""
        self._listener = None
        with _lock:
            setattr(torch.autograd, _NAME, _without_spent(getattr(torch.autograd, _NAME)))


skip_code(Tap.__call__.__code__)  # `torch.compiler.disable` would also turn the compiler off inside the backward


def _without_spent(run: Any) -> Any:
    if not isinstance(run, Tap):
        return run
    run._run = _without_spent(run._run)
    return run._run if run._listener is None or run._listener() is None else run
