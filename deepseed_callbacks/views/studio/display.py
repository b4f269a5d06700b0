"""Labels, thresholds and formatting helpers that the studio's modules share."""

from __future__ import annotations

from typing import Any

MEMORY_WARNING_FRACTION = 0.85  # above this fraction of a device's memory, a plan is shown as a tight fit
CHECKPOINTING = "performance.activation_checkpointing_type"
HF_CONFIG_FIELD = "model.config_json"  # the form control whose value is the text of an uploaded config.json

# The settings that make up a layout, which a sweep or a search varies.
LAYOUT_LABELS = {
    "parallelism.tp": "Tensor (tp)",
    "parallelism.pp": "Pipeline (pp)",
    "parallelism.cp": "Context (cp)",
    "parallelism.ep": "Expert (ep)",
    "parallelism.etp": "Expert tp (etp)",
    "parallelism.vpp": "Virtual (vpp)",
    "parallelism.zero_level": "ZeRO stage",
    "data.microbatch_sz": "Micro batch",
    CHECKPOINTING: "Checkpointing",
}
_NAMES = {
    "selective": "Attention core",
    "selective_op": "Selective ops",
    "adam8bit": "Adam 8-bit",
    "sgd": "SGD",
    "sgd_no_momentum": "SGD, no momentum",
    "working": "Temporaries",
    "allocator": "Allocator slack",
    "tp_comm": "TP comm.",
    "cp_comm": "CP comm.",
    "ep_comm": "EP comm.",
    "dp_comm": "DP comm.",
    "pp_comm": "PP comm.",
}


def display_name(term: Any) -> str:
    """The label for one of the planner's option values or keys. Numbers and dtypes such as bf16 are unchanged."""
    term = str(term)
    return _NAMES.get(term) or (term if term[-1].isdigit() else term.replace("_", " ").capitalize())


def value_at(config: dict[str, Any], field: str) -> Any:
    """The value of a dotted field such as "model.moe.n_experts", or None if it is absent."""
    value: Any = config
    for key in field.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def memory_share(result: dict[str, Any]) -> float:
    """A plan's peak memory as a fraction of the device's capacity."""
    return float(result["memory"]["peak_bytes"] / max(result["memory"]["capacity_bytes"], 1))


def memory_level(result: dict[str, Any]) -> str:
    return "error" if not result["fits"] else "warning" if memory_share(result) > MEMORY_WARNING_FRACTION else "good"


def format_share(share: float) -> str:
    """Format a fraction as a whole percentage.

    One decimal is added below 1% and near a limit, so that a value just over a limit does not read as the limit itself.
    """
    return f"{share:.1%}" if share < 0.01 or round(share, 2) in (MEMORY_WARNING_FRACTION, 1) else f"{share:,.0%}"
