"""Will it fit, how fast will it run, and which layout is best? Only `trace` imports torch."""

from __future__ import annotations

from .choices import catalogue, normalise, valid_choices
from .errors import PlanError
from .examples import EXAMPLES
from .from_run import config_from_run
from .result import Plan, plan
from .search import search_plans

__all__ = [
    "EXAMPLES",
    "Plan",
    "PlanError",
    "catalogue",
    "config_from_run",
    "normalise",
    "plan",
    "search_plans",
    "valid_choices",
]
