import pytest
import torch

from deepseed_callbacks import load_run, watch
from deepseed_callbacks.core.progress import Progress
from tests.support import EXACT, mlp


def _train(clock, steps, tokens, seconds, wait_first=0, **options):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watch(model, optimizer, log_dir="run", **EXACT | options) as monitor:
        clock.sleep(wait_first)
        for _ in range(steps):
            model(torch.ones(2, 8)).sum().backward()
            clock.sleep(seconds)
            optimizer.step()
            monitor.step(1.0, tokens=tokens)
        monitor.epoch_end()
    return load_run("run")


def test_after_a_resume_the_totals_carry_on_and_the_rate_starts_afresh(clock):
    _train(clock, 3, tokens=500_000, seconds=1)
    scalars = _train(clock, 2, tokens=100, seconds=1, start_step=2).scalars
    assert scalars["progress/tokens"].tolist() == [500_000, 1_000_000, 1_000_100, 1_000_200]
    assert scalars.loc[3, "throughput/tokens_per_s"] == 100
    assert _train(clock, 1, tokens=100, seconds=1, start_step=4).scalars["train/epoch"].dropna().to_dict() == {
        4: 1,
        5: 2,
    }


def test_skipping_batches_after_a_resume_does_not_enter_the_eta(clock):
    run = _train(clock, 10, tokens=1, seconds=2, wait_first=30, start_step=600, total_steps=1000)
    eta = run.scalars["progress/eta_s"].dropna()
    assert 601 not in eta and eta[610] == pytest.approx(780)
    assert run.scalars.loc[610, "progress/fraction"] == 0.61


def test_a_total_whose_start_is_unknown_is_absent(clock):
    run = _train(clock, 2, tokens=5, seconds=1, start_step=600)
    assert not {"progress/tokens", "train/epoch"} & set(run.scalars)
    assert "600 steps" in run.meta["unavailable"]["progress/tokens"]


def test_the_rate_forgets_what_is_older_than_five_minutes_and_the_fraction_stops_at_one():
    progress, clock = Progress(0, 0, 100_000, None), 0
    for step in range(1, 601):
        clock += 1 if step <= 500 else 10
        scalars = progress.advance(step, 100, clock)
    assert scalars["progress/eta_s"] == pytest.approx(400 * 10)
    assert progress.advance(601, 10**6, clock + 1) == {
        "progress/tokens": 1_060_000,
        "progress/steps_per_s": pytest.approx(31 / 301),
        "progress/tokens_per_s": pytest.approx(1_003_000 / 301),
        "progress/fraction": 1,
        "progress/eta_s": 0,
    }


def test_the_first_rate_after_a_resume_counts_only_new_tokens_even_when_the_total_is_unknown():
    for before in (1_000_000, None):
        progress = Progress(before, 0, None, None)
        assert "progress/tokens_per_s" not in progress.advance(601, 100, 30.0)
        assert progress.advance(602, 100, 31.0)["progress/tokens_per_s"] == 100


def test_the_eta_allows_for_evaluations_that_are_rarer_than_the_window():
    progress, clock, etas = Progress(0, 0, None, 20_000), 0.0, {}
    for step in range(1, 10_001):
        clock += 1 + 250 * (step % 1000 == 1 < step)
        etas[step] = progress.advance(step, None, clock).get("progress/eta_s")
    for step in (9001, 9002, 9500, 10_000):  # in, just after and long after an evaluation
        assert etas[step] == pytest.approx((20_000 - step) * 1.25, rel=0.03)


def test_a_stall_gives_zero_rates_and_is_left_out_of_the_eta():
    progress = Progress(0, 0, None, 1000)
    for step in range(1, 101):
        progress.advance(step, 10, step)
    assert progress.stall() == {"progress/steps_per_s": 0, "progress/tokens_per_s": 0}
    assert progress.advance(101, 10, 3700)["progress/eta_s"] == pytest.approx(899)
