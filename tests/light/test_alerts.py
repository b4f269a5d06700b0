import math
import weakref

import pytest
import torch
from torch import nn

from deepseed_callbacks import TrainingStopped, load_run, watch
from deepseed_callbacks.governor import Governor
from deepseed_callbacks.probes.kernel import Memory
from tests.light.support import LIGHT, found, light_steps
from tests.probes.test_finite import at_step, spoil_gradient
from tests.simulated_gpu import SimulatedMachine
from tests.support import Block, collate, llama, loss_of, mlp, text, train_step, watched

ONES = torch.ones(2, 8)


def spoil(module, now):
    module.register_forward_hook(lambda _, args, output: output * math.nan if now() else None)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_nan_in_forward_is_named_on_a_light_step(lighten, use_machine, on_gpu):
    lighten()
    if on_gpu:
        use_machine(SimulatedMachine()).cuda.keeps_up = True
    model, (batches, now) = llama(num_hidden_layers=3), at_step(12, 14, collate(text(2)))
    spoil(model.model.layers[1].mlp, now)
    run = watched(model, batches, **LIGHT)
    assert found(run) == [("non_finite", 12, "model.layers.1")] and 12 in light_steps(run)
    assert "first non-finite value in the output of" in run.alerts[0].message


def test_on_a_gpu_the_first_layer_takes_no_blame_for_an_unseen_backward(lighten, use_machine):
    lighten()
    use_machine(SimulatedMachine()).cuda.keeps_up = True
    model, (batches, now) = mlp(), at_step(11, 14)
    model[3].register_forward_hook(lambda _, args, output: spoil_gradient(output) if now() else None)
    run = watched(model, batches, **LIGHT)
    assert found(run) == [("non_finite", 12, None)] and "or the gradients of step 11" in run.alerts[0].message


def test_a_parameter_that_masks_takes_no_blame(lighten):
    lighten()
    model, (batches, now) = mlp(), at_step(12, 14)
    model[-1].mask = nn.Parameter(torch.tensor([0, -math.inf]))
    model[-1].register_forward_hook(lambda layer, args, output: output + layer.mask.exp().sum())
    spoil(model[0], now)
    assert found(watched(model, batches, **LIGHT)) == [("non_finite", 12, "0")]


def test_a_job_that_gives_no_loss_takes_no_light_step(lighten):
    lighten()
    model, (batches, now) = mlp(), at_step(12, 14)
    spoil(model[3], now)
    with watch(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.01), **LIGHT) as monitor:
        for batch in batches:
            train_step(model, optimizer, None, batch)
            monitor.step()
    assert found(load_run(monitor.log_dir)) == [("non_finite", 12, "3")]


@pytest.mark.parametrize("watches", [True, False])
def test_running_out_of_memory_in_a_forward_is_named_although_the_loop_goes_on(lighten, watches):
    lighten(watches)
    model = mlp()
    with watch(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.01), **LIGHT) as monitor:
        for step in range(1, 15):
            if step == 12:
                with model[3].register_forward_hook(lambda *_: torch.empty(1 << 50)), pytest.raises(RuntimeError):
                    model(torch.ones(64, 8))
            train_step(model, optimizer, monitor, ONES)
    assert found(load_run(monitor.log_dir)) == [("out_of_memory", 12, None)]


def test_a_nan_from_an_unseen_backward_is_not_blamed_on_the_first_layers_forward(lighten):
    lighten()
    model, (batches, now) = mlp(), at_step(11, 14)
    model[3].register_forward_hook(lambda _, args, output: spoil_gradient(output) if now() else None)
    run = watched(model, batches, **LIGHT)
    assert found(run) == [("non_finite", 12, "3")]
    assert run.alerts[0].message == "step 12: the weights of 3 are not finite, most likely from a gradient at step 11"


def test_where_clipping_has_spread_a_bad_gradient_no_layer_is_blamed(lighten):
    lighten()
    model, (batches, now) = mlp(), at_step(11, 14)
    model[3].register_forward_hook(lambda _, args, output: spoil_gradient(output) if now() else None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    optimizer.register_step_pre_hook(lambda *_: [nn.utils.clip_grad_norm_(model.parameters(), 1.0), None][1])
    run = watched(model, batches, optimizer=optimizer, **LIGHT)
    assert found(run) == [("non_finite", 12, None)]
    assert run.alerts[0].message == "step 12: the weights are not finite, most likely from a gradient at step 11"


def test_a_nan_in_the_loss_alone_is_said_to_be(lighten):
    lighten()
    batches, now = at_step(12, 12)
    run = watched(mlp(), batches, lambda model, x: loss_of(model, x) * (math.nan if now() else 1), **LIGHT)
    assert found(run) == [("non_finite", 12, None)] and "the model's output is finite" in run.alerts[0].message


def test_masked_logits_take_no_blame(lighten):
    lighten()
    model, (batches, now) = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)), at_step(12, 12)
    model[1].register_forward_hook(lambda _, args, output: output.masked_fill(torch.arange(4) == 0, -math.inf))
    compute = lambda model, x: -model(x).log_softmax(-1)[:, 1].mean() * (math.nan if now() else 1)  # noqa: E731
    assert found(watched(model, batches, compute, **LIGHT)) == [("non_finite", 12, None)]


