"""Default settings, long after a run's first steps, when DeepSeed is over its budget and samples what it can."""

import copy
import itertools
import math
import pickle

import lightning
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.data import DataLoader

from deepseed_callbacks import DeepSeedLightningCallback, TrainingStopped, load_run, watch
from deepseed_callbacks.torch_utils.devices import Machine
from tests.frameworks.test_lightning import QUIET
from tests.frameworks.test_trainer import train
from tests.probes.test_non_finite import at_step, found, spoil_gradient
from tests.simulated_gpu import SimulatedMachine
from tests.support import Block, FakeClock, assert_same_weights, llama, loss_of, mlp, train_step, watched
from tests.test_compile import Net

DEFAULTS = {"every": "auto", "strict": True, "sinks": []}
ONES = torch.ones(2, 8)
LONG_S, SHORT_S = 0.06, 0.005
UNSAMPLED, SAMPLED = 1100, 2049  # steps of a job whose steps are short


class TickingClock(FakeClock):
    """Each reading takes 30 µs, which gives DeepSeed's own work a cost that is the same on every machine."""

    def __call__(self):
        self.now += 30e-6
        return self.now


@pytest.fixture(params=["cpu", "gpu"])
def sleep(request, use_machine):
    """Lets time pass on the host, and on the simulated GPU if there is one."""
    if request.param == "cpu":
        return use_machine(Machine(TickingClock())).clock.sleep
    machine = use_machine(SimulatedMachine())
    machine.clock, machine.cuda.keeps_up = TickingClock(), True
    return lambda seconds: (machine.clock.sleep(seconds), machine.cuda.stream_clock.sleep(seconds))


on_a_cpu = pytest.mark.parametrize("sleep", ["cpu"], indirect=True)


def blocks(sleep, step_s):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(sleep, step_s / 15, 2 * step_s / 15) for _ in range(5)))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1e-4)


def nan_forward(output):
    return output * math.nan


def explode_gradient(output):
    output.register_hook(lambda gradient: gradient * 1e5)


def run_with_fault(model, fault, step, steps=None, **options):
    """Train with ``fault`` applied inside layer 3 at one step."""
    batches, now = at_step(step, steps or step + 2)
    model[3].linear.register_forward_hook(lambda _, args, output: fault(output) if now() else None)
    return watched(model, batches, optimizer=sgd(model), **DEFAULTS | options)


@pytest.mark.parametrize(("step_s", "step"), [(LONG_S, 150), (0.021, UNSAMPLED), (SHORT_S, 1000)])
@pytest.mark.parametrize(
    ("fault", "kind"),
    [(nan_forward, "non_finite"), (spoil_gradient, "non_finite"), (explode_gradient, "gradient_explosion")],
)
def test_a_fault_has_its_step_and_layer_unless_steps_are_short_and_the_run_is_long(sleep, step_s, step, fault, kind):
    run = run_with_fault(blocks(sleep, step_s), fault, step)
    assert found(run)[0] == (kind, step, "3") and step not in run.layers("grad_norm").index


@pytest.mark.parametrize("step_s", [LONG_S, SHORT_S])
def test_every_step_has_its_loss_rate_time_and_samples_and_training_is_unchanged(sleep, step_s):
    model, bare = blocks(sleep, step_s), blocks(lambda _: None, 0)
    optimizer = sgd(bare)
    losses = [train_step(bare, optimizer, None, ONES).item() for _ in range(UNSAMPLED)]
    run = watched(model, [ONES] * UNSAMPLED, optimizer=sgd(model), **DEFAULTS)
    assert_same_weights(model, bare)
    scalars = run.scalars
    assert scalars["train/loss"].tolist() == losses and (scalars["train/lr"] == 1e-4).all()
    assert scalars[["time/step_ms", "time/data_ms", "throughput/samples_per_s"]].notna().all(axis=None)
    assert scalars["time/step_ms"].median() == pytest.approx(step_s * 1000, abs=2)
    assert scalars["time/backward_ms"].isna().any() == (step_s == SHORT_S) and not run.alerts
    assert ("Steps are short" in run.meta["unavailable"].get("time/backward_ms", "")) == (step_s == SHORT_S)


@pytest.mark.parametrize("sleep", ["gpu"], indirect=True)
def test_the_allocator_is_sampled_and_is_read_on_the_last_step(sleep):
    run = watched(blocks(sleep, LONG_S), [ONES] * 150, **DEFAULTS, total_steps=150)
    read = run.scalars["memory/allocated_bytes"].dropna().index
    assert len(run.layers("grad_norm")) < len(read) < 100 and read[-1] == 150


