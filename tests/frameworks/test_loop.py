import gc
import math
import weakref
from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn

from deepseed_callbacks import load_run, watch
from tests.support import EXACT, Block, collate, llama, mlp, row, text, train_step, watched

ONES = torch.ones(2, 8)
PHASES = [f"time/{phase}_ms" for phase in ("data", "forward", "backward", "optimizer", "other", "step")]


class SlowSgd(torch.optim.Optimizer):
    def __init__(self, model, sleep):
        super().__init__(model.parameters(), {"lr": 0.5})
        self.sleep = sleep

    def step(self):
        self.sleep(0.004)


def _timed_job(clock):
    model = nn.Sequential(Block(clock.sleep, 0.002, 0.003))
    optimizer = SlowSgd(model, clock.sleep)

    def micro_batch(monitor, update=True):
        clock.sleep(0.001)
        loss = model(ONES).sum()
        loss.backward()
        clock.sleep(0.005)
        if update:
            optimizer.step()
        monitor.step(loss)

    return model, watch(model, optimizer, **EXACT), micro_batch


@pytest.mark.parametrize("no_grad", [True, False])
def test_validation_changes_neither_the_phases_nor_the_throughput(clock, no_grad):
    model, monitor, micro_batch = _timed_job(clock)
    with monitor:
        for index in range(1, 9):
            micro_batch(monitor, update=index % 4 == 0)
            if index in (4, 6):
                model.eval()
                for _ in range(3):
                    clock.sleep(10)  # a slow validation loader
                    with torch.set_grad_enabled(not no_grad):
                        model(torch.ones(50, 8))
                clock.sleep(20)  # and slow metrics
                monitor.log({"eval/accuracy": torch.tensor(index / 8)})
                model.train()
    run = load_run(monitor.log_dir)
    assert run.scalars.index.tolist() == [1, 2]
    for step in (1, 2):
        assert run.scalars.loc[step, PHASES].tolist() == pytest.approx([4, 8, 12, 4, 20, 48])
        assert run.scalars.loc[step, "throughput/samples_per_s"] == pytest.approx(8 / 0.048)
        assert row(run, "forward_ms", step) == pytest.approx({"0": 8})
    assert run.scalars["eval/accuracy"].tolist() == [0.5, 0.75]


def test_saving_a_checkpoint_is_never_training_time(clock):
    model, monitor, micro_batch = _timed_job(clock)
    with monitor:
        for _ in range(2):
            micro_batch(monitor)
        model.state_dict()
        clock.sleep(60)
        for _ in range(2):
            micro_batch(monitor)
    run = load_run(monitor.log_dir)
    assert run.scalars["time/step_ms"].dropna().to_dict() == pytest.approx({1: 15, 2: 15, 4: 15})
    assert run.scalars.loc[3, "time/forward_ms"] == pytest.approx(2) and math.isnan(run.scalars.loc[3, "time/data_ms"])
    assert "checkpoint" in run.meta["unavailable"]["time/data_ms"]


def test_a_model_that_trains_in_eval_mode_is_still_followed(clock):
    model, monitor, micro_batch = _timed_job(clock)
    with monitor:
        micro_batch(monitor)
        model.eval()  # and the user forgets to switch back
        for _ in range(3):
            micro_batch(monitor)
    assert load_run(monitor.log_dir).scalars["time/step_ms"].dropna().to_dict() == pytest.approx({1: 15, 3: 15, 4: 15})


@pytest.mark.parametrize("sizes", [[8], [2, 2, 2, 2], [3, 3, 2]])
def test_the_loss_is_token_weighted_however_the_samples_are_grouped(sizes):
    model, examples = llama(), text(8)
    expected = model(**collate(examples)).loss.item()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watch(model, optimizer, **EXACT) as monitor:
        for size in sizes:
            loss = model(**collate([examples.pop() for _ in range(size)])).loss
            loss.backward()
            if not examples:
                optimizer.step()
            monitor.step(loss)
    assert load_run(monitor.log_dir).scalars["train/loss"].to_dict() == pytest.approx({1: expected}, rel=1e-6)


def test_the_users_counts_and_step_ends_come_before_ours(clock):
    model = mlp()
    with watch(model, torch.optim.SGD(model.parameters(), lr=0.1), **EXACT) as monitor:
        clock.sleep(2)
        loss = torch.tensor(1.0)
        monitor.step(loss, samples=1, tokens=torch.tensor(30), updated=False)
        loss += 4
        monitor.step(loss, samples=3, tokens=10, updated=True)
    step = load_run(monitor.log_dir).scalars.loc[1]
    assert step[["train/loss", "throughput/samples_per_s", "throughput/tokens_per_s"]].tolist() == [2, 2, 20]


