"""The user ends their W&B run before the monitor closes. A finished run takes nothing, so all must be sent first."""

import threading

import pytest
import wandb

from deepseed_callbacks import load_run
from deepseed_callbacks.cli import main
from deepseed_callbacks.pipeline.record_pipeline import RecordPipeline
from tests.simulated_gpu import SimulatedMachine
from tests.sinks.jobs import start
from tests.sinks.wandb_files import Offline

LOSS = "deepseed_train/loss"
STEPS = 14


@pytest.fixture
def run(wandb_home, no_charts, monkeypatch):
    # No record may arrive only because the background thread happened to wake.
    monkeypatch.setattr("deepseed_callbacks.pipeline.metrics_worker._PERIOD_S", 600)
    wandb.teardown()  # it reads its settings once
    yield wandb.init()
    wandb.finish()
    wandb.teardown()


def trained(run, every="auto"):
    monitor, step = start(every=every, sinks=["wandb"])
    for _ in range(STEPS):
        run.log({"loss": step().item()})
    return monitor


def assert_has_every_loss(monitor):
    losses = load_run(monitor.log_dir).scalars["train/loss"].to_dict()
    assert Offline().curves[LOSS] == losses and len(losses) == STEPS


@pytest.mark.parametrize("every", ["auto", 4])
def test_the_run_has_the_last_steps(run, warned, every):
    monitor = trained(run, every)
    run.finish()
    monitor.close()
    assert_has_every_loss(monitor)
    assert not warned()


def test_the_run_has_an_evaluation_logged_just_before(run, warned):
    monitor = trained(run)
    monitor._loop.flush()  # the steps go while the evaluation runs
    monitor.log({"eval/accuracy": 0.5})
    run.finish()
    monitor.close()
    assert Offline().curves["deepseed_eval/accuracy"] == {STEPS: 0.5} and not warned()


@pytest.mark.parametrize("every", ["auto", 4])
def test_the_run_has_the_steps_that_a_device_finished_after_the_last_event(run, warned, use_machine, every):
    cuda = use_machine(SimulatedMachine()).cuda
    monitor = trained(run, every)
    cuda.keeps_up = True
    run.finish()
    monitor.close()
    assert_has_every_loss(monitor)
    assert not warned()


def test_finishing_from_another_thread_leaves_the_device_alone_and_says_what_is_unsent(run, warned, use_machine):
    cuda = use_machine(SimulatedMachine()).cuda
    monitor = trained(run, every=4)
    cuda.keeps_up = True
    other = threading.Thread(target=run.finish)
    other.start()
    other.join()
    monitor.close()
    (warning,) = warned()
    assert f"{STEPS} records are unsent" in warning and cuda.threads == {threading.current_thread().name}


def test_steps_that_a_stuck_disk_holds_back_are_counted_and_can_be_sent_later(run, warned, monkeypatch):
    monkeypatch.setattr("deepseed_callbacks.sinks.trackers.worker._PIPELINE_WAIT_S", 0.2)
    monitor, step = start(sinks=["wandb"])
    step()
    monitor._loop.flush()
    freed, handle = threading.Event(), RecordPipeline.handle
    monkeypatch.setattr(RecordPipeline, "handle", lambda self, items: freed.wait() and handle(self, items))
    for _ in range(STEPS - 1):
        step()
    run.finish()
    freed.set()
    monitor.close()
    (warning,) = warned()
    assert f"{STEPS - 1} records are unsent" in warning and "deepseed sync" in warning
    assert main(["sync", str(monitor.log_dir), "--to", "wandb"]) == 0
    assert_has_every_loss(monitor)


def test_steps_after_the_finish_do_not_count_as_unsent(run, warned):
    monitor, step = start(sinks=["wandb"])
    step()
    run.finish()
    step()
    monitor.close()
    assert list(Offline().curves[LOSS]) == [1] and len(load_run(monitor.log_dir).scalars) == 2 and not warned()
