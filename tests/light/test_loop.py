"""Light steps in a plain loop. The reference is the same job with a fixed interval, which never takes them."""

import copy
import math
import pickle
import time
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

from deepseed_callbacks import load_run, watch
from tests.light.support import COUNTED, LIGHT, NEVER_LIGHT, assert_same, light_steps
from tests.simulated_gpu import SimulatedMachine
from tests.support import Block, assert_same_weights, collate, llama, loss_of, mlp, text, train_step, watched
from tests.test_compile import Net

ONES = torch.ones(2, 8)
TEXT = [collate(text(2, seed=seed)) for seed in range(20)]
either_way = pytest.mark.parametrize("watches", [True, False])


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def both(job):
    return job(LIGHT), job(NEVER_LIGHT)


def test_at_defaults_tiny_steps_become_light_and_then_terse_and_each_keeps_its_loss():
    model, bare = mlp(), mlp()
    optimizer = sgd(bare)
    torch.manual_seed(0)
    losses = [train_step(bare, optimizer, None, ONES).item() for _ in range(2500)]
    torch.manual_seed(0)
    run = watched(model, [ONES] * 2500, **LIGHT, total_steps=2500)
    assert_same_weights(model, bare)
    assert run.scalars["train/loss"].tolist() == pytest.approx(losses, rel=1e-6)
    assert run.scalars["progress/fraction"].tolist() == [step / 2500 for step in range(1, 2501)]
    light, terse = light_steps(run), run.scalars.index[run.scalars["time/data_ms"].isna()]
    assert (run.scalars["time/step_ms"] > 0).all()
    assert min(light) > 64 and min(terse) > 1024 and len(light) > 1500 and 2500 not in light
    assert "Steps are short" in run.meta["unavailable"]["time/backward_ms"]


@either_way
@pytest.mark.parametrize("accumulation", [1, 3])
def test_loss_and_tokens_are_those_of_ordinary_steps(lighten, watches, accumulation):
    def job(options):
        model = llama(attention_dropout=0.2)
        with watch(model, optimizer := sgd(model), **options) as monitor:
            for index, batch in enumerate(TEXT * accumulation, 1):
                loss = loss_of(model, batch)
                (loss / accumulation).backward()
                if index % accumulation == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                monitor.step(loss)
        return load_run(monitor.log_dir), model

    lighten(watches)
    (run, model), (reference, other) = both(job)
    assert light_steps(run) == [*range(3, 9), *range(10, 17), 18, 19, 20]
    assert_same(run, reference, COUNTED)
    assert_same_weights(model, other)


def test_micro_batches_that_come_unforeseen_give_one_step_no_loss_rather_than_a_wrong_one(lighten):
    def job(options):
        model = llama()
        with watch(model, optimizer := sgd(model), **options) as monitor:
            for step in range(1, 13):
                if step >= 5:
                    (loss := loss_of(model, TEXT[-step])).backward()
                    monitor.step(loss)
                train_step(model, optimizer, monitor, TEXT[step])
        return load_run(monitor.log_dir)

    lighten()
    run, reference = both(job)
    assert math.isnan(run.scalars.loc[5, "train/loss"]) and "step 5" in run.meta["unavailable"]["train/loss"]
    assert run.scalars["train/loss"].drop(5).tolist() == pytest.approx(reference.scalars["train/loss"].drop(5).tolist())
    assert_same(run, reference, ["progress/tokens"])


def test_times_leave_out_evaluation_and_are_absent_where_it_hides_the_steps_end(lighten, clock):
    lighten()
    model = nn.Sequential(Block(clock.sleep, 0.002, 0.005))
    with watch(model, optimizer := sgd(model), **LIGHT) as monitor:
        for step in range(1, 9):
            clock.sleep(0.001)
            loss = train_step(model, optimizer, monitor if step != 6 else None, ONES)
            if step in (4, 6):
                with torch.no_grad():
                    model.eval()(ONES)
                model.train()
                clock.sleep(0.5)
                monitor.step(loss) if step == 6 else monitor.log({"eval/loss": 1.0})
    scalars = load_run(monitor.log_dir).scalars
    assert scalars["time/step_ms"].drop(6).tolist() == pytest.approx([8] * 7) and math.isnan(scalars["time/step_ms"][6])
    assert scalars["time/data_ms"].drop(6).tolist() == pytest.approx([1] * 7)
    assert scalars["throughput/samples_per_s"].drop(6).tolist() == pytest.approx([250] * 7)


