"""Writes docs/metrics.md from the catalogue. Run it with `make docs`."""

from pathlib import Path

from deepseed_callbacks.core.schema import CATALOGUE

PAGE = Path(__file__).with_name("metrics.md")
INTRODUCTION = """\
<!-- Generated from deepseed_callbacks/core/schema.py by `make docs`. -->
# Metrics

A **step** is one optimizer update, counted from 1, with its micro-batches folded in. A **deep step** adds the
per-layer values. Where steps are short, allocator figures, MFU
and at times the phases are [sampled](performance.md#what-runs-on-which-steps).
What could not be measured is absent, and `run.meta["unavailable"]` says why.
[Measurement](measurement.md) gives the methods and their limits.

In a tracker `time/step_ms` is named `deepseed_time/step_ms`, and a layer's value `deepseed_grad_norm/model.layers.3`.
"""
SECTIONS = {
    "scalar": "Scalars: `run.scalars`",
    "layer": "Per layer: `run.layers(key)`",
    "bins": "Binned: `run.bins(key)`",
}


def render() -> str:
    lines = [INTRODUCTION]
    for shape, title in SECTIONS.items():
        lines += [f"## {title}\n", "| key | unit | deep steps only | meaning |", "|---|---|---|---|"]
        for metric in CATALOGUE.values():
            if metric.shape == shape:
                lines.append(f"| `{metric.key}` | {metric.unit} | {'yes' if metric.deep else ''} | {metric.meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
