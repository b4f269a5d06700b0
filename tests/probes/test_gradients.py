import math
import weakref

import pytest
import torch
from torch import nn

from deepseed_callbacks import load_run, watch
from tests.support import EXACT, collate, gradient_norms, llama, mlp, norms_by_layer, row, text, train_step, watched

LAYERS = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]


@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("scaled", [False, True])
def test_grad_norm_is_accumulated_unscaled_and_taken_before_clipping(scaled, reentrant):
    batches = [collate(text(2, seed=seed)) for seed in range(3)]
    reference = llama(tie_word_embeddings=True)
    for batch in batches:
        (reference(**batch).loss / 3).backward()
    expected = gradient_norms(reference, LAYERS)

    model, scaler = llama(tie_word_embeddings=True), torch.amp.GradScaler("cpu", init_scale=1024, enabled=scaled)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    optimizer = torch.optim.AdamW(model.parameters())
    with watch(model, optimizer, scaler=scaler, **EXACT) as monitor:
        for batch in batches:
            loss = model(**batch).loss
            scaler.scale(loss / 3).backward()
            if batch is batches[-1]:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                scaler.step(optimizer)
                scaler.update()
            monitor.step(loss)
    run = load_run(monitor.log_dir)
    assert "lm_head" not in expected  # tied, so it belongs to the embedding
    assert row(run, "grad_norm", 1) == pytest.approx(expected, rel=1e-5)
    assert run.scalars.loc[1, "train/grad_norm"] == pytest.approx(math.hypot(*expected.values()), rel=1e-5)


def _after_backward(model, batch, compute):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with watch(model, optimizer, **EXACT) as monitor:
        compute(model, batch).backward()
        optimizer.step()
        monitor.step()
    return load_run(monitor.log_dir)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_large_layer_keeps_five_digits_in_any_dtype(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3001, 2003).to(dtype))
    run = _after_backward(model, None, lambda model, _: (model[0].weight * (200 + torch.rand(3001)).to(dtype)).sum())
    assert row(run, "grad_norm", 1) == pytest.approx(gradient_norms(model, ["0"]), rel=1e-5)


def test_sparse_complex_and_channels_last_gradients():
    model = nn.ModuleDict(
        {
            "sparse": nn.Embedding(10, 4, sparse=True),
            "complex": nn.Linear(2, 2, dtype=torch.complex64),
            "conv": nn.Conv2d(64, 64, 3).to(memory_format=torch.channels_last),
        }
    )

    def compute(model, _):
        parts = (
            model.sparse(torch.tensor([1, 1, 2])),
            model.complex(torch.ones(2) * 1j),
            model.conv(torch.rand(1, 64, 4, 4)),
        )
        return sum(part.abs().sum() for part in parts)

    run = _after_backward(model, None, compute)
    expected = norms_by_layer(((name, p.grad.to_dense().abs()) for name, p in model.named_parameters()), list(model))
    assert row(run, "grad_norm", 1) == pytest.approx(expected, rel=1e-5)


def test_a_backward_that_bypasses_the_output_is_included():
    def compute(model, x):
        model(x).sum().backward()
        return model[0].weight.square().sum()

    model = mlp()
    run = _after_backward(model, torch.ones(2, 8), compute)
    assert row(run, "grad_norm", 1) == pytest.approx(gradient_norms(model, ["0", "3", "5"]), rel=1e-5)


def test_each_of_two_optimizers_reports_the_gradient_that_it_used():
    torch.manual_seed(0)
    gan = nn.ModuleDict({"g": nn.Linear(4, 4), "d": nn.Linear(4, 1)})
    for_g, for_d = (torch.optim.SGD(gan[name].parameters(), lr=0.1) for name in "gd")
    with watch(gan, [for_g, for_d], **EXACT) as monitor:
        gan.d(torch.ones(2, 4)).sum().backward()
        expected = gradient_norms(gan, "gd")
        for_d.step()
        monitor.step(1.0)
        gan.d(gan.g(torch.ones(2, 4) * 9)).sum().backward()  # also adds to d's gradient, which is never used
        expected["g"] = gradient_norms(gan, "gd")["g"]
        for_g.step()
        monitor.step(3.0)
    run = load_run(monitor.log_dir)
    assert run.scalars["train/loss"].to_dict() == {1: 2.0}
    assert row(run, "grad_norm", 1) == pytest.approx(expected, rel=1e-5)


def _update(model, batch):
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    run = watched(model, [batch], optimizer=torch.optim.AdamW(model.parameters(), lr=0.01))
    weights = norms_by_layer(before.items(), run.meta["layers"])
    changes = norms_by_layer(((name, p - before[name]) for name, p in model.named_parameters()), run.meta["layers"])
    assert row(run, "weight_norm", 1) == pytest.approx(weights, rel=1e-5)
    return run, {name: changes[name] / weights[name] for name in weights}


