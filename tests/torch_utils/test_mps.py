"""Apple's device, through a stand-in for `torch.mps` whose events follow ATen's MPSEvent.mm."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from deepseed_callbacks import load_run, watch
from deepseed_callbacks.torch_utils.devices import Machine, open_accelerator
from tests.support import Block, FakeClock, row

MEMORY = dict(current_allocated_memory=5, driver_allocated_memory=9, recommended_max_memory=100)
KERNELS_S = 0.083  # of a micro-batch
ROUND_TRIP_S = 1e-4  # until the host sees that the device has finished something


class SimulatedMps:
    """One queue, which runs behind the host, and holds at most half a second of work."""

    def __init__(self):
        self.clock, self.busy_until, self.waited_s = FakeClock(), 0.0, 0.0
        self.one_read_s = self.reading_s = 0.0  # what a call of `elapsed_time` takes, and what all have taken

    def launch(self, seconds):
        self.clock.now = max(self.clock(), self.busy_until - 0.5)
        self.busy_until = max(self.busy_until, self.clock()) + seconds

    def synchronize(self):
        self.clock.now = max(self.clock(), self.busy_until + ROUND_TRIP_S)

    def module(mps):
        class Event:
            def __init__(self, enable_timing=False):
                self.was_end = False

            def record(self):
                mps.launch(0)
                self.at = mps.busy_until

            def query(self):
                mps.clock.sleep(1e-6)
                return mps.clock() > self.at + ROUND_TRIP_S

            def elapsed_time(self, end):
                assert not end.was_end, "the real call would never return"
                end.was_end = True
                mps.waited_s += max(mps.busy_until - mps.clock(), 0)
                mps.synchronize()
                mps.clock.sleep(mps.one_read_s)
                mps.reading_s += mps.one_read_s
                if end.at <= self.at:
                    raise RuntimeError("End event 2 was not recorded after start event 1")
                return 1000 * (end.at - self.at)

        assert all(hasattr(torch.mps, name) for name in MEMORY) and not hasattr(torch.mps, "current_stream")
        return SimpleNamespace(Event=Event, **{name: lambda size=size: size for name, size in MEMORY.items()})


@pytest.fixture
def mps(use_machine, monkeypatch):
    mps = SimulatedMps()
    machine = use_machine(Machine(mps.clock))
    device = open_accelerator(torch.device("mps"), mps.clock, mps.module())
    machine.open = lambda where: device
    # While DeepSeed sleeps for the last steps, the device goes on.
    sleeping = SimpleNamespace(sleep=mps.clock.sleep, monotonic=mps.clock)
    monkeypatch.setattr("deepseed_callbacks.engine.pending_steps.time", sleeping)
    return mps


def train(mps, steps, waits=lambda step, where: False, micro_batches=1, update_s=0.0, **options):
    """The run, and the losses. ``waits`` says whether the user's own code waits for the device at a point of a step."""
    model = nn.Sequential(Block(mps.launch, 0.001, 0.002), Block(mps.launch, 0.03, 0.05))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
    optimizer.register_step_post_hook(lambda *_: mps.launch(update_s))

    def reach(where):
        if waits(step, where):
            mps.synchronize()

    with watch(model, optimizer, strict=True, sinks=[], **options) as monitor:
        for step in range(1, steps + 1):  # noqa: B007 (`reach` reads it)
            reach("before forward")
            for _ in range(micro_batches):
                loss = model(torch.ones(2, 8)).square().mean()
                loss.backward()
            reach("after backward")
            optimizer.step()
            optimizer.zero_grad()
            reach("after the update")
            monitor.step(loss)
            losses.append(loss.item())
        work_s = steps * (micro_batches * KERNELS_S + update_s)
        assert mps.busy_until - mps.reading_s < work_s * 1.02  # the device was not left without work
    return load_run(monitor.log_dir), losses


