import json

import pytest

from deepseed_callbacks import load_run
from tests.distributed.job import Model, assert_matches_one_process, assert_unchanged, layer_values, reference
from tests.distributed.launch import launch
from tests.distributed.torch_cases import BYPASSED, EXACT, HALF
from tests.prerequisites import needs_saved_tensors

SIZE = sum(parameter.numel() for parameter in Model().parameters())
TRAINED = SIZE - 31


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch("tests.distributed.torch_cases", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", [*EXACT, "ddp-bare-model-given"])
def test_every_value_matches_one_unsharded_process(results, case):
    run = results.run(case)
    assert_matches_one_process(run, frozen=case != "fsdp1-flat")
    assert_unchanged(results, case)
    assert run.meta["model"]["parameters"] == SIZE and run.meta["hardware"]["world_size"] == 2
    assert {"blocks.0", "blocks.2", "norm"} <= set(layer_values(run, "backward_ms", 2))
    assert run.ranks("time/backward_ms").notna().values.tolist() == [[True, True]] * 2


@pytest.mark.parametrize("case", BYPASSED)
def test_a_backward_that_is_not_seen_at_the_output_gives_the_same_values(results, case):
    assert_matches_one_process(results.run(f"{case}-bypassed"), frozen=case != "fsdp1-flat")


@pytest.mark.parametrize("case", [*HALF, "tensor-parallel", "fsdp2-penalized"])
def test_norms_match_the_frameworks_own_gathered_gradient(results, case):
    for step, expected in enumerate(results.of(case)[1]["gathered"], 1):
        expected.pop("unused", None)
        assert layer_values(results.run(case), "grad_norm", step) == pytest.approx(expected, rel=1e-5)
    assert_unchanged(results, case)


def test_tokens_count_once_under_tensor_parallelism_and_twice_under_data_parallelism(results):
    # Each rank holds 12 tokens in each of a step's two micro-batches.
    assert results.run("tensor-parallel").scalars.loc[1, "progress/tokens"] == 2 * 12
    assert results.run("ddp").scalars.loc[1, "progress/tokens"] == 2 * 24


def test_memory_is_measured_on_each_rank(results):
    def total(case, category):
        return results.run(case).ranks(f"memory/{category}_bytes").loc[2].sum()

    assert total("ddp", "parameters") == 2 * 4 * SIZE
    assert (total("ddp", "buckets"), total("ddp-users-hook", "buckets")) == (2 * 4 * TRAINED, 0)
    for case in ("fsdp1", "fsdp1-flat", "fsdp2", "fsdp2-after-evaluation"):
        assert 4 * SIZE <= total(case, "parameters") < 4 * SIZE * 1.06  # with padding
        assert results.run(case).meta["sharding"]["theory"]["parameters_bytes"] == 4 * SIZE / 2


@needs_saved_tensors
def test_gathered_weights_are_not_activations(results):
    cases = ("ddp", "fsdp1", "fsdp1-flat", "fsdp2")
    activations = [results.run(case).ranks("memory/activations_bytes").loc[2].sum() for case in cases]
    assert activations == pytest.approx([activations[0]] * 4, rel=0.01)


def test_communication_time_is_the_least_over_ranks_since_the_others_are_waiting(results):
    run = results.run("straggler")
    waits = run.ranks("time/comm_ms")
    assert (waits[0] > waits[1] + 200).all() and run.scalars["time/comm_ms"].equals(waits[1])
    assert "FSDP" in results.run("fsdp2").meta["unavailable"]["time/comm_ms"]


def test_a_rank_whose_probe_raises_makes_its_values_absent_and_nothing_else(results):
    run = results.run("probe_raises")
    assert results.of("probe_raises", 0) == [] and "gradient probe failed" in results.of("probe_raises", 1)[0]
    assert run.layers("grad_norm").index.tolist() == [1] and "not every rank" in run.meta["unavailable"]["grad_norm"]
    assert layer_values(run, "weight_norm", 2) == pytest.approx(reference()[2]["weight_norm"], rel=1e-5)


def test_a_metric_that_one_rank_alone_logs_arrives_under_its_name(results):
    run = results.run("probe_raises")
    assert run.scalars.loc[1, ["eval/only_here", "eval/both"]].tolist() == [7, 0]
    assert run.ranks("eval/only_here").to_dict() == {1: {1: 7}}
    assert run.ranks("eval/both").loc[1].tolist() == [0, 1]


def test_a_late_rank_makes_a_value_absent_and_the_total_recovers(results):
    run = results.run("slow_reporter")
    assert run.scalars["train/loss"].dropna().to_dict() == pytest.approx({2: reference()[2]["loss"]})
    assert run.scalars["progress/tokens"].dropna().to_dict() == {2: 96}
    assert run.layers("grad_norm").index.tolist() == [2] and run.scalars["time/step_ms"].notna().all()
    assert "rank 1" in run.meta["unavailable"]["train/loss"]


def test_rank_0_alone_writes_and_tells_the_others_where(results):
    assert results.of("own_directories", 1) == str(results.folder / "own_directories")
    assert not (results.folder / "never-made").exists()
    assert_matches_one_process(results.run("own_directories"))


def test_watching_on_rank_0_alone_finishes_and_says_what_is_missing(results):
    (warning,) = results.of("only_rank_0_watches")
    run = results.run("only_rank_0_watches")
    assert "Watch on every rank" in warning and "train/loss" not in run.scalars
    assert layer_values(run, "grad_norm", 2) == pytest.approx(reference()[2]["grad_norm"], rel=1e-5)


def test_gradients_that_nothing_averages_are_unavailable(results):
    run = results.run("unwrapped")
    assert run.layers("grad_norm").empty and "not averaged" in run.meta["unavailable"]["grad_norm"]


def test_a_dying_rank_writes_down_its_last_records_and_its_error(results):
    results.of("rank_1_raises", 1)
    *steps, last = map(json.loads, (results.folder / "rank_1_raises" / "rank-1-failure.jsonl").read_text().splitlines())
    assert [step["step"] for step in steps] == [1] and last["error"] == "ValueError: planted"


def test_a_killed_rank_leaves_a_readable_run(results):
    assert results.exit_codes == [1, -9]
    run = load_run(results.folder / "rank_1_is_killed")
    assert layer_values(run, "grad_norm", 1) == pytest.approx(reference()[1]["grad_norm"], rel=1e-5)


def test_what_a_rank_logs_just_after_rank_0_has_begun_to_close_is_kept(results):
    assert results.run("last_words").ranks("eval/last").loc[2].tolist() == [0, 1]


def test_a_model_under_fsdp2_keeps_the_name_of_its_class(results):
    assert results.run("fsdp2").meta["model"]["class"] == "Model"