def test_terse_steps_have_their_time_unless_they_hold_a_pause(lighten, clock):
    lighten(watches=False)
    model = nn.Sequential(Block(clock.sleep, 0.002, 0.005))
    with watch(model, optimizer := sgd(model), **LIGHT) as monitor:
        for step in range(1, 19):
            train_step(model, optimizer, monitor, ONES)
            if step in (4, 9):
                with torch.no_grad():
                    model(ONES)
            if step in (6, 15):
                model.state_dict()
            clock.sleep(0.5 * (step in (4, 6, 9, 15)))
    scalars = load_run(monitor.log_dir).scalars
    timed = set(range(1, 19)) - {5, 7, 10, 16}
    assert scalars["time/step_ms"].dropna().to_dict() == pytest.approx(dict.fromkeys(timed, 7))
    assert scalars["time/forward_ms"].dropna().to_dict() == pytest.approx({1: 2, 2: 2, 9: 2, 17: 2})


@either_way
@pytest.mark.parametrize("as_given", [lambda loss: loss, torch.Tensor.item, lambda loss: loss.expand(3)])
def test_what_the_user_logs_lands_on_its_step(lighten, watches, as_given):
    def job(options):
        model = mlp()
        with watch(model, optimizer := sgd(model), **options) as monitor:
            for step in range(1, 21):
                loss = train_step(model, optimizer, None, ONES)
                if step % 3 == 0:
                    monitor.log({"mine/during": torch.tensor(step)})
                monitor.step(as_given(loss))
                if step % 4 == 0:
                    monitor.log({"mine/after": step})
        return load_run(monitor.log_dir)

    lighten(watches)
    assert_same(*both(job), ["train/loss", "mine/during", "mine/after"])


@either_way
@pytest.mark.parametrize("updates_first", [True, False])
def test_the_loss_scale_and_skips_are_kept(lighten, watches, updates_first):
    def job(options):
        model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=3)
        with watch(model, optimizer := sgd(model), scaler=scaler, **options) as monitor:
            for step in range(1, 21):
                loss = loss_of(model, ONES)
                scaler.scale(loss * (math.inf if step in (5, 9, 12) else 1)).backward()
                scaler.step(optimizer)
                optimizer.zero_grad()
                for end in (scaler.update, lambda loss=loss: monitor.step(loss))[:: 1 if updates_first else -1]:
                    end()
        return load_run(monitor.log_dir)

    lighten(watches)
    run, reference = both(job)
    assert_same(run, reference, ["train/loss", "train/loss_scale", "train/skipped"])
    assert run.scalars["train/skipped"].sum() == 3 and not run.alerts


@either_way
def test_every_ended_step_reaches_the_log_while_the_monitor_stays_open(lighten, watches):
    lighten(watches)
    model = mlp()
    monitor = watch(model, optimizer := sgd(model), **LIGHT)
    for _ in range(13):
        train_step(model, optimizer, monitor, ONES)
    until = time.monotonic() + 60
    while monitor._loop.cycle.delivery.outlet.unfinished and time.monotonic() < until:
        time.sleep(0.05)
    assert load_run(monitor.log_dir).scalars["train/loss"].dropna().index.tolist() == list(range(1, 14))


@either_way
def test_a_device_that_runs_behind_gives_the_same_numbers_in_few_copies(lighten, use_machine, watches):
    def job(options):
        cuda, model = use_machine(SimulatedMachine()).cuda, llama()
        model.register_forward_hook(lambda *_: cuda.stream_clock.sleep(0.004))
        with watch(model, optimizer := sgd(model), **options) as monitor:
            for step, batch in enumerate(TEXT, 1):
                cuda.stream_clock.sleep(step / 1000)
                train_step(model, optimizer, monitor, batch)
                cuda.catch_up(cuda.issued - 5)
            cuda.keeps_up = True
        assert cuda.threads == {"MainThread"}
        return load_run(monitor.log_dir), cuda.copies

    lighten(watches)
    (run, copies), (reference, usual) = both(job)
    assert_same(run, reference, [*COUNTED, "time/step_ms", "time/data_ms", "throughput/tokens_per_s"])
    assert run.scalars["time/step_ms"].tolist() == pytest.approx([4 + step for step in range(1, 21)])
    assert (copies, usual) == (7, 20)


def test_terse_steps_are_timed_on_the_devices_clock(lighten, use_machine):
    lighten(watches=False)
    cuda, model = use_machine(SimulatedMachine()).cuda, mlp()
    with watch(model, optimizer := sgd(model), **LIGHT) as monitor:
        for step in range(1, 21):
            cuda.stream_clock.sleep(step / 1000)
            train_step(model, optimizer, monitor, ONES)
            cuda.catch_up(cuda.issued - 5)
        cuda.keeps_up = True
    scalars = load_run(monitor.log_dir).scalars
    assert scalars["time/step_ms"].tolist() == pytest.approx(range(1, 21))
    assert scalars["time/data_ms"].dropna().loc[9:].index.tolist() == [9, 17]


@either_way
def test_a_loss_read_on_the_host_keeps_its_place_among_steps_that_await_the_device(lighten, use_machine, watches):
    lighten(watches)
    cuda, model, steps = use_machine(SimulatedMachine()).cuda, mlp(), []
    sink = SimpleNamespace(write=lambda record: steps.append(record.step))
    with watch(model, optimizer := sgd(model), **LIGHT | {"sinks": [sink]}) as monitor:
        for _ in range(20):
            loss = train_step(model, optimizer, None, ONES)
            cuda.catch_up()
            monitor.step(loss.item())
        cuda.keeps_up = True
    assert steps == list(range(1, 21))


