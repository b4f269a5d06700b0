"""The nearest valid choice, for error messages."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_LISTED = 12  # choices; a longer list would bury the suggestion


def suggest(given: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to ``given``, and lists the choices when they are few."""
    by_lower = {choice.lower(): choice for choice in choices}
    if not by_lower:
        return "There is nothing to choose from."
    nearest = by_lower[get_close_matches(given.lower(), by_lower, n=1, cutoff=0)[0]]
    listing = f" The choices are {', '.join(by_lower.values())}." if 1 < len(by_lower) <= _MAX_LISTED else ""
    return f"Did you mean {nearest!r}?{listing}"