@pytest.mark.parametrize(("fault", "step"), [(nan_forward, UNSAMPLED), (spoil_gradient, UNSAMPLED + 1)])
def test_on_a_step_that_is_not_watched_the_alert_says_how_to_get_the_layer(sleep, fault, step):
    run = run_with_fault(blocks(sleep, SHORT_S), fault, UNSAMPLED)
    # With a short interval the next step may be watched, but it cannot tell where the NaN began either.
    assert found(run) == [("non_finite", step, None)] and "every=1000" in run.alerts[0].hint


@on_a_cpu
def test_a_sampled_step_is_watched(sleep):
    assert found(run_with_fault(blocks(sleep, SHORT_S), nan_forward, SAMPLED)) == [("non_finite", SAMPLED, "3")]


@on_a_cpu
def test_the_first_layer_takes_no_blame_for_a_backward_that_was_not_watched(sleep):
    run = run_with_fault(blocks(sleep, SHORT_S), spoil_gradient, SAMPLED - 1)
    assert found(run) == [("non_finite", SAMPLED, None)] and "weights were already not finite" in run.alerts[0].message


@on_a_cpu
def test_stop_acts_at_the_very_step_of_a_bad_gradient(sleep):
    with pytest.raises(TrainingStopped, match=f"step {UNSAMPLED}: first non-finite gradient in 3"):
        run_with_fault(blocks(sleep, SHORT_S), spoil_gradient, UNSAMPLED, on_alert="stop")


@on_a_cpu
def test_a_job_that_gives_no_loss_is_watched_on_every_step(sleep):
    model, (batches, now) = blocks(sleep, SHORT_S), at_step(UNSAMPLED, UNSAMPLED)
    model[3].register_forward_hook(lambda _, args, output: nan_forward(output) if now() else None)
    with watch(model, optimizer := sgd(model), **DEFAULTS) as monitor:
        for batch in batches:
            train_step(model, optimizer, None, batch)
            monitor.step()
    assert found(load_run(monitor.log_dir)) == [("non_finite", UNSAMPLED, "3")]


@on_a_cpu
def test_every_step_is_watched_again_once_steps_have_become_long(sleep):
    model, steps = blocks(sleep, SHORT_S), itertools.count(1)
    model.register_forward_hook(lambda *_: sleep(0.03 * (next(steps) > UNSAMPLED)))
    assert ("non_finite", 1200, "3") in found(run_with_fault(model, spoil_gradient, 1200))


