"""Compares the plan of a two-rank run with the memory that the monitor measured in that run."""

from itertools import accumulate

import pytest

from deepseed_callbacks import plan
from deepseed_callbacks.planner import config_from_run
from tests.distributed.launch import launch
from tests.planner.jobs import tiny
from tests.planner.zero_setups import ACCUMULATION, ENGINES, SHAPE

COUNTERS = 21 * 4  # Adam's step count: a float for each of the model's tensors, or one for a flat partition


def overhang_bytes(name):
    """Bytes that a plan omits: ZeRO-1 and ZeRO-2 keep all of the gradient that straddles the partition boundary."""
    stage, dtype, extras = ENGINES.get(name, (0, None, None))
    if stage not in (1, 2) or extras != "plain":
        return 0
    ends = list(accumulate(parameter.numel() for parameter in tiny().parameters()))
    half = ends[-1] // 2
    return (next(end for end in ends if end >= half) - half) * (4 if dtype == "fp32" else 2)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch("tests.planner.zero_cases", tmp_path_factory.mktemp("zero"))


@pytest.mark.parametrize("name", [*ENGINES, "ddp", "fsdp1", "fsdp2"])
def test_the_planned_state_is_the_measured_state(results, name):
    run = results.run(name)
    result = plan(config_from_run(run.meta)).to_dict()
    planned, measured = result["memory"], run.scalars.iloc[-1]
    assert result["config"]["data"] == {
        "gbs": 2 * ACCUMULATION * SHAPE[0],
        "seqlen": SHAPE[1],
        "microbatch_sz": SHAPE[0],
    }
    assert planned["parameters_bytes"] == measured["memory/parameters_bytes"]
    assert planned["gradients_at_update_bytes"] + overhang_bytes(name) == measured["memory/gradients_bytes"]
    assert measured["memory/optimizer_bytes"] - planned["optimizer_bytes"] in (4, COUNTERS)
    assert planned["activations_bytes"] == pytest.approx(measured["memory/activations_bytes"], rel=0.05)
