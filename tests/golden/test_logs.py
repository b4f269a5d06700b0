"""Whole run logs, compared with stored ones, so that a restructuring cannot change a number or an alert unnoticed."""

import json

import pytest

from tests.golden.jobs import JOBS, LOGS, record


def leaves(value, path=()):
    """Every number and string in nested JSON data, by its path."""
    if not isinstance(value, dict | list):
        return {path: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, child in children for at, leaf in leaves(child, (*path, key)).items()}


@pytest.mark.parametrize("name", JOBS)
def test_the_run_log_is_unchanged(name):
    stored = [json.loads(line) for line in (LOGS / f"{name}.jsonl").read_text().splitlines()]
    # The tolerance is for CPUs whose matrix kernels round differently.
    expected = {
        path: pytest.approx(leaf, rel=1e-4, abs=1e-9) if isinstance(leaf, float) else leaf
        for path, leaf in leaves(stored).items()
    }
    assert leaves(record(name)) == expected