def _with_a_target(model, x):
    with torch.no_grad():
        model(x)
    return loss_of(model, x)


CALLS = {
    "plain": loss_of,
    "by name": lambda model, x: model(input=x).sum(),
    "twice": lambda model, x: loss_of(model, x) + loss_of(model, x[:1]),
    "with a target": _with_a_target,
    "in eval mode": lambda model, x: loss_of(model.eval(), x),
    "by layer": lambda model, x: model[0](x).sum(),
}


@either_way
@pytest.mark.parametrize("call", CALLS)
def test_times_samples_and_logs_are_right_however_the_model_is_called(lighten, clock, watches, call):
    def job(options):
        torch.manual_seed(0)
        model = nn.Sequential(Block(clock.sleep, 0.004, 0.002))
        with watch(model, optimizer := sgd(model), **options) as monitor:
            for step in range(1, 27):
                clock.sleep(0.001)
                loss = train_step(model, optimizer, None, torch.ones(1 + step % 3, 8), CALLS[call])
                monitor.log({"mine": step})
                monitor.step(loss)
        return load_run(monitor.log_dir)

    lighten(watches)
    run, reference = (each.scalars for each in both(job))
    keys = reference.columns.intersection(["mine", "train/loss", "time/step_ms", "throughput/samples_per_s"])
    assert run["train/lr"].dropna().index.tolist() == [1, 2, 9, 17, 25] and len(keys) == 3 + (call != "by layer")
    pd.testing.assert_frame_equal(run[keys], reference[keys])
    pd.testing.assert_frame_equal(*(each.filter(like="time/").loc[[9, 17, 25]] for each in (run, reference)))


def test_after_an_evaluation_among_terse_steps_a_hang_gets_no_more_patience(lighten):
    lighten(watches=False)
    model = mlp()
    with watch(model, optimizer := sgd(model), **LIGHT) as monitor:
        for _ in range(12):
            train_step(model, optimizer, monitor, ONES)
        with torch.no_grad():
            model.eval()(ONES)
        assert monitor._loop.cycle.skim.terse and monitor._loop.cycle.pulse.phase == "unseen"


def test_light_steps_that_a_device_never_finishes_are_counted_as_dropped(lighten, use_machine, monkeypatch):
    monkeypatch.setattr("deepseed_callbacks.cycle._DEVICE_WAIT_S", 0.01)
    lighten()
    use_machine(SimulatedMachine())
    assert watched(mlp(), [ONES] * 12, **LIGHT).meta["dropped"] == {"device": 12}


@either_way
def test_copies_made_in_a_stretch_have_no_trace_of_us_and_close_leaves_no_hook(lighten, watches):
    lighten(watches)
    model = mlp()
    with watch(model, optimizer := sgd(model), **LIGHT) as monitor:
        for _ in range(12):
            train_step(model, optimizer, monitor, ONES)
        assert b"deepseed" not in pickle.dumps((model, optimizer, copy.deepcopy(model)))
    tables = [table for each in model.modules() for table in (each._forward_hooks, each._forward_pre_hooks)]
    assert not any([*tables, optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks])


@either_way
@pytest.mark.parametrize("in_place", [True, False])
def test_a_compiled_model_is_not_compiled_again(lighten, watches, in_place):
    lighten(watches)
    torch._dynamo.reset()
    counter, model = CompileCounter(), Net()
    called = model if in_place else torch.compile(model, backend=counter, fullgraph=True)
    if in_place:
        model.compile(backend=counter, fullgraph=True)
    run = watched(called, [torch.arange(6).view(2, 3)] * 20, **LIGHT)
    assert counter.frame_count == 1 and light_steps(run) and run.scalars["train/loss"].count() == 20


def test_a_fault_on_a_light_step_costs_no_step_and_ends_light_steps(lighten, warned):
    lighten()
    model = mlp()
    with watch(model, optimizer := sgd(model), **LIGHT | {"strict": False}) as monitor:
        for step in range(1, 13):
            loss = train_step(model, optimizer, None, ONES)
            monitor.step("high" if step == 5 else loss)
    run = load_run(monitor.log_dir)
    assert run.scalars.index.tolist() == list(range(1, 13)) and light_steps(run) == [3, 4, 5] and len(warned()) == 1


def test_a_stretch_ends_early_when_steps_become_long(lighten, clock, monkeypatch):
    lighten()
    monkeypatch.setattr("deepseed_callbacks.skim._LONGEST_STRETCH_S", 2.0)
    assert light_steps(watched(nn.Sequential(Block(clock.sleep, 0.8)), [ONES] * 9, **LIGHT)) == [3, 4, 5, 7, 8]