@on_a_cpu
def test_the_loss_scale_and_skipped_updates_are_on_every_step(sleep):
    model, scaler = blocks(sleep, SHORT_S), torch.amp.GradScaler("cpu", init_scale=64.0)
    with watch(model, optimizer := sgd(model), scaler=scaler, **DEFAULTS) as monitor:
        for step in range(1, UNSAMPLED + 2):
            loss = loss_of(model, ONES)
            scaler.scale(loss * (math.inf if step == UNSAMPLED else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            monitor.step(loss)
    run = load_run(monitor.log_dir)
    assert run.scalars["train/loss_scale"].tolist() == [64] * UNSAMPLED + [32] and not run.alerts
    assert run.scalars["train/skipped"].tolist() == [0] * (UNSAMPLED - 1) + [1, 0]
    assert run.scalars["train/lr"].notna().all()


@on_a_cpu
def test_evaluation_is_never_counted_as_a_steps_time_and_a_backward_never_as_evaluation(sleep):
    model = blocks(sleep, SHORT_S)

    def evaluate():
        with torch.no_grad():
            model.eval()(ONES)
        model.train()
        sleep(0.5)
        monitor.log({"eval/loss": 1.0})

    with watch(model, optimizer := sgd(model), **DEFAULTS) as monitor:
        for step in range(1, UNSAMPLED + 5):
            (loss := loss_of(model, ONES)).backward()
            if step == UNSAMPLED + 2:
                evaluate()
            optimizer.step()
            monitor.step(loss)
            if step == UNSAMPLED - 1:
                evaluate()
    times = load_run(monitor.log_dir).scalars["time/step_ms"].loc[UNSAMPLED - 2 :]
    assert math.isnan(times[UNSAMPLED + 2]) and times.drop(UNSAMPLED + 2).between(5, 7).all()


@on_a_cpu
def test_a_copy_of_the_weights_after_the_update_costs_no_step_its_time(sleep):
    model = blocks(sleep, SHORT_S)
    with watch(model, optimizer := sgd(model), **DEFAULTS) as monitor:
        for _ in range(UNSAMPLED):
            loss = train_step(model, optimizer, None, ONES)
            model.state_dict()
            monitor.step(loss)
    assert load_run(monitor.log_dir).scalars["time/step_ms"].loc[UNSAMPLED - 20 :].between(5, 7).all()


@on_a_cpu
def test_a_retry_after_a_backward_that_raised_gives_no_wrong_throughput(sleep):
    model = blocks(sleep, SHORT_S)
    with watch(model, optimizer := sgd(model), **DEFAULTS) as monitor:
        for step in range(1, UNSAMPLED + 2):
            if step == UNSAMPLED:
                output = model(torch.ones(64, 8))
                output.register_hook(lambda _: 1 / 0)
                with pytest.raises(ZeroDivisionError):
                    output.sum().backward()
            train_step(model, optimizer, monitor, ONES)
    rates = load_run(monitor.log_dir).scalars["throughput/samples_per_s"]
    assert rates.index[rates.isna()].tolist() == [UNSAMPLED]


@on_a_cpu
def test_a_frozen_layer_is_not_summed_on_a_step_that_is_not_watched(sleep):
    model = blocks(sleep, SHORT_S)
    model.forward = lambda x: model[1:](torch.no_grad()(model[0])(x))
    with watch(model, optimizer := sgd(model[1:]), **DEFAULTS) as monitor:
        for _ in range(UNSAMPLED):
            train_step(model, optimizer, monitor, ONES)
        with torch.profiler.profile() as profile:
            model(ONES)
    assert not any(event.name == "aten::sum" for event in profile.events())


@on_a_cpu
def test_copies_have_no_trace_of_us_and_close_leaves_no_hook(sleep):
    model = mlp()
    with watch(model, optimizer := sgd(model), **DEFAULTS) as monitor:
        for _ in range(UNSAMPLED):
            sleep(SHORT_S)
            train_step(model, optimizer, monitor, ONES)
        assert not model[0]._forward_hooks
        assert b"deepseed" not in pickle.dumps((model, optimizer, copy.deepcopy(model)))
    tables = [table for each in model.modules() for table in (each._forward_hooks, each._forward_pre_hooks)]
    assert not any([*tables, optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks])
    assert not any(vars(table) for table in tables)


@on_a_cpu
@pytest.mark.parametrize("in_place", [True, False])
def test_a_compiled_model_is_not_compiled_again(sleep, in_place):
    torch._dynamo.reset()
    counter, model = CompileCounter(), Net()
    called = model if in_place else torch.compile(model, backend=counter, fullgraph=True)
    if in_place:
        model.compile(backend=counter, fullgraph=True)
    run = watched(called, [torch.arange(6).view(2, 3)] * UNSAMPLED, **DEFAULTS)
    assert counter.frame_count == 1 and run.scalars["train/loss"].count() == UNSAMPLED
    assert run.scalars["time/backward_ms"].isna().any()


@on_a_cpu
def test_the_trainer_names_a_late_nan_in_backward_and_ends_on_a_deep_step(sleep):
    model, steps = llama(), itertools.count(1)

    model.register_forward_hook(lambda *_: sleep(LONG_S))
    model.model.layers[1].mlp.register_forward_hook(
        lambda _, args, output: spoil_gradient(output) if next(steps) == 100 else None
    )
    _, run = train(model, DEFAULTS, max_steps=102, logging_strategy="no")
    assert found(run) == [("non_finite", 100, "model.layers.1")] and run.scalars["train/lr"].count() == 102
    assert run.layers("forward_ms").index[-1] == 102 and 100 not in run.layers("forward_ms").index


@on_a_cpu
def test_lightning_names_a_late_nan_in_backward_and_ends_on_a_deep_step(sleep):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.blocks = blocks(sleep, LONG_S)
            self.blocks[3].linear.register_forward_hook(
                lambda _, args, output: spoil_gradient(output) if self.global_step == 99 else None
            )

        def training_step(self, batch, index):
            return self.blocks(batch).square().mean()

        def configure_optimizers(self):
            return sgd(self)

    callback = DeepSeedLightningCallback(**DEFAULTS)
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[callback], max_epochs=1, **QUIET)
    trainer.fit(Module(), DataLoader(torch.ones(204, 8), 2))
    run = load_run(callback.log_dir)
    assert found(run) == [("non_finite", 100, "blocks.3")] and run.scalars["train/lr"].count() == 102
    assert run.layers("forward_ms").index[-1] == 102 and 100 not in run.layers("forward_ms").index
