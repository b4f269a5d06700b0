import pytest
import torch

from deepseed_callbacks.governor import Governor
from tests.support import mlp, watched


def _simulate(step_s, deep_cost_s, plain_cost_s, steps):
    governor, deep_steps = Governor("auto", 0.01), []
    for index in range(steps):
        deep = governor.is_deep(index)
        deep_steps += [index + 1] * deep
        governor.observe(deep, deep_cost_s if deep else plain_cost_s, step_s, 0.0)
    return governor, deep_steps


def test_a_fixed_interval_starts_with_the_first_step_of_this_start():
    run = watched(mlp(), [torch.ones(2, 8)] * 8, every=3, start_step=10)
    assert run.layers("grad_norm").index.tolist() == [11, 14, 17]


def test_long_steps_are_all_deep():
    assert _simulate(10.0, 0.02, 0.0002, 20)[1] == list(range(1, 21))


def test_short_steps_get_early_charts_and_then_hold_the_budget():
    governor, deep_steps = _simulate(0.05, 0.02, 0.0002, 5000)
    assert deep_steps[:6] == [1, 2, 3, 5, 9, 17]
    assert deep_steps[-1] - deep_steps[-2] == 128
    assert governor.overhead == pytest.approx((len(deep_steps) * 0.0198 + 5000 * 0.0002) / 250)
    assert governor.overhead < 0.01


def test_deep_steps_go_on_when_ordinary_steps_use_the_whole_budget():
    assert _simulate(0.001, 0.002, 0.0002, 5000)[1][-2:] == [3073, 4097]


def _deep_steps(step_s, steps):
    governor, deep_steps = Governor("auto", 0.01), []
    for index in range(steps):
        deep = governor.is_deep(index)
        deep_steps += [index + 1] * deep
        governor.observe(deep, 0.02 if deep else 0.0002, step_s(index + 1), 0.0)
    return deep_steps


def test_steps_that_turn_slower_get_a_few_deep_steps_at_once():
    deep_steps = _deep_steps(lambda step: 0.05 if step < 300 else 0.09, 320)
    assert deep_steps[-5:] == [257, 306, 307, 308, 309]


def test_such_looks_stay_a_small_part_of_the_cost_however_often_the_pace_changes():
    steady = _deep_steps(lambda step: 0.05, 50_000)
    assert len(steady) < len(_deep_steps(lambda step: 0.1 if step % 40 < 8 else 0.05, 50_000)) < 1.16 * len(steady)


def _kinds(step_s, steps, watched_s=0.0002, unwatched_s=0.00005, every="auto", on_gpu=False):
    """Each step's kind, where a deep one costs 15 ms and an ordinary one 1 ms. ``step_s`` is a function of the step."""
    governor, kinds = Governor(every, 0.01, may_lighten=True), []
    governor.device_overlaps = on_gpu
    while (index := len(kinds)) < steps:
        deep = governor.is_deep(index)
        if not deep and kinds[-1] in ("deep", "ordinary") and (count := governor.light_steps(index)):
            watches = governor.watches
            kinds += ["watched" if watches else "unwatched"] * count
            cost_s = count * (watched_s if watches else unwatched_s)
            governor.observe_light(count, cost_s, sum(map(step_s, range(index, index + count))), watches)
        else:
            kinds.append("deep" if deep else "ordinary")
            governor.observe(deep, 0.015 if deep else 0.001, step_s(index), 0.0)
    return governor, kinds


@pytest.mark.parametrize(("step_s", "commonest"), [(0.4, "ordinary"), (0.05, "watched"), (0.008, "unwatched")])
def test_the_budget_is_held_with_the_fullest_steps_that_it_allows(step_s, commonest):
    governor, kinds = _kinds(lambda _: step_s, 200_000)
    assert max(set(kinds), key=kinds[-1000:].count) == commonest
    assert governor.overhead < 0.01 and "deep" in kinds[-8192:] and "ordinary" in kinds[-1024:]


def test_the_first_steps_are_never_light_and_the_watch_outlasts_them():
    kinds = _kinds(lambda _: 0.001, 5000)[1]
    assert kinds.index("watched") == 65 and kinds.index("unwatched") > 1024
    assert [step for step, kind in enumerate(kinds, 1) if kind == "deep"][5:11] == [17, 33, 65, 129, 257, 513]


def test_ordinary_steps_keep_no_beat_that_an_epoch_could_share():
    kinds = _kinds(lambda _: 0.005, 100_000)[1]
    places = [index % 16 for index, kind in enumerate(kinds) if kind == "ordinary" and index > 1024]
    assert len(places) > 100 and max(map(places.count, range(16))) < len(places) / 8


@pytest.mark.parametrize(
    ("step_s", "on_gpu", "kept"), [(0.03, False, True), (0.015, False, False), (0.015, True, True), (0.01, True, False)]
)
def test_the_watch_is_kept_within_the_budget_or_on_a_gpu_twice_that(step_s, on_gpu, kept):
    assert ("unwatched" not in _kinds(lambda _: step_s, 5000, on_gpu=on_gpu)[1]) == kept


def test_a_fixed_interval_takes_no_light_step():
    assert set(_kinds(lambda _: 0.001, 2000, every=1000)[1]) == {"deep", "ordinary"}


def test_steps_are_full_again_once_they_have_become_long():
    kinds = _kinds(lambda index: 0.005 if index < 3000 else 1.0, 4000)[1]
    assert kinds[2999] == "unwatched" and set(kinds[3200:]) == {"deep", "ordinary"}