@pytest.mark.parametrize("place", ["before forward", "after backward", "after the update"])
def test_a_loop_that_waits_somewhere_gets_every_time_with_no_added_wait(mps, place):
    run, _ = train(mps, 40, lambda step, where: where == place, every=4)
    assert mps.waited_s == 0
    for step in range(1, 41, 4):
        assert row(run, "forward_ms", step) == pytest.approx({"0": 1, "1": 30}, abs=0.2)
        assert row(run, "backward_ms", step) == pytest.approx({"0": 2, "1": 50}, abs=0.2)
    assert run.scalars["time/step_ms"].tolist() == pytest.approx([83] * 40, abs=1)
    assert run.scalars["time/backward_ms"].tolist() == pytest.approx([52] * 40, abs=0.5)


@pytest.mark.parametrize("place", ["before forward", "after backward", "after the update"])
def test_steps_of_several_seconds_with_one_wait_each_get_every_time(mps, place):
    run, _ = train(mps, 4, lambda step, where: where == place, micro_batches=40, update_s=0.02, every=2)
    assert mps.waited_s == 0
    assert run.scalars["time/step_ms"].tolist() == pytest.approx([40 * 83 + 20] * 4, abs=2)
    assert row(run, "backward_ms", 3) == pytest.approx({"0": 40 * 2, "1": 40 * 50}, abs=0.5)


def test_reading_takes_no_time_from_a_layer_or_a_phase_in_a_job_whose_every_kernel_is_waited_for(mps):
    launch, mps.one_read_s = mps.launch, 1e-4
    mps.launch = lambda seconds: (launch(seconds), seconds and mps.synchronize())
    run, _ = train(mps, 3, micro_batches=100, every=1)
    assert mps.reading_s > 0.3
    for step in (1, 2, 3):  # each wait adds a round trip
        assert row(run, "forward_ms", step) == pytest.approx({"0": 110, "1": 3010}, abs=2)
        assert row(run, "backward_ms", step) == pytest.approx({"0": 210, "1": 5010}, abs=2)
        assert run.scalars.loc[step, "time/forward_ms"] == pytest.approx(3120, abs=3)


def test_a_loop_that_waits_only_to_print_every_fifth_step_gets_every_time_too(mps):
    run, _ = train(mps, 40, lambda step, where: where == "after the update" and step % 5 == 0)
    assert mps.waited_s == 0
    assert run.scalars["time/step_ms"].tolist() == pytest.approx([83] * 40, abs=1)


@pytest.mark.parametrize("every", [1, "auto"])
def test_a_loop_that_never_waits_is_not_made_to_and_loses_only_its_times(mps, every):
    run, losses = train(mps, 80, every=every)
    assert mps.waited_s == 0
    assert run.scalars["train/loss"].tolist() == pytest.approx(losses)
    assert run.layers("forward_ms").empty and not run.layers("grad_norm").empty and not run.alerts
    assert not [key for key in run.scalars if key.startswith(("time/", "throughput/", "monitor/"))]
    assert run.meta["checks"]["non_finite"] == "passed"
    for key in ("time/step_ms", "forward_ms", "monitor/overhead"):
        assert "loss.item()" in run.meta["unavailable"][key]


def test_times_come_back_once_the_loop_waits_again(mps):
    run, _ = train(mps, 60, lambda step, where: step > 40 and where == "before forward", every=1)
    assert mps.waited_s == 0 and run.scalars.loc[:10, "time/step_ms"].isna().all()
    assert run.scalars.loc[40:, "time/step_ms"].tolist() == pytest.approx([83] * 21, abs=1)
    assert "monitor/overhead" not in run.scalars  # the cost of the first steps is unknown
    assert row(run, "backward_ms", 50) == pytest.approx({"0": 2, "1": 50}, abs=0.2)


def test_mps_gives_its_memory_without_a_peak(mps):
    run, _ = train(mps, 2, every=1)
    assert run.scalars.loc[2, ["memory/allocated_bytes", "memory/reserved_bytes"]].tolist() == [5, 9]
    assert run.meta["hardware"]["memory_bytes"] == 100
    assert "torch.mps" in run.meta["unavailable"]["memory/peak_since_start_bytes"]