def test_without_the_watch_the_step_is_exact_and_the_hint_says_how_to_get_the_layer(lighten):
    lighten(watches=False)
    model, (batches, now) = mlp(), at_step(12, 20)
    spoil(model[3], now)
    run = watched(model, batches, **LIGHT)
    assert found(run) == [("non_finite", 12, None)] and "every=1000" in run.alerts[0].hint


def test_the_watch_is_back_on_the_steps_that_are_not_light(lighten):
    lighten(watches=False)
    model, (batches, now) = mlp(), at_step(25, 25)
    spoil(model[3], now)
    assert found(watched(model, batches, **LIGHT)) == [("non_finite", 25, "3")]


@pytest.mark.parametrize("watches", [True, False])
def test_stop_acts_at_the_very_step_of_a_bad_gradient(lighten, watches):
    lighten(watches)
    model, (batches, now) = mlp(), at_step(12, 20)
    model[3].register_forward_hook(lambda _, args, output: spoil_gradient(output) if now() else None)
    with pytest.raises(TrainingStopped, match="step 12"):
        watched(model, batches, **LIGHT, on_alert="stop")
    assert len(list(batches)) == 8


def test_outputs_are_let_go_before_backward(lighten):
    lighten()
    model, outputs, alive = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)), [], []
    model[0].register_forward_hook(lambda _, args, output: outputs.append(weakref.ref(output.untyped_storage())))

    def compute(model, x):
        loss = loss_of(model, x)
        alive.append(outputs[-1]() is not None)
        return loss

    watched(model, [ONES] * 8, compute, **LIGHT)
    assert alive[2:] == [False] * 6


@pytest.mark.parametrize("watches", [True, False])
def test_a_loss_spike_has_its_step(lighten, clock, watches):
    lighten(watches)
    batches, now = at_step(28, 30)
    run = watched(nn.Sequential(Block()), batches, lambda model, x: loss_of(model, x) + 50 * now(), **LIGHT)
    assert found(run) == [("loss_spike", 28, None)] and 28 in light_steps(run)


def test_a_slow_loader_is_seen_on_light_steps(lighten, clock):
    lighten()
    batches = (clock.sleep(0.03) or ONES for _ in range(15))
    assert found(watched(nn.Sequential(Block(clock.sleep, 0.01)), batches, **LIGHT)) == [("data_bottleneck", 12, None)]


def test_a_suspect_parameter_is_followed_on_every_step_until_it_is_named(lighten, clock):
    lighten()
    model, step = nn.Sequential(Block(), Block()), [0]
    model[0].register_forward_hook(lambda _, args, output: output.detach() if step[0] > 10 else None)
    run = watched(model, (ONES for step[0] in range(1, 31)), **LIGHT)
    assert found(run) == [("no_gradient", 26, "0")] and light_steps(run)[-5:] == [16, 27, 28, 29, 30]


@pytest.mark.parametrize(("growth", "ordinary"), [(0, [129, 257]), (1e6, [129, 135, 141])])
def test_growing_memory_is_read_often_enough_to_name_a_leak_soon(lighten, clock, monkeypatch, growth, ordinary):
    lighten()
    step = [0]
    monkeypatch.setattr(Governor, "is_deep", lambda self, index: index < 2)
    monkeypatch.setattr(Governor, "light_steps", lambda self, index: -index % 128 if index > 8 else 0)
    monkeypatch.setattr(Memory, "read", lambda self: (1e9 + growth * max(step[0] - 100, 0), 0))
    run = watched(nn.Sequential(Block(clock.sleep, 0.045)), (ONES for step[0] in range(1, 261)), **LIGHT)
    assert run.scalars["train/lr"].dropna().loc[20:].index.tolist()[:3] == ordinary
    assert [(alert.kind, alert.step) for alert in run.alerts] == ([("memory_leak", 171)] if growth else [])
