"""The rules about time."""

import pytest

from deepseed_callbacks.core.signals import CpuWait
from tests.alerts.bench import BLOCKS, Bench, by_rank, times


def test_a_slow_loader_is_raised_once_with_its_numbers():
    alert = Bench().feed(times(data=99), 300).only("data_bottleneck")
    assert alert.message == "step 12: 50% of the time goes to waiting for data: 99 ms of a 198 ms step"


def test_workers_that_deliver_in_bursts_are_a_bottleneck_and_an_epochs_start_is_not():
    assert Bench().feed(lambda step: times(data=600 * (step % 4 == 0)), 100).only("data_bottleneck").step == 32
    assert Bench().feed(lambda step: times(data=3000 * (step % 25 == 0)), 300).alerts == []


def test_a_wait_of_a_millisecond_is_not_worth_an_alert():
    assert Bench().feed(times(1.0, 0.2, 0.2, 0.1, 0.1), 300).alerts == []


def test_a_slowdown_names_the_phase_and_is_raised_once():
    alert = Bench().feed(times(), 102).feed(times(optimizer=208), 500).only("slowdown")
    assert (alert.step, alert.severity) == (122, "warning")
    assert "3.0 times the earlier 100 ms; optimizer time grew most, from 8 ms to 208 ms" in alert.message


def without_phases(scalars):
    return {key: scalars[key] for key in ("time/step_ms", "time/data_ms")}


@pytest.mark.parametrize(
    ("slow", "ending"),
    [
        (times(optimizer=208), "; optimizer time grew most, from 8 ms to 208 ms"),
        (without_phases(times(data=201)), "; data time grew most, from 1 ms to 201 ms"),
        (without_phases(times(data=2, optimizer=207)), "3.0 times the earlier 100 ms"),
    ],
)
def test_where_phases_are_sampled_a_slowdown_names_the_right_phase_or_none(slow, ending):
    bench = Bench().feed(lambda step: times() if step % 32 == 5 else without_phases(times()), 102).feed(slow, 30)
    (alert,) = (alert for alert in bench.alerts if alert.kind == "slowdown")
    assert alert.message.endswith(ending)


def test_a_gradual_slowdown_is_found_against_the_whole_run():
    assert Bench().feed(lambda step: times(backward=60 + step / 40), 5000).only("slowdown").severity == "warning"


def test_longer_sequences_are_no_slowdown():
    def step_of(tokens, ms):
        return times(backward=ms - 40) | {"throughput/tokens_per_s": tokens * 1000 / ms}

    assert Bench().feed(step_of(1000, 100), 100).feed(step_of(4000, 700), 200).alerts == []


def test_a_busy_machine_is_noted_without_a_warning():
    bench = Bench().feed(times(), 102)
    alert = bench.feed(times(3, 90, 180, 24, 3), 200, signals={0: {"cpu_wait": CpuWait(0.198, 0.3)}}).only("slowdown")
    assert alert.severity == "info" and "66% of the time" in alert.message


def test_a_slowdown_beyond_what_a_busy_machine_explains_is_a_warning():
    bench = Bench().feed(times(), 102).feed(times(forward=530), 30, signals={0: {"cpu_wait": CpuWait(0.18, 0.6)}})
    assert bench.only("slowdown").severity == "warning"


SIBLINGS = {0: {"layer_groups": [[1, 2, 3, 4, 5]]}}


def layer_times(slow=()):
    return {"forward_ms": {"embed": 0.1, "head": 40.0} | dict.fromkeys(BLOCKS, 2.0) | dict(slow)}


def test_a_slow_layer_is_compared_only_with_its_siblings():
    bench = Bench().feed(signals=SIBLINGS, layers=layer_times()).feed({}, 20, layers=layer_times({"layers.3": 12.0}))
    assert bench.only("slow_layer").message == (
        "step 4: layers.3 takes 12 ms in forward, against 2 ms for 4 layers of the same build"
    )


