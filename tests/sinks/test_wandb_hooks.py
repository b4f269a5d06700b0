"""DeepSeed's hooks in W&B and in `atexit` are removed when the monitor closes, and removing them loses no row."""

import atexit
from types import SimpleNamespace

import pytest
import wandb

from deepseed_callbacks.sinks.trackers.wandb import WandbSink
from tests.sinks.jobs import expected, ours, plain_loop, start
from tests.sinks.wandb_files import Offline
from tests.support import until

LOSS = "deepseed_train/loss"


@pytest.fixture(autouse=True)
def _a_fresh_wandb(wandb_home, no_charts):
    wandb.teardown()  # it reads its settings once
    yield
    wandb.finish()
    wandb.teardown()


@pytest.fixture
def exit_handlers(monkeypatch):
    """DeepSeed's exit handlers that are registered now. `atexit` cannot list them, so its calls are recorded."""
    handlers = []
    recorder = SimpleNamespace(
        register=lambda handler: handlers.append(atexit.register(handler)),
        unregister=lambda handler: (handlers.remove(handler), atexit.unregister(handler)),
    )
    monkeypatch.setattr("deepseed_callbacks.sinks.trackers.wandb.hooks.atexit", recorder)
    return handlers


def test_closing_with_no_row_queued_leaves_the_users_run_as_it_was(exit_handlers):
    run = wandb.init()
    before = list(run._teardown_hooks)
    monitor, step = start()
    step()
    assert len(run._teardown_hooks) == len(before) + 1 and len(exit_handlers) == 2
    monitor.close()
    assert run._teardown_hooks == before and exit_handlers == []
    run.finish()
    assert ours(Offline().curves) == expected(monitor.log_dir)


def test_only_the_finish_hook_outlasts_the_close_and_only_until_the_queued_rows_are_committed(exit_handlers):
    run = wandb.init()
    before = list(run._teardown_hooks)
    monitor = plain_loop()
    assert len(run._teardown_hooks) == len(before) + 1 and len(exit_handlers) == 1
    run.log({"final": 1}, step=0)  # W&B would drop this if the close had committed the rows
    run.finish()
    saved = Offline()
    assert exit_handlers == [] and saved.points("final") == [(0, 1)] and ours(saved.curves) == expected(monitor.log_dir)


def test_a_late_evaluation_installs_the_hook_again_for_its_row(exit_handlers, warned):
    run = wandb.init()
    monitor = plain_loop(1)
    assert exit_handlers == []
    monitor.log({"eval/accuracy": 0.5})
    assert len(exit_handlers) == 1
    run.finish()
    assert Offline().curves["deepseed_eval/accuracy"] == {1: 0.5} and exit_handlers == [] and not warned()


def test_a_late_evaluation_after_an_unobserved_finish_is_reported_as_unsent(exit_handlers, warned):
    run = wandb.init()
    monitor = plain_loop(1)
    run.finish()
    monitor.log({"eval/accuracy": 0.5})
    (warning,) = warned()
    assert "1 records are unsent" in warning and exit_handlers == [] and run._teardown_hooks == []


def test_closing_one_of_two_monitors_leaves_the_others_hooks(exit_handlers):
    run = wandb.init()
    before = list(run._teardown_hooks)
    first, _ = start(log_dir="first")
    second, step = start(log_dir="second")
    first.close()
    assert len(run._teardown_hooks) == len(before) + 1 and len(exit_handlers) == 2
    for _ in range(3):
        step()
    run.finish()
    second.close()
    assert ours(Offline().curves) == expected("second") and exit_handlers == []


def test_a_hook_that_removes_itself_during_finish_does_not_skip_the_next_monitors(exit_handlers):
    run = wandb.init()
    monitors = []
    for name, start_step in (("first", 0), ("second", 10)):
        monitor, step = start(log_dir=name, start_step=start_step)
        monitors.append(monitor)
        step()
        step()
    run.finish()
    for monitor in monitors:
        monitor.close()
    assert sorted(Offline().curves[LOSS]) == [1, 2, 11, 12] and exit_handlers == []


def test_our_own_run_leaves_no_exit_handler_after_the_close_or_a_late_evaluation(exit_handlers):
    monitor, step = start(sinks=["wandb"])
    step()
    until(lambda: exit_handlers)
    monitor.close()
    assert exit_handlers == []
    monitor.log({"eval/accuracy": 0.5})
    assert exit_handlers == [] and Offline().curves["deepseed_eval/accuracy"] == {1: 0.5}


def test_the_hooks_are_removed_even_if_the_upload_never_worked(exit_handlers, monkeypatch, no_pauses, warned):
    monkeypatch.setattr(WandbSink, "open", lambda *_: 1 / 0)
    run = wandb.init()
    before = list(run._teardown_hooks)
    plain_loop(strict=False)
    assert "records are unsent" in warned()[-1] and run._teardown_hooks == before and exit_handlers == []