def test_a_nan_loss_is_kept_and_the_learning_rate_is_the_one_that_was_used():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with watch(model, optimizer, **EXACT) as monitor:
        for value in (1.0, math.inf, math.nan):
            model(ONES).sum().backward()
            optimizer.step()
            scheduler.step()
            monitor.step(value)
    run = load_run(monitor.log_dir)
    assert run.scalars["train/lr"].tolist() == [1, 0.5, 0.25]
    assert run.ranks("train/loss")[0].tolist() == pytest.approx([1, math.inf, math.nan], nan_ok=True)


def _scaled_job(overflows_at, fused=False, given=True, update_first=True):
    model, scaler = mlp().eval(), torch.amp.GradScaler("cpu", init_scale=8.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=fused)
    with watch(model, optimizer, scaler=scaler if given else None, **EXACT) as monitor:
        for index in range(1, 7):
            loss = model(ONES).sum()
            scaler.scale(loss * (math.inf if index == overflows_at else 1)).backward()
            if index % 2 == 0:
                scaler.step(optimizer)
                if update_first:
                    scaler.update()
                optimizer.zero_grad()
            monitor.step(loss)
            if index % 2 == 0 and not update_first:
                scaler.update()
    return load_run(monitor.log_dir).scalars


@pytest.mark.parametrize("update_first", [True, False])
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_counts_and_is_marked(fused, update_first):
    scalars = _scaled_job(4, fused, update_first=update_first)
    assert scalars["train/skipped"].to_dict() == {1: 0, 2: 1, 3: 0}
    assert scalars["train/loss_scale"].tolist() == [8, 8, 4]
    assert scalars.loc[3, "train/grad_norm"] == pytest.approx(scalars.loc[1, "train/grad_norm"])
    assert scalars[PHASES].notna().all(axis=None)


def test_a_scaler_that_was_not_passed_never_gives_scaled_norms():
    expected = _scaled_job(None)["train/grad_norm"].drop(1)
    assert _scaled_job(None, given=False)["train/grad_norm"].dropna().equals(expected)


def test_an_optimizer_that_calls_a_closure(clock):
    model = nn.Sequential(Block(clock.sleep, 0.002, 0.003))
    optimizer, calls = torch.optim.LBFGS(model.parameters(), max_iter=3), []

    def closure():
        optimizer.zero_grad()
        calls.append(model(ONES).square().sum())
        calls[-1].backward()
        return calls[-1]

    with watch(model, optimizer, **EXACT) as monitor:
        monitor.step(optimizer.step(closure))
    step = load_run(monitor.log_dir).scalars.loc[1]
    assert step[PHASES[1:3]].tolist() == pytest.approx([2 * len(calls), 3 * len(calls)])
    assert step["memory/gradients_bytes"] == 4 * 72


def test_log_keeps_the_numbers_and_names_what_is_not_one(warned):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watch(model, optimizer) as monitor:
        monitor.log({"eval/before": 1})
        train_step(model, optimizer, monitor, ONES)
        monitor.log({"eval/text": "good", "eval/f1": 0.5})
    monitor.log({"eval/final": 2})
    monitor.step(1.0)
    monitor.close()
    run = load_run(monitor.log_dir)
    assert run.scalars.filter(like="eval/").stack().dropna().to_dict() == {
        (0, "eval/before"): 1,
        (1, "eval/f1"): 0.5,
        (1, "eval/final"): 2,
    }
    assert warned() == ["DeepSeed: 'eval/text' is not logged: its value is not a single number."]
    assert run.meta["state"] == "finished" and run.meta["layers"] == ["0", "3", "5"]


def test_an_optimizer_that_never_steps_is_reported(warned):
    model = mlp()
    with watch(model, torch.optim.SGD(model.parameters(), lr=0.1)) as monitor:
        for _ in range(3):
            monitor.step(1.0)
    assert "updated=True" in warned()[0]


def test_the_default_run_directory_is_new_and_under_runs(tmp_path):
    first, second = (watched(mlp(), [ONES]).path for _ in range(2))
    assert first != second and first.parent == tmp_path / "runs" and first.name.startswith("deepseed-")


def test_a_forward_without_gradients_on_every_step_is_training(clock):
    model, monitor, micro_batch = _timed_job(clock)
    with monitor:
        for _ in range(3):
            clock.sleep(0.050)
            with torch.no_grad():
                model(ONES)
            micro_batch(monitor)
    step = load_run(monitor.log_dir).scalars.loc[3]
    assert step[["time/data_ms", "time/forward_ms", "time/step_ms"]].tolist() == pytest.approx([50, 4, 67])
    assert step["throughput/samples_per_s"] == pytest.approx(2 / 0.067)


