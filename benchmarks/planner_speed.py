"""How long the planner takes: one evaluation, a full search, and the refusal of a search that is too large.

    python benchmarks/planner_speed.py

Times are CPU time, so that a busy machine does not count. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from deepseed_callbacks import plan, search_plans
from deepseed_callbacks.planner import EXAMPLES, PlanError
from deepseed_callbacks.planner.config import with_changes

LLAMA_70B = {
    "model": {"preset": "llama3-70b"},
    "data": {"gbs": 2048, "seqlen": 8192},
    "hardware": {"node_type": "p5.48xlarge", "num_devices": 1024},
}
WIDE = dict(max_tp=16, max_pp=64, max_cp=16)
UNLIMITED = dict(max_tp=1024, max_pp=1024, max_cp=1024, max_ep=1024, max_microbatch_sz=1024)


def cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def median_plan_seconds(config: dict[str, Any]) -> float:
    """The median CPU time of ``plan(config).to_dict()``. Each call has a new sequence length, to avoid cache hits."""
    configs = [with_changes(config, {"data.seqlen": 512 + 8 * step}) for step in range(300)]
    return statistics.median(cpu_seconds(partial(lambda each: plan(each).to_dict(), each)) for each in configs)


def oversized_search() -> None:
    huge = {"data.gbs": 720_720 * 64, "hardware.num_devices": 720_720, "data.seqlen": 720_720}
    try:
        search_plans(with_changes(LLAMA_70B, huge | {"model.preset": "qwen3-30b-a3b"}), **UNLIMITED)
    except PlanError:
        return
    raise AssertionError("the search was not refused")


def main() -> int:
    mixture = with_changes(LLAMA_70B, {"model.preset": "qwen3-30b-a3b"})
    results = [
        ("search, 70B on 1,024 devices", cpu_seconds(partial(search_plans, LLAMA_70B)), 2.0),
        ("the same, up to tp 16, pp 64 and cp 16", cpu_seconds(partial(search_plans, LLAMA_70B, **WIDE)), 2.0),
        ("search, 128 experts on 1,024 devices", cpu_seconds(partial(search_plans, mixture)), None),
        ("refusing a search", cpu_seconds(oversized_search), 0.5),
        *((f"one evaluation, {name}", median_plan_seconds(config), 0.001) for name, config in EXAMPLES.items()),
    ]
    for name, took, target in results:
        verdict = "" if target is None else f"target {target * 1000:g} ms, {'met' if took < target else 'MISSED'}"
        print(f"{name:<40}{took * 1000:>9.2f} ms  {verdict}")
    return int(any(target is not None and took >= target for _, took, target in results))


if __name__ == "__main__":
    sys.exit(main())
