"""What DeepSeed holds does not grow with the run, and odd tensors do not upset it."""

import gc
import math
import time
import weakref

import pytest
import torch
from torch import nn

from deepseed_callbacks import load_run, watch
from deepseed_callbacks.core.worker import Worker
from deepseed_callbacks.views.export import figures
from tests.simulated_gpu import SimulatedMachine
from tests.support import EXACT, mlp, train_step, until, watched


class Many(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.ParameterList(torch.ones(2) for _ in range(100)) for _ in range(20))
        for block in self.blocks:
            block.forward = lambda x, block=block: x * block[0]

    def forward(self, x):
        for block in self.blocks:
            x = block.forward(x)
        return x


def test_nothing_piles_up_over_a_thousand_steps_of_two_thousand_parameters():
    model, alive = Many(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with watch(model, optimizer, **EXACT | {"every": 50}) as monitor:
        for step in range(1, 1001):
            train_step(model, optimizer, monitor, torch.ones(1, 2))
            if step % 500 == 0:
                monitor._loop.flush()
                gc.collect()
                alive.append(len(gc.get_objects()))
    assert alive[1] - alive[0] < 500  # under one object a step
    run = load_run(monitor.log_dir)
    assert len(run.scalars) == 1000 and run.layers("grad_norm").shape == (20, 20)
    assert sum(file.stat().st_size for file in run.path.iterdir()) < 1_200_000


def test_a_sleeping_worker_holds_nothing_that_it_has_handled():
    worker, item = Worker("idle", capacity=100, period_s=600), torch.ones(1)
    held = weakref.ref(item)
    worker.offer(item)
    del item
    worker.start()
    worker.wake()
    until(lambda: not worker.unfinished)
    freed = held() is None
    worker.stop()
    assert worker.join(time.monotonic() + 60) and freed


def test_evaluation_and_forwards_that_end_no_step_hold_a_bounded_number_of_marks(monkeypatch):
    monkeypatch.setattr("deepseed_callbacks.instrument.timeline._MAX_EVENTS", 50)
    model = mlp()
    monitor = watch(model, torch.optim.SGD(model.parameters(), lr=0.1), **EXACT)
    with torch.no_grad():
        for _ in range(200):
            model(torch.ones(1, 8))
    assert len(monitor._loop.monitor.timeline.events) == 2
    for _ in range(200):
        model(torch.ones(1, 8))
    assert len(monitor._loop.monitor.timeline.events) <= 50


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_and_empty_tensors_are_recorded_and_drawn(dtype, value, warned):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)).to(dtype)
    batches = [torch.full((2, 2), value, dtype=dtype), torch.ones(0, 2, dtype=dtype)]
    run = watched(model, batches, sinks=["tensorboard"])
    assert not math.isfinite(run.layers("activation_max").loc[1, "0"])
    assert run.ranks("train/loss")[0].isna().loc[2] and "gradient_norm" in figures(run._history)
    assert not warned()


def test_on_an_accelerator_what_is_on_the_host_counts_as_offloaded(use_machine, monkeypatch):
    use_machine(SimulatedMachine()).cuda.keeps_up = True
    monkeypatch.setattr("deepseed_callbacks.sharding.layout.Layout.device", lambda self: torch.device("cuda", 0))
    model = nn.Sequential(nn.Linear(8, 8))
    step = watched(model, [torch.ones(1, 8)] * 2, optimizer=torch.optim.AdamW(model.parameters())).scalars.loc[2]
    sizes = [step[f"memory/{name}_bytes"] for name in ("parameters", "gradients", "optimizer", "offloaded")]
    assert sizes == [0, 0, 2 * 4, 72 * 4 * 4]  # Adam's step counters are always on the host
