"""Which backwards of a plain loop give the gradient that is reported."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

from deepseed_callbacks import load_run, watch
from tests.support import EXACT, gradient_norms, mlp, row, train_step

ONES, LAYERS = torch.ones(2, 8), ["0", "3", "5"]


def _watch(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return optimizer, watch(model, optimizer, **EXACT | options)


def _another_model(model):
    mlp(1)(ONES).sum().backward()


def _autograd_grad(model):
    torch.autograd.grad(model(ONES).sum(), list(model.parameters()))


def _for_the_input_alone(model):
    x = ONES.clone().requires_grad_()
    model(x).sum().backward(inputs=[x])


def _one_that_raises(model):
    output = model(ONES)
    output.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        output.sum().backward()


@pytest.mark.parametrize("later", [_another_model, _autograd_grad, _for_the_input_alone, _one_that_raises])
def test_a_backward_that_adds_nothing_does_not_bring_in_the_clipped_gradient(later):
    model = mlp()
    optimizer, monitor = _watch(model)
    with monitor:
        model(ONES).sum().backward()
        expected = gradient_norms(model, LAYERS)
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        later(model)
        optimizer.step()
        monitor.step()
    assert row(load_run(monitor.log_dir), "grad_norm", 1) == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_penalty_on_one_weight_is_included_on_every_step(set_to_none, create_graph):
    model, expected = mlp(), []
    optimizer, monitor = _watch(model)
    with monitor:
        for _ in range(3):
            model(ONES).sum().backward()
            for _ in range(4):
                model[3].weight.square().sum().backward(create_graph=create_graph)
            expected.append(pytest.approx(gradient_norms(model, LAYERS), rel=1e-5))
            optimizer.step()
            optimizer.zero_grad(set_to_none=set_to_none)
            monitor.step()
    run = load_run(monitor.log_dir)
    assert [row(run, "grad_norm", step) for step in (1, 2, 3)] == expected


def _on_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


@pytest.mark.parametrize("direct", [False, True])
def test_backwards_on_other_threads_are_included(direct):
    model = mlp()
    optimizer, monitor = _watch(model)
    with monitor:
        _on_a_thread(lambda: (model.forward if direct else model)(ONES).sum().backward())
        _on_a_thread(model[3].weight.square().sum().backward)
        optimizer.step()
        monitor.step()
    assert row(load_run(monitor.log_dir), "grad_norm", 1) == pytest.approx(gradient_norms(model, LAYERS), rel=1e-5)


def test_another_jobs_backward_that_spans_our_clipping_is_left_out():
    model, began, clipped, theirs = mlp(), threading.Event(), threading.Event(), mlp(1)(ONES).sum()

    @theirs.register_hook
    def wait(gradient):
        began.set()
        clipped.wait(30)

    optimizer, monitor = _watch(model)
    with monitor, ThreadPoolExecutor(1) as pool:
        other = pool.submit(theirs.backward)
        began.wait(30)
        model(ONES).sum().backward()
        expected = gradient_norms(model, LAYERS)
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        clipped.set()
        other.result()
        optimizer.step()
        monitor.step()
    assert row(load_run(monitor.log_dir), "grad_norm", 1) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_gradients_that_are_used_up_inside_backward_are_absent_and_never_zero(set_to_none):
    model = mlp()
    optimizers = {each: torch.optim.SGD([each], lr=0.1) for each in model.parameters()}
    for each in optimizers:
        each.register_post_accumulate_grad_hook(lambda p: optimizers[p].step() or optimizers[p].zero_grad(set_to_none))
    with watch(model, list(optimizers.values()), **EXACT) as monitor:
        for _ in range(12):
            model(ONES).sum().backward()
            monitor.step()
    run = load_run(monitor.log_dir)
    assert run.layers("grad_norm").empty and "inside backward" in run.meta["unavailable"]["grad_norm"]
    assert list(row(run, "update_ratio", 12)) == LAYERS and not run.alerts


def test_gradients_that_are_replaced_in_inference_mode_fail_no_probe():
    model = mlp()
    optimizer, monitor = _watch(model)
    with monitor:
        model(ONES).sum().backward()
        expected = gradient_norms(model, LAYERS)
        with torch.inference_mode():
            model[0].weight.grad = model[0].weight.grad / 2
        _another_model(model)
        optimizer.step()
        monitor.step()
    assert row(load_run(monitor.log_dir), "grad_norm", 1) == pytest.approx(expected, rel=1e-5)


def _parameter_hooks(model):
    return sum(len(each._post_accumulate_grad_hooks or ()) for each in model.parameters())


def test_parameters_are_hooked_on_deep_steps_only_and_autograd_is_never_patched():
    model, hooks = mlp(), []
    optimizer, monitor = _watch(model, every=3)
    with monitor:
        for _ in range(6):
            hooks.append(_parameter_hooks(model))
            assert torch.autograd._engine_run_backward is torch.autograd.graph._engine_run_backward
            train_step(model, optimizer, monitor, ONES)
    assert hooks == [6, 0, 0, 6, 0, 0] and _parameter_hooks(model) == 0


def test_two_monitors_whose_deep_steps_overlap_each_get_their_own_gradient_and_leave_nothing_behind():
    models = mlp(0), mlp(1)
    jobs = [(model, *_watch(model, every=2, log_dir=f"run{index}")) for index, model in enumerate(models)]
    expected = {}
    for step in range(1, 11, 2):
        for model, optimizer, monitor in jobs:
            model(ONES).sum().backward()
            expected[monitor, step] = gradient_norms(model, LAYERS)
            optimizer.step()
            monitor.step()
            train_step(model, optimizer, monitor, ONES)
    for _, _, monitor in jobs:
        monitor.close()
    assert list(map(_parameter_hooks, models)) == [0, 0]
    for (monitor, step), norms in expected.items():
        assert row(load_run(monitor.log_dir), "grad_norm", step) == pytest.approx(norms, rel=1e-5)


def _compiled_steps(monitored):
    torch._dynamo.reset()
    model, counter = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)), CompileCounter()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    monitor = watch(model, optimizer, **EXACT | {"every": 2}) if monitored else None

    @torch.compile(backend=counter)
    def forward_and_backward():
        loss = model(ONES).square().mean()
        loss.backward()
        return loss.detach() + 0

    for step in range(5):
        optimizer.zero_grad()
        with torch.compiler.set_stance("fail_on_recompile" if step > 2 else "default"):
            loss = forward_and_backward()
        optimizer.step()
        if monitor:
            monitor.step(loss)
    if monitor:
        monitor.close()
        found = row(load_run(monitor.log_dir), "grad_norm", 5)
        assert found == pytest.approx(gradient_norms(model, ["0", "1"]), rel=1e-5)
    return counter.frame_count, counter.op_count


def test_a_backward_inside_a_compiled_function_adds_no_graph_and_gives_its_gradient():
    assert _compiled_steps(monitored=True) == _compiled_steps(monitored=False)


@pytest.mark.parametrize("steps_before", [0, 1, 2])
def test_after_parameters_are_swapped_the_users_hooks_still_run_and_gradients_are_read(steps_before, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    model, calls = mlp(), []
    optimizer, monitor = _watch(model, every=2)
    with monitor:
        for _ in range(steps_before):
            train_step(model, optimizer, monitor, ONES)
        model.load_state_dict(mlp(1).state_dict())
        model[0].weight.register_post_accumulate_grad_hook(calls.append)
        for _ in range(5 - steps_before):
            train_step(model, optimizer, monitor, ONES)
    assert len(calls) == 5 - steps_before and load_run(monitor.log_dir).layers("grad_norm").index.tolist() == [1, 3, 5]
    assert model[3].weight._post_accumulate_grad_hooks is None


def test_compiled_autograd_is_not_compiled_again_and_the_missing_norms_have_a_reason():
    def train(monitored):
        torch._dynamo.reset()
        model, counter = mlp(), CompileCounter()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        monitor = watch(model, optimizer, **EXACT | {"every": 2}) if monitored else None
        with torch._dynamo.config.patch(compiled_autograd=True):

            @torch.compile(backend=counter)
            def forward_and_backward():
                model(ONES).square().mean().backward()

            for _ in range(5):
                forward_and_backward()
                optimizer.step()
                optimizer.zero_grad()
                if monitor:
                    monitor.step()
        if monitor:
            monitor.close()
            assert "compiled autograd" in load_run(monitor.log_dir).meta["unavailable"]["grad_norm"]
        return counter.frame_count

    assert train(monitored=True) == train(monitored=False)
