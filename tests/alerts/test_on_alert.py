"""Alerts in real runs, and what `on_alert` does with them."""

import logging
import math
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

from deepseed_callbacks import DeepSeedCallback, Sink, TrainingStopped, load_run, watch
from tests.support import llama, mlp, text, train_step, watched

ONES = torch.ones(2, 8)


def poison(module, call):
    calls = iter(range(1, 10**6))
    module.register_forward_hook(lambda _, args, output: output * math.nan if next(calls) == call else None)


def trainer(**options):
    model = llama()
    poison(model.model.layers[1].mlp, 7)
    arguments = TrainingArguments("out", max_steps=9, save_steps=1, save_only_model=True, use_cpu=True, report_to=[])
    callback = DeepSeedCallback(log_dir="run", every=50, sinks=[], strict=True, **options)
    return Trainer(model, arguments, train_dataset=text(), callbacks=[callback])


def test_the_trainer_hides_a_nan_and_we_name_it_in_the_log(caplog):
    assert math.isfinite(trainer().train().training_loss)
    (alert,) = load_run("run").alerts
    assert (alert.kind, alert.step, alert.layer, alert.rank) == ("non_finite", 7, "model.layers.1", None)
    (logged,) = (record for record in caplog.records if record.name == "deepseed_callbacks.alerts")
    assert logged.levelno == logging.ERROR and alert.message in logged.getMessage()


def test_stop_ends_the_trainer_before_it_saves_nan_weights():
    with pytest.raises(TrainingStopped, match="step 7: first non-finite value"):
        trainer(on_alert="stop").train()
    assert sorted(path.name for path in Path("out").glob("checkpoint-*"))[-1] == "checkpoint-6"
    assert all(weight.isfinite().all() for weight in load_file("out/checkpoint-6/model.safetensors").values())
    assert load_run("run").meta["state"] == "failed"


def test_stop_raises_from_the_very_step_of_a_loop_even_when_only_its_gradient_is_bad():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    monitor = watch(model, optimizer, on_alert="stop", every=50, sinks=[], strict=True)
    for _ in range(4):
        train_step(model, optimizer, monitor, ONES)
    with pytest.raises(TrainingStopped) as stopped:
        train_step(model, optimizer, monitor, ONES, lambda model, x: (model(x) * 0).sqrt().mean())
    assert stopped.value.alert.step == 5 and load_run(monitor.log_dir).alerts == [stopped.value.alert]


def test_a_small_classifier_that_converges_raises_nothing(clock):
    torch.manual_seed(0)
    x, model = (
        torch.randn(512, 20),
        torch.nn.Sequential(torch.nn.Linear(20, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2)),
    )

    def compute(model, rows):
        return torch.nn.functional.cross_entropy(model(x[rows]), (x[rows, :3].sum(1) > 0).long())

    run = watched(model, torch.randint(512, (1500, 4)), compute, torch.optim.Adam(model.parameters()), every=64)
    assert run.scalars["train/loss"].tail(100).mean() < 0.1
    assert run.alerts == []


def test_a_warning_does_not_stop():
    model = mlp()
    model[0].register_forward_hook(lambda _, args, output: output.detach())
    run = watched(model, [ONES] * 10, on_alert="stop")
    assert [alert.kind for alert in run.alerts] == ["no_gradient"] and run.meta["state"] == "finished"


def test_a_function_gets_the_alert_on_the_training_thread_and_so_do_the_sinks():
    model, calls, sent = mlp(), [], []
    sink = type("Keeper", (Sink,), {"write": lambda self, record: sent.extend(record.alerts)})()
    poison(model[3], 2)
    run = watched(model, [ONES] * 4, sinks=[sink], on_alert=lambda alert: calls.append((alert, threading.get_ident())))
    assert calls == [(run.alerts[0], threading.get_ident())] and sent == run.alerts


def test_an_exception_from_the_users_function_propagates():
    model = mlp()
    poison(model[3], 2)
    with pytest.raises(ZeroDivisionError):
        watched(model, [ONES] * 4, strict=False, on_alert=lambda alert: 1 / 0)


def test_a_real_failed_allocation_is_out_of_memory():
    def compute(model, x):
        return model(x).sum() if x is ONES else x.new_empty(1 << 50)

    with pytest.raises(RuntimeError, match="allocate"):
        watched(mlp(), [ONES, ONES, ONES.clone()], compute, log_dir="run")
    (alert,) = load_run("run").alerts
    assert (alert.kind, alert.step) == ("out_of_memory", 3) and "at step 2 it held" in alert.message
