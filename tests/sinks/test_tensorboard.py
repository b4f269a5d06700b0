"""The event files that DeepSeed writes, read back with TensorBoard's own loader."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from torch.utils.tensorboard import SummaryWriter

from deepseed_callbacks import DeepSeedCallback, Record, load_run
from deepseed_callbacks.cli import main
from deepseed_callbacks.core.schema import keys_of
from deepseed_callbacks.sinks.downsampler import Downsampler
from deepseed_callbacks.sinks.tensorboard.sink import TensorBoardSink
from tests.prerequisites import HAS_SAVED_TENSORS
from tests.sinks import jobs
from tests.support import mlp, watched

ONES = torch.ones(2, 8)


def read(directory):
    events = EventAccumulator(str(directory), size_guidance={"tensors": 0})
    events.Reload()
    return {
        tag: [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }


def as_float32(series):
    return [(step, float(np.float32(value))) for step, value in series.dropna().items()]


def test_tensorboard_reads_the_run_logs_values_under_our_names():
    run = watched(mlp(), [ONES] * 3, sinks=["tensorboard"])
    tags = read(run.path)
    for key in run.scalars:
        assert tags[f"deepseed_{key}"] == as_float32(run.scalars[key])
    assert tags["deepseed_grad_norm/3"] == as_float32(run.layers("grad_norm")["3"])


def test_the_headline_section_sorts_first_and_repeats_the_released_tags():
    callback = DeepSeedCallback(sinks=["tensorboard"], every=1, strict=True)
    trainer = jobs.trainer("none", callback)
    trainer.train()
    trainer.evaluate()
    tags = read(callback.log_dir)
    names = ["grad_norm", "loss", "loss_eval", "lr", "samples_per_s", "step_ms", "tokens_per_s"]
    following = f"deepseed_activation_{'bytes' if HAS_SAVED_TENSORS else 'max'}/lm_head"
    assert sorted(tags)[:8] == [*(f"deepseed/{name}" for name in names), following]
    assert tags["deepseed/loss"] == tags["deepseed_train/loss"]
    assert tags["deepseed/loss_eval"] == tags["deepseed_eval/loss"]


def test_summary_holds_also_after_the_runs_end_and_for_sync():
    monitor = jobs.plain_loop(sinks=["tensorboard"], tracker_metrics="summary")
    monitor.log({"eval/loss": 1.0, "eval/accuracy": 0.5})
    tags = read(monitor.log_dir)
    assert {tag.partition("/")[0] for tag in tags} == {"deepseed"} and tags["deepseed/loss_eval"] == [(jobs.STEPS, 1.0)]
    assert main(["sync", str(monitor.log_dir), "--to", "tensorboard"]) == 0 and read(monitor.log_dir) == tags
    assert not load_run(monitor.log_dir).layers("grad_norm").empty


def test_patterns_choose_keys_and_layers_and_one_that_matches_nothing_is_named(warned):
    patterns = "train/l*, weight_norm, deepseed_grad_norm/3, tiem/*"
    tags = read(jobs.plain_loop(sinks=["tensorboard"], tracker_metrics=patterns).log_dir)
    keys = ["grad_norm/3", "train/loss", "train/lr", "weight_norm/0", "weight_norm/3", "weight_norm/5"]
    assert sorted(tags) == [f"deepseed_{key}" for key in keys]
    (warning,) = warned()
    assert "has 'tiem/*', which matched no metric" in warning


@pytest.mark.parametrize("report_to", ["none", "tensorboard"])
def test_the_frameworks_own_metrics_are_sent_only_if_tensorboard_lacks_them(report_to):
    callback = DeepSeedCallback(sinks=["tensorboard"], strict=True)
    trainer = jobs.trainer(report_to, callback)
    log = trainer.log
    trainer.log = lambda logs, *args: log(logs | {"reward": 2.0}, *args)
    trainer.train()
    tags = read(callback.log_dir)
    assert load_run(callback.log_dir).scalars["train/reward"].dropna().iloc[0] == 2.0
    assert ("deepseed_train/reward" in tags) == (report_to == "none") and "deepseed_train/loss" in tags


def test_a_resume_replaces_the_later_steps():
    watched(mlp(), [ONES] * 5, sinks=["tensorboard"], log_dir="run")
    run = watched(mlp(1), [ONES] * 2, sinks=["tensorboard"], log_dir="run", start_step=2)
    assert read("run")["deepseed_train/loss"] == as_float32(run.scalars["train/loss"]) and len(run.scalars) == 4


def test_the_users_event_file_keeps_its_folder_to_itself():
    with SummaryWriter("run"):
        watched(mlp(), [ONES], sinks=["tensorboard"], log_dir="run")
    assert len(list(Path("run").glob("events*"))) == 1 and "deepseed_train/loss" in read("run/deepseed")


def test_sync_writes_the_missing_events_of_a_resumed_run_and_a_second_adds_nothing(capsys):
    watched(mlp(), [ONES] * 5, sinks=["tensorboard"], log_dir="run")
    run = watched(mlp(1), [ONES] * 2, log_dir="run", start_step=2)
    assert main(["sync", "run", "--to", "tensorboard"]) == 0
    assert read("run")["deepseed_train/loss"] == as_float32(run.scalars["train/loss"]) and len(run.scalars) == 4
    files = {path: path.read_bytes() for path in Path("run").glob("*.*")}
    assert main(["sync", "run", "--to", "tensorboard"]) == 0
    assert {path: path.read_bytes() for path in Path("run").glob("*.*")} == files
    assert main(["sync", "nowhere", "--to", "tensorboard"]) == 2 and "no run at nowhere" in capsys.readouterr().err


def test_a_long_deep_run_stays_within_its_budget_and_keeps_its_spike_and_nan():
    sink, layers = TensorBoardSink(), [f"model.layers.{index}" for index in range(80)]
    sink.open({"log_dir": "run", "first_step": 1})
    deep = {key: dict.fromkeys(layers, 1.0) for key in keys_of("layer")}
    scalars = dict.fromkeys(keys_of("scalar")[:20], 1.0)
    for step in range(1, 100_001):
        loss = {77_777: 50.0, 88_889: math.nan}.get(step, 1.0)
        sink.write(Record(step, step / 20, scalars | {"train/loss": loss}, deep if step % 64 == 1 else {}))
        if step % 1000 == 0:
            sink.flush()
    sink.close()
    (file,) = Path("run").iterdir()
    assert file.stat().st_size < 32e6
    data = file.read_bytes()
    for value in (50.0, math.nan):
        assert data.count(b"deepseed_train/loss\x15" + np.float32(value).tobytes()) == 1


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.floats(width=32), min_size=1, max_size=200))
def test_downsampling_gives_true_points_in_order_and_ends_at_the_last(values):
    downsampler = Downsampler(per_doubling=2, max_gap_s=1e9)
    points = [point for step, value in enumerate(values) for _, point in downsampler.offer(step, 0.0, {"key": value})]
    points += [point for _, point in downsampler.take_remaining()]
    steps = [step for step, _, _ in points]
    assert steps == sorted(set(steps)) and steps[-1] == len(values) - 1
    assert all(value is values[step] for step, _, value in points)