def test_the_update_ratio_of_a_small_layer_is_exact():
    run, expected = _update(llama(), collate(text(4)))
    assert row(run, "update_ratio", 1) == pytest.approx(expected, rel=1e-5)
    assert run.meta["estimated"] == {"update_ratio": []}


def test_the_update_ratio_of_a_medium_layer_is_within_a_few_percent():
    run, expected = _update(llama(hidden_size=128, intermediate_size=344), collate(text(4)))
    assert row(run, "update_ratio", 1) == pytest.approx(expected, rel=0.03)
    assert run.meta["estimated"] == {"update_ratio": ["model.layers.0", "model.layers.1"]}


@pytest.mark.parametrize("size", [90, 128, 200, 256, 1000, 2500])
@pytest.mark.parametrize("value", [0.1, 1 / 3, 0.7])
def test_equal_values_whose_rounding_errors_all_point_one_way_keep_their_norm(size, value):
    model = nn.Sequential(nn.Linear(size, size, bias=False))
    run = watched(model, [torch.full((1, size), value)], lambda model, x: model(x).sum())
    assert row(run, "grad_norm", 1)["0"] == pytest.approx(value * size, rel=1e-5)


def test_the_update_ratio_of_a_large_layer_is_close_and_labelled_an_estimate():
    torch.manual_seed(0)
    run, expected = _update(nn.Sequential(nn.Embedding(8192, 256), nn.Linear(256, 4)), torch.randint(8192, (4, 16)))
    assert row(run, "update_ratio", 1) == pytest.approx(expected, rel=0.02)
    assert run.meta["estimated"] == {"update_ratio": ["0"]}


def test_the_layers_that_train_may_change_from_one_deep_step_to_the_next():
    model = mlp()
    optimizer = torch.optim.SGD(model[5].parameters(), lr=0.1)
    changes = [
        lambda: None,
        lambda: optimizer.add_param_group({"params": model[0].parameters()}),
        lambda: model[5].requires_grad_(False),
        lambda: optimizer.param_groups[1].update(params=list(model[3].parameters())),
    ]
    with watch(model, optimizer, **EXACT) as monitor:
        for change in changes:
            change()
            train_step(model, optimizer, monitor, torch.ones(2, 8))
    run = load_run(monitor.log_dir)
    for metric in ("grad_norm", "weight_norm"):
        assert [list(row(run, metric, step)) for step in range(1, 5)] == [["5"], ["0", "5"], ["0"], ["3"]]


def test_a_parameter_that_the_job_drops_between_deep_steps_is_not_kept_alive():
    model, extra = mlp(), nn.Parameter(torch.ones(4))
    optimizer = torch.optim.SGD([*model.parameters(), extra], lr=0.1)
    with watch(model, optimizer, **EXACT | {"every": 100}) as monitor:
        train_step(model, optimizer, monitor, torch.ones(2, 8))
        extra = weakref.ref(optimizer.param_groups[0]["params"].pop())
        assert extra() is None


@pytest.mark.parametrize("size", [128, 256, 1000])
def test_equal_weights_and_outputs_keep_four_digits(size):
    model = nn.Sequential(nn.Linear(size, size, bias=False))
    nn.init.constant_(model[0].weight, 1 / 3)
    run = watched(model, [torch.eye(size)])
    assert row(run, "weight_norm", 1)["0"] == pytest.approx(size / 3, rel=1e-4)
    assert row(run, "activation_rms", 1)["0"] == pytest.approx(1 / 3, rel=1e-4)


class _Rebinding(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - 0.1 * parameter.grad


@pytest.mark.parametrize("kind", [torch.optim.SGD, _Rebinding])
def test_the_update_ratio_follows_weights_that_are_moved_or_change_strides(kind):
    model, x, expected = nn.Sequential(nn.Linear(8, 8, bias=False)), torch.ones(2, 8), []
    weight = model[0].weight
    optimizer = kind(model.parameters(), lr=0.1)
    with watch(model, optimizer, **EXACT) as monitor:
        for change in (torch.clone, torch.detach, torch.clone, torch.t, lambda old: torch.rand(8, 16)[:, ::2]):
            weight.data = change(weight.data)
            before = weight.detach().clone()
            train_step(model, optimizer, monitor, x)
            expected.append(((weight - before).norm() / before.norm()).item())
    assert load_run(monitor.log_dir).layers("update_ratio")["0"].tolist() == pytest.approx(expected, rel=1e-5)