def test_delays_that_fall_on_any_layer_name_none():
    bench = Bench().feed(signals=SIBLINGS)
    for _ in range(2000):
        bench.feed(layers=layer_times({name: 10.0 for name in BLOCKS if bench.random.random() < 0.25}))
    assert bench.alerts == []
    assert bench.feed({}, 3, layers=layer_times({"layers.0": 60.0})).only("slow_layer").layer == "layers.0"


STRAGGLERS = {
    "DDP, slow forward": (times(backward=160), times(forward=130)),
    "sharded, slow loader": (times(forward=130), times(data=41, other=61)),
    "slow backward": (times(backward=160) | {"time/comm_ms": 105}, times(backward=160) | {"time/comm_ms": 5}),
}


@pytest.mark.parametrize("case", STRAGGLERS)
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_straggler_is_the_rank_that_does_not_wait(case, ranks):
    waiting, slow = STRAGGLERS[case]
    bench = Bench(ranks).feed(waiting, 200, ranks=by_rank(waiting, slow, *[waiting] * (ranks - 2)))
    assert bench.found() == [("straggler", 18, None, 1)]


def test_ranks_that_take_turns_to_be_slow_are_no_stragglers():
    bench, pair = Bench(2), list(STRAGGLERS["DDP, slow forward"])
    for _ in range(500):
        bench.random.shuffle(pair)
        bench.feed(pair[0], ranks=by_rank(*pair))
    assert bench.alerts == []


def test_a_rank_that_only_waits_for_a_core_is_no_straggler():
    waiting, slow = STRAGGLERS["DDP, slow forward"]
    assert Bench(2).feed(waiting, 200, {1: {"cpu_wait": CpuWait(0.1, 0.2)}}, ranks=by_rank(waiting, slow)).alerts == []


def test_one_ranks_slow_loader_is_named_with_its_rank():
    bench = Bench(2).feed(times(backward=260), 15, ranks=by_rank(times(backward=260), times(data=201)))
    assert bench.found() == [("data_bottleneck", 12, None, 1)]


def test_only_sustained_throttling_is_reported():
    def state(throttled):
        return {"gpu/throttled": {0: 0, 1: throttled}, "gpu/temperature_c": {0: 60, 1: 91}}

    bench = Bench(2).feed({}, 4, ranks=state(1)).feed(ranks=state(0)).feed({}, 50, ranks=state(1))
    assert bench.found() == [("gpu_throttled", 10, None, 1)] and "91 C" in bench.alerts[0].message


def test_a_stall_comes_once_from_the_background_with_the_stack_and_a_rate_of_zero():
    bench = Bench().feed(times(), 20)
    bench.wait(29)
    assert bench.ticked == []
    bench.wait(100)
    alert = bench.only("stall")
    assert alert.step == 21 and "test_a_stall_comes_once" in alert.hint
    zero = {"progress/steps_per_s": 0, "progress/tokens_per_s": 0}
    assert [(record.step, record.scalars) for record in bench.ticked] == [(20, zero)] * 2
    bench.feed(times(), 5).wait(40)
    assert [alert.step for alert in bench.alerts] == [21, 26]


def test_a_stall_names_the_phase():
    bench = Bench().feed(times(), 20)
    bench.wait(40)
    assert "is in the data phase, in " in bench.only("stall").message


@pytest.mark.parametrize(
    ("step_ms", "phase", "limit_s"), [(20_000, "data", 200), (100, "idle", 600), (None, "data", 600)]
)
def test_long_steps_pauses_and_the_first_step_get_a_longer_stall_limit(step_ms, phase, limit_s):
    bench = Bench().feed({"time/step_ms": step_ms}, 5 if step_ms else 0)
    bench.heartbeat.phase = phase
    bench.wait(limit_s - 2)
    assert bench.alerts == []
    bench.wait(4)
    assert bench.only("stall").step == bench.step + 1


def test_writing_a_checkpoint_and_a_finished_run_are_no_stall():
    def save_model(bench):
        bench.wait(300)

    writing, finished = Bench().feed(times(), 5), Bench(total_steps=5).feed(times(), 5)
    save_model(writing)
    finished.wait(2000)
    assert writing.ticked == finished.ticked == []
