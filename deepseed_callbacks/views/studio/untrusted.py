"""Keeps a configuration that came from outside from naming a file or a hub id, which the planner would go and read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...planner import PlanError, config_from_run
from ...planner.section import normalised_name

Config = dict[str, Any]


def sanitize_config(config: Any) -> Config:
    """The configuration, unless its model is one that has to be fetched."""
    if not isinstance(config, Mapping):
        raise PlanError(f"The configuration is {config!r:.60}. It must be an object, with model, data and hardware.")
    return {
        key: _sanitize_model(part) if normalised_name(str(key)) == "model" else part for key, part in config.items()
    }


def _sanitize_model(given: Any) -> Any:
    if isinstance(given, str):
        return {"preset": given}  # the planner would look for a file of that name
    if isinstance(given, Mapping) and any(normalised_name(str(key)) == "hf" for key in given):
        raise PlanError(
            "model.hf is not accepted here, since the server reads no file and fetches nothing for a plan. "
            "Give a preset or the model's sizes, or use `deepseed plan`."
        )
    return given


def config_of_run(meta: Mapping[str, Any]) -> Config:
    """A run may have been pushed or dropped, so its settings come from outside too."""
    setup = meta.get("setup")
    try:
        return config_from_run({**meta, "setup": sanitize_config(setup) if isinstance(setup, Mapping) else None})
    except (TypeError, AttributeError, OverflowError) as error:
        raise PlanError("This run cannot be planned: its recorded settings are damaged.") from error
