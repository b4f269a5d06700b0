"""Downsampling keeps spikes, dips and non-finite values."""

import numpy as np
import pytest

from deepseed_callbacks.runs.downsample import keep_indices, pool_rows


def noise(*shape):
    return np.random.default_rng(0).uniform(0.9, 1.1, shape)


def cell(pooled, step, column=0):
    (row,) = np.flatnonzero((pooled.first_steps <= step) & (step <= pooled.last_steps))
    return pooled.values[row, column]


def pool(values, limit, **options):
    return pool_rows(np.arange(len(values)), values, np.ones(values.shape, dtype=bool), limit, **options)


@pytest.mark.parametrize("count", [0, 1, 50])
def test_a_short_line_is_kept_whole(count):
    assert keep_indices(noise(count), 50).tolist() == list(range(count))


@pytest.mark.parametrize("count", [51, 52, 997, 100_000])
def test_a_downsampled_line_keeps_its_ends_a_spike_a_dip_and_a_nan(count):
    values = noise(count)
    values[[20, 21, 22]] = 1e6, -1e6, np.nan
    kept = keep_indices(values, 50).tolist()
    assert {0, 20, 21, 22, count - 1} <= set(kept)
    assert len(kept) <= 50
    assert kept == sorted(set(kept))


def test_a_line_of_nothing_but_nan_is_bounded_too():
    assert len(keep_indices(np.full(10_000, np.nan), 50)) <= 50


def test_a_limit_too_small_to_keep_spikes_is_refused():
    with pytest.raises(ValueError, match="at least 5"):
        keep_indices(noise(10), 4)


def test_pooled_rows_cover_every_step_once():
    pooled = pool(noise(1001, 2), 30)
    assert len(pooled.values) == 30
    assert [*pooled.first_steps, 1001] == [0, *(pooled.last_steps + 1)]


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("limit", [20, 500])
@pytest.mark.parametrize("odd", [50.0, 0.02, 0.0, np.nan, np.inf, -np.inf])
def test_a_pooled_cell_keeps_its_outlier(odd, limit, log):
    values = noise(1000, 2)
    values[333, 0] = odd
    pooled = pool(values, limit, log=log)
    np.testing.assert_equal(cell(pooled, 333), odd)
    assert 0.9 <= cell(pooled, 333, column=1) <= 1.1


def test_a_zero_does_not_hide_a_spike_beside_it():
    values = noise(1000, 1)
    values[[333, 334], 0] = 0.0, 1e4
    assert cell(pool(values, 20, log=True), 333) == 1e4


def test_an_absent_value_is_neither_nan_nor_zero():
    values = noise(100, 1)
    values[:15] = np.nan
    pooled = pool_rows(np.arange(100), values, ~np.isnan(values), 10)
    assert pooled.measured[:, 0].tolist() == [False] + [True] * 9
    assert pooled.values[1, 0] in values[15:20]
