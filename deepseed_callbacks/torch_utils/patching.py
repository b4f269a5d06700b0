"""Wrapping methods of single objects, in a way that can be undone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class MethodPatcher:
    """Wraps methods on instances, never on classes or modules, and remembers how to restore them."""

    def __init__(self) -> None:
        self._patches: list[tuple[object, str, object, object]] = []  # owner, name, wrapper, what the wrapper replaced

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Make ``owner.name(...)`` call ``around(original, ...)``."""
        original = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        wrapper.__wrapped__ = original  # type: ignore[attr-defined]
        self._patches.append((owner, name, wrapper, vars(owner).get(name)))
        vars(owner)[name] = wrapper

    def undo(self) -> None:
        """Restore every method, except one that other code has wrapped again since: that wrapper must stay."""
        while self._patches:
            owner, name, wrapper, replaced = self._patches.pop()
            if vars(owner).get(name) is not wrapper:
                continue
            if replaced is None:
                del vars(owner)[name]
            else:
                vars(owner)[name] = replaced
