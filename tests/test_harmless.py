"""Training is unchanged, whatever goes wrong on our side."""

import copy
import errno
import gc
import io
import pickle
import signal
import subprocess
import threading
import time
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from deepseed_callbacks import Sink, add_attention_gates, load_run, watch
from deepseed_callbacks.engine.probe_runner import PROBES
from tests.support import (
    EXACT,
    assert_same_weights,
    collate,
    llama,
    mlp,
    run_python,
    script,
    text,
    train_step,
    until,
    watched,
)

ONES = torch.ones(2, 8)
SAVED = [
    torch.ops.aten.mm.default,
    torch.ops.aten.mul.Tensor,
    torch.ops.aten.cat.default,
]  # our probes use two of these
CHECKPOINTING = {
    "off": None,
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, SAVED)},
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
def test_weights_losses_and_random_streams_are_bit_identical(checkpointing, autocast):
    def train(monitored):
        model = add_attention_gates(llama(attention_dropout=0.2))
        if CHECKPOINTING[checkpointing]:
            model.gradient_checkpointing_enable(CHECKPOINTING[checkpointing])
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        monitor = watch(model, optimizer, **EXACT) if monitored else None
        losses = []
        for index in range(6):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = model(**collate(text(2, seed=index))).loss
            (loss / 2).backward()
            if index % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
            if monitor:
                monitor.step(loss)
        if monitor:
            monitor.close()
            assert load_run(monitor.log_dir).layers("backward_ms").notna().sum().tolist() == [3] * 5
        return model, losses, torch.get_rng_state()

    (model, losses, random), (other, other_losses, other_random) = train(False), train(True)
    assert_same_weights(model, other)
    assert losses == other_losses and torch.equal(random, other_random)


def test_torchs_fused_inference_path_stays_on():
    def train(monitored):
        torch.manual_seed(0)
        frozen = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).requires_grad_(False).eval()
        model, x = nn.Sequential(frozen, nn.Linear(16, 1)), torch.randn(4, 5, 16)
        optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
        monitor = watch(model, optimizer, **EXACT) if monitored else None
        with torch.profiler.profile() as profile:
            train_step(model, optimizer, monitor, x)
        assert any("_transformer_encoder_layer_fwd" in event.name for event in profile.events())
        return model

    assert_same_weights(train(False), train(True))


def _hook_count(model):
    return sum(len(table) for module in model.modules() for name, table in vars(module).items() if "hooks" in name)


def test_between_deep_steps_a_layer_has_only_the_non_finite_hook_and_close_removes_all():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    seen = []
    model[1].register_forward_hook(lambda *_: seen.append(len(model[0]._forward_hooks)))
    before = _hook_count(model)
    with watch(model, optimizer, **EXACT | {"every": 3}) as monitor:
        for _ in range(5):
            train_step(model, optimizer, monitor, ONES)
    assert seen == [2, 1, 1, 2, 1]
    assert _hook_count(model) == before and not optimizer._optimizer_step_pre_hooks
    assert torch.autograd._engine_run_backward is torch.autograd.graph._engine_run_backward


def _users_hook(module, args, output):
    return output + 1


def test_a_copy_made_during_a_deep_step_has_the_users_hooks_and_none_of_ours():
    model = mlp()
    model[0].register_forward_hook(_users_hook)
    optimizer = torch.optim.AdamW(model.parameters())
    with watch(model, optimizer, **EXACT) as monitor:
        loss = model(ONES).mean()
        pickled, copied = pickle.dumps((model, optimizer)), copy.deepcopy(model)
        copied(ONES).sum().backward()
        loss.backward()
        optimizer.step()
        monitor.step(loss)
    assert b"deepseed_callbacks" not in pickled
    assert _hook_count(copied) == _hook_count(pickle.loads(pickled)[0]) == 1
    assert load_run(monitor.log_dir).scalars.loc[1, "train/loss"] == loss.item()


def test_a_forgotten_monitor_does_not_keep_the_model_alive_and_still_writes_its_run():
    threads = set(threading.enumerate())
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    monitor = watch(model, optimizer, every=1)
    train_step(model, optimizer, monitor, ONES)
    log_dir, weight = monitor.log_dir, weakref.ref(model[0].weight)
    del model, optimizer, monitor
    gc.collect()
    assert weight() is None
    until(lambda: set(threading.enumerate()) <= threads)  # not `join`, which refuses a thread that is still starting
    run = load_run(log_dir)
    assert run.scalars.index.tolist() == [1] and run.meta["state"] == "finished"


def test_watching_a_model_again_closes_its_earlier_monitor():
    model = mlp()
    first = watch(model, torch.optim.SGD(model.parameters(), lr=0.1))
    watched(model, [ONES])
    assert load_run(first.log_dir).meta["state"] == "finished" and _hook_count(model) == 0


def _fail(*args):
    raise RuntimeError("planted")


@pytest.mark.parametrize("probe", PROBES, ids=lambda probe: probe.name)
def test_a_probe_that_raises_warns_once_and_the_rest_goes_on(probe, monkeypatch, warned):
    monkeypatch.setattr(probe, "micro_batch_end", _fail)
    model, expected = mlp(), mlp()
    run = watched(model, [ONES] * 3, strict=False)
    torch.manual_seed(0)
    mlp()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.01)
    for _ in range(3):
        train_step(expected, optimizer, None, ONES)
    assert_same_weights(model, expected)
    (warning,) = warned()
    assert f"the {probe.name} probe failed (RuntimeError: planted)" in warning
    assert run.scalars["time/step_ms"].notna().sum() == 3
    assert "planted" in run.meta["unavailable"][probe.keys[-1]]