@pytest.mark.parametrize("wrap", [nn.DataParallel, partial(torch.compile, backend="eager")])
def test_evaluating_the_model_without_its_wrapper_is_not_training_time(clock, wrap):
    model = mlp()
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0.1)
    with watch(wrapped, optimizer, **EXACT) as monitor:
        for _ in range(2):
            clock.sleep(0.001)
            train_step(wrapped, optimizer, monitor, ONES)
            clock.sleep(10)
            with torch.no_grad():
                model.eval()(ONES)
            model.train()
    assert load_run(monitor.log_dir).scalars["time/step_ms"].tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_batch_that_failed_is_not_counted(where):
    def fail(tensor):
        if len(tensor) > 2:
            raise torch.OutOfMemoryError("planted")

    def hook(module, args, output):
        fail(output) if where == "forward" else output.register_hook(fail)

    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 1))
    model[0].register_forward_hook(hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watch(model, optimizer, **EXACT) as monitor:
        with pytest.raises(torch.OutOfMemoryError):
            train_step(model, optimizer, monitor, torch.ones(400, 5, dtype=torch.long))
        train_step(model, optimizer, monitor, torch.ones(2, 5, dtype=torch.long))
    assert load_run(monitor.log_dir).scalars.loc[1, "progress/tokens"] == 10


def test_gradients_that_are_assigned_by_hand_are_absent_and_never_zero():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watch(model, optimizer, **EXACT) as monitor:
        for _ in range(2):
            gradients = torch.autograd.grad(model(ONES).sum(), list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient.clone()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            monitor.step()
    run = load_run(monitor.log_dir)
    assert run.layers("grad_norm").empty and "No gradient was seen" in run.meta["unavailable"]["grad_norm"]


def test_a_replaced_optimizer_is_reported_and_the_open_step_has_a_bound(warned, monkeypatch):
    monkeypatch.setattr("deepseed_callbacks.frameworks.loop._MAX_MICRO_BATCHES", 5)
    model = mlp()
    first, second = (torch.optim.SGD(model.parameters(), lr=0.1) for _ in range(2))
    monitor = watch(model, first, **EXACT)
    for optimizer in [first] + [second] * 6:
        train_step(model, optimizer, monitor, ONES)
    assert "call watch() again" in warned()[0] and not model._forward_hooks


def test_a_closed_monitor_holds_no_model():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    with watch(model, optimizer, every=1) as monitor:
        train_step(model, optimizer, monitor, ONES)
    weight = weakref.ref(model[0].weight)
    del model, optimizer
    gc.collect()
    assert weight() is None and monitor.log_dir.exists()


def test_lazy_modules():
    run = watched(nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 1)), [ONES] * 2)
    assert run.meta["model"]["parameters"] == 36 + 5 and list(row(run, "grad_norm", 1)) == ["0", "1"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("whole", [True, False])
def test_torchscript_modules_give_what_needs_no_hook(whole):
    model = torch.jit.script(mlp()) if whole else nn.Sequential(torch.jit.script(nn.Linear(8, 4)), nn.Linear(4, 1))
    run = watched(model, [ONES] * 2)
    assert run.scalars["train/loss"].notna().all() and run.scalars.loc[2, "train/grad_norm"] > 0


def test_labels_that_are_refilled_before_the_step_is_told_still_weigh_their_micro_batch():
    model, batches = llama(), [collate(text(2, seed=seed)) for seed in range(4)]
    optimizer, buffers, losses = torch.optim.SGD(model.parameters(), lr=0.0), collate(text(2, seed=0)), []
    with watch(model, optimizer, **EXACT) as monitor:
        for index in range(4):
            losses.append(model(**buffers).loss)
            losses[-1].backward()
            for key, buffer in buffers.items():
                buffer.copy_(batches[(index + 1) % 4][key])
            monitor.step(losses[-1], updated=index % 2 == 1)
    counts = [(batch["labels"][:, 1:] != -100).sum().item() for batch in batches]
    expected = [
        sum(losses[i].item() * counts[i] for i in pair) / sum(counts[i] for i in pair) for pair in ((0, 1), (2, 3))
    ]
    assert load_run(monitor.log_dir).scalars["train/loss"].tolist() == pytest.approx(expected)


def test_backward_is_timed_whichever_output_the_loss_uses():
    class Heads(nn.ModuleList):
        def forward(self, x):
            return [head(x) for head in self]

    model = Heads(nn.Linear(8, 1) for _ in range(2))
    run = watched(model, range(12), lambda model, index: model(torch.ones(2, 8))[index % 2].mean(), every=10)
    assert run.scalars["time/backward_ms"].notna().sum() == 12


def test_what_follows_the_batch_among_the_arguments_is_not_searched():
    class Notes(list):
        def __iter__(self):
            raise AssertionError("a long list would be slow to search")

    class Noted(nn.Linear):
        def forward(self, x, notes):
            return super().forward(x)

    run = watched(Noted(8, 1), [torch.ones(3, 8)] * 2, lambda model, x: model(x, Notes()).mean())
    assert run.scalars.eval("`throughput/samples_per_s` * `time/step_ms`").tolist() == pytest.approx([3000, 3000])


def test_layers_are_still_timed_after_another_tool_has_replaced_a_hook_table():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))

    def batches():
        yield from [torch.ones(2, 8)] * 2
        model[1]._forward_hooks = OrderedDict()
        yield torch.ones(2, 8)

    assert list(row(watched(model, batches(), every=2), "backward_ms", 3)) == ["0", "1", "2"]
