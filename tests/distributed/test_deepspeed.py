import math

import pytest

from tests.distributed.deepspeed_setups import ENGINES, FRAMEWORKS, IS_0_16, MEMORY
from tests.distributed.job import (
    ACCUMULATION,
    LAYERS,
    assert_matches_one_process,
    assert_unchanged,
    layer_values,
    reference,
)
from tests.distributed.launch import launch
from tests.prerequisites import HAS_SAVED_TENSORS

CATEGORIES = ("parameters", "gradients", "optimizer")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch("tests.distributed.deepspeed_cases", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", [name for name, settings in ENGINES.items() if "dtype" not in settings])
def test_in_fp32_every_value_matches_one_unsharded_process(results, case):
    if IS_0_16 and case == "zero2-overlap":
        pytest.skip("DeepSpeed 0.16 itself computes other gradients here than one process. Upgrade DeepSpeed.")
    assert_matches_one_process(results.run(case))
    assert_unchanged(results, case)


@pytest.mark.parametrize("case", ["zero1-fp32", "zero2-overlap", "zero3-fp32"])
def test_the_layers_norms_add_up_to_the_norm_that_deepspeed_clips_by(results, case):
    total = math.hypot(*layer_values(results.run(case), "grad_norm", 2).values())
    assert total == pytest.approx(float(results.of(case)[1]["last norm"]), rel=1e-5)
    assert_unchanged(results, case)


@pytest.mark.parametrize("case", [name for name, settings in ENGINES.items() if "dtype" in settings])
def test_in_16_bits_norms_match_deepspeeds_own_gathered_gradient(results, case):
    run = results.run(case)
    for step, gathered in enumerate(results.of(case)[1]["gathered"], 1):
        expected = {layer: float(norm) for layer, norm in gathered.items() if layer != "unused"}
        assert layer_values(run, "grad_norm", step) == pytest.approx(expected, rel=1e-5)
    weights, changes = (results.of(case)[1][key] for key in ("weights at 1", "changes at 1"))
    assert layer_values(run, "weight_norm", 1) == pytest.approx(weights, rel=1e-5)
    assert layer_values(run, "update_ratio", 1) == pytest.approx(
        {k: changes[k] / weights[k] for k in weights}, rel=1e-5
    )
    assert ("train/loss_scale" in run.scalars) == ("fp16" in case)
    assert_unchanged(results, case)


@pytest.mark.parametrize("case", FRAMEWORKS)
def test_each_framework_gives_the_same_values(results, case):
    driver, stage = FRAMEWORKS[case]
    factors = (1.0, 1.0)
    if driver == "lightning" and stage is not None:  # it and DeepSpeed each divide by the number of micro-batches
        factors = (1 / ACCUMULATION, 1 / ACCUMULATION)
    elif IS_0_16 and driver == "accelerate" and stage in (0, 1):  # inside `no_sync`, DeepSpeed 0.16.0 does not divide
        factors = (ACCUMULATION, 1.0)
    assert_matches_one_process(results.run(case), "net." * (driver == "lightning"), gradient_factors=factors)
    assert_unchanged(results, case)


def test_the_trainer_callback_finds_an_fsdp_wrapper(results):
    assert_matches_one_process(results.run("trainer-fsdp"))
    assert results.run("trainer-fsdp").meta["sharding"]["kind"] == "FSDP1"


def _keys(run):
    """Without those that depend on a sample's timing, or on the framework's knowing the run's length."""
    scalars = {key for key in run.scalars if not key.startswith("host/")}
    return (scalars - {"train/epoch", "progress/fraction", "progress/eta_s"}) | set(run._history.layers)


@pytest.mark.parametrize(("plain", "kind"), [("loop-ddp", "ddp"), ("zero2-fp32", "zero2"), ("zero3-fp32", "zero3")])
def test_every_entry_point_gives_the_same_keys(results, plain, kind):
    expected = _keys(results.run(plain))
    assert {"time/data_ms", "time/other_ms", "memory/buckets_bytes", "backward_ms"} <= expected
    assert ("activation_bytes" in expected) == HAS_SAVED_TENSORS
    assert ("time/comm_ms" in expected) == (kind != "zero3")
    for driver in ("accelerate", "trainer", "lightning"):
        assert _keys(results.run(f"{driver}-{kind}")) == expected, driver


@pytest.mark.parametrize("case", MEMORY)
def test_measured_bytes_per_parameter(results, case):
    (settings, expected), run = MEMORY[case], results.run(case)
    for rank in (0, 1):
        measured = [run.ranks(f"memory/{category}_bytes").loc[2, rank] / 132_096 for category in CATEGORIES]
        assert measured == pytest.approx(expected, abs=0.02)
    bucket = 500 * (2 if "dtype" in settings else 4)
    if settings["stage"] >= 2:
        assert run.scalars.loc[2, "memory/buckets_bytes"] == bucket


@pytest.mark.parametrize("case", MEMORY)
def test_the_categories_add_up_to_all_the_tensors_that_are_alive(results, case):
    for rank in (0, 1):
        measured = sum(results.run(case).ranks(f"memory/{category}_bytes").loc[2, rank] for category in CATEGORIES)
        # The rest is the bucket, and in DeepSpeed 0.16 one tensor of a layer's size.
        assert measured == pytest.approx(results.of(case, rank), rel=0.03 if IS_0_16 else 0.01)


@pytest.mark.parametrize(("stage", "paper"), [(0, 16), (1, 4 + 12 / 2), (2, 2 + 14 / 2), (3, 16 / 2)])
def test_the_theory_beside_it_is_the_zero_papers(results, stage, paper):
    sharding = results.run(f"memory-bf16-{stage}").meta["sharding"]
    assert (sharding["kind"], sharding["stage"], sum(sharding["theory"].values())) == ("ZeRO", stage, paper * 132_096)


def test_an_overflow_on_one_rank_is_a_marked_step(results):
    run = results.run("overflow")
    assert run.scalars["train/skipped"].tolist() == [1, 0] and not math.isfinite(run.scalars.loc[1, "train/grad_norm"])
    assert not [alert for alert in run.alerts if alert.kind == "non_finite"]
    assert_unchanged(results, "overflow")


def test_on_a_step_where_the_scale_doubles_we_report_what_the_optimizer_got(results):
    first, second = (results.of("scale-doubles", rank)[1] for rank in (0, 1))
    assert first["scale"] > 64
    expected = [math.sqrt(a + b) for a, b in zip(first["moved"], second["moved"], strict=True)]
    assert results.run("scale-doubles").scalars["train/grad_norm"].tolist() == pytest.approx(expected, rel=1e-5)


def test_a_missing_private_attribute_gives_unavailable_with_the_reason(results):
    run = results.run("another-version")
    assert run.layers("grad_norm").empty and "memory/gradients_bytes" not in run.scalars
    for key in ("grad_norm", "memory/gradients_bytes"):
        assert "averaged_gradients" in run.meta["unavailable"][key]
    assert layer_values(run, "weight_norm", 2) == pytest.approx(reference()[2]["weight_norm"], rel=1e-5)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_nan_between_deep_steps_is_traced_to_its_layer_and_rank(results, stage):
    alerts = [(alert.kind, alert.step, alert.layer, alert.rank) for alert in results.run(f"nan-zero{stage}").alerts]
    assert alerts == [("non_finite", 2, "blocks.1", 1)]


@pytest.mark.parametrize("stage", [2, 3])
def test_reducing_a_bucket_is_backward_time_but_no_layers(results, stage):
    run = results.run(f"slow-buckets{stage}")
    assert run.scalars.loc[2, "time/backward_ms"] > 500
    assert layer_values(run, "backward_ms", 2) == dict.fromkeys(LAYERS[:-1], 0)