def test_strict_raises_a_probes_fault(monkeypatch):
    monkeypatch.setattr(PROBES[0], "micro_batch_end", _fail)
    with pytest.raises(RuntimeError, match="planted"):
        watched(mlp(), [ONES])


class Keeper(Sink):
    def __init__(self):
        self.records = []

    def write(self, record):
        self.records.append(record)


@pytest.mark.parametrize("method", ["open", "write", "flush", "close"])
def test_a_sink_that_raises_warns_once_and_the_others_get_everything(method, warned):
    broken, keeper = type("Broken", (Keeper,), {method: _fail})(), Keeper()
    run = watched(mlp(), [ONES] * 3, strict=False, sinks=[broken, keeper])
    (warning,) = warned()
    assert "the sink Broken failed (RuntimeError: planted)" in warning
    assert [record.scalars["train/loss"] for record in keeper.records] == run.scalars["train/loss"].tolist()
    with pytest.raises(RuntimeError, match="planted"):
        watched(mlp(), [ONES], sinks=[broken])


def test_an_unwritable_directory_warns_once_and_other_sinks_go_on(tmp_path, warned):
    (tmp_path / "file").touch()  # unlike permissions, this also stops root
    model, keeper = mlp(), Keeper()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watch(model, optimizer, log_dir=tmp_path / "file" / "run", sinks=["tensorboard", keeper]) as monitor:
        for _ in range(3):
            train_step(model, optimizer, monitor, ONES)
    (warning,) = warned()
    assert "writing to the run directory failed" in warning and str(tmp_path / "file") in warning
    assert len(keeper.records) == 3


@pytest.mark.parametrize("freed", [False, True])
def test_a_full_disk_warns_once_and_loses_nothing_if_space_returns(freed, monkeypatch, warned):
    disk = {"free": 3000}
    refused = threading.Event()

    class SmallDisk(io.FileIO):
        def write(self, data):
            if not disk["free"]:
                refused.set()
                raise OSError(errno.ENOSPC, "No space left on device")
            written = super().write(data[: disk["free"]])
            disk["free"] -= written
            return written

    def batches():
        yield from [ONES] * 10
        assert refused.wait(30)
        disk["free"] = 10**9 if freed else 0
        yield from [ONES] * 10

    monkeypatch.setattr(io, "FileIO", SmallDisk)
    run = watched(mlp(), batches(), strict=False, sinks=["tensorboard"])
    (warning,) = warned()
    assert "No space left on device" in warning
    assert (run.scalars.index.tolist() == list(range(1, 21))) is freed
    assert "damaged_lines" not in run.meta


def test_a_stuck_sink_has_a_bounded_queue_and_its_losses_are_counted(monkeypatch, warned):
    monkeypatch.setattr("deepseed_callbacks.sinks.worker._CAPACITY", 500)
    monkeypatch.setattr("deepseed_callbacks.engine.step_monitor.CLOSE_WAIT_S", 4)
    release = threading.Event()
    stuck = type("Stuck", (Sink,), {"write": lambda self, record: release.wait()})()
    try:
        run = watched(mlp(), [ONES] * 100, sinks=[stuck])
    finally:
        release.set()
    assert len(run.scalars) == 100 and run.meta["dropped"] == {"Stuck": 100}
    assert ["cannot keep up" in warned()[0], "records are unsent" in warned()[1]] == [True, True]


JOB = """
    import time, torch
    from deepseed_callbacks import Sink, load_run, watch
    from tests.support import mlp, train_step
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = lambda monitor: train_step(model, optimizer, monitor, torch.ones(2, 8))
"""


def test_a_killed_jobs_log_opens_and_lacks_at_most_five_seconds():
    source = f"""{JOB}
    monitor = watch(model, optimizer, log_dir="run")
    for number in range(1, 10_000):
        step(monitor)
        print(number, time.monotonic(), flush=True)
        time.sleep(0.02)
    """
    ended = {}
    with subprocess.Popen(script(source), stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout:
            number, at = line.split()
            ended[int(number)] = float(at)
            if float(at) - ended[1] > 6:
                job.send_signal(signal.SIGKILL)
                break
    run = load_run("run")
    needed = [number for number, at in ended.items() if at <= max(ended.values()) - 5]
    assert needed and run.scalars.index.tolist()[: len(needed)] == needed
    assert run.meta["state"] == "running"


def test_a_script_that_dies_keeps_its_exit_code_and_its_run_even_with_a_stuck_sink():
    started = time.monotonic()
    result = run_python(f"""{JOB}
    from unittest import mock
    mock.patch("deepseed_callbacks.engine.step_monitor.CLOSE_WAIT_S", 3).start()
    class Stuck(Sink):
        def write(self, record):
            time.sleep(600)
    step(watch(model, optimizer, log_dir="run", sinks=[Stuck()]))
    raise KeyError("the user's own")
    """)
    assert result.returncode == 1 and "1 records are unsent" in result.stderr and time.monotonic() - started < 170
    run = load_run("run")
    assert run.scalars.index.tolist() == [1]
    assert (run.meta["state"], run.meta["error"]) == ("failed", 'KeyError: "the user\'s own"')
