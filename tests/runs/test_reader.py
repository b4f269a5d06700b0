"""The reader's fast path and lazy reads give the same values as a plain JSON parser."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest

from deepseed_callbacks import Alert, Record
from deepseed_callbacks.runs import logformat
from deepseed_callbacks.runs.reader import RunReader
from tests.views.logs import append, history_of, write_run

LAYERS = ["a", "b"]
ODD_KEYS = ["eval/top1", "eval/top5", "eval/f", "eval/f1", "a,b", "a}b", 'q"', "é", "layers", "x:[", "back\\slash"]


def varied_records(seed, count):
    draw = random.Random(seed)

    def value():
        return draw.choice([draw.random(), -draw.random() * 1e-30, 7, 1e300, 0.0, math.nan, math.inf, -math.inf])

    for at in range(count):
        step = at // 2 + 1  # two records per step, to check that the later one wins
        keys = draw.choice([["train/loss"], ["train/loss", "train/lr"], [draw.choice(ODD_KEYS)], []])
        metric = draw.choice(["grad_norm", "forward_ms", *ODD_KEYS])
        deep = draw.random() < 0.3
        yield Record(
            step,
            at + 0.5,
            {key: value() if draw.random() < 0.2 else draw.random() for key in keys},
            {metric: {draw.choice(LAYERS): value()}} if deep else {},
            {metric: {"b": (value(), 1.0)}} if deep else {},
            {metric: {draw.randrange(3): value()}} if draw.random() < 0.2 else {},
            (Alert("stall", "error", step),) if draw.random() < 0.003 else (),
        )


def contents(history):
    """The history's whole content as text, so that NaN compares equal to NaN."""

    def grid(table):
        steps, labels, values = table.arrays()
        return steps.tolist(), sorted(zip(labels, values.T.tolist(), strict=True)), sorted(table.measured_nan.items())

    return repr(
        [
            [column.tolist() for column in history.times.arrays()],
            {key: [column.tolist() for column in series.arrays()] for key, series in sorted(history.scalars.items())},
            [{key: grid(table) for key, table in sorted(grids.items())} for grids in (history.layers, history.ranks)],
            {
                key: sorted((step, dict(row)) for step, row in bins.items())
                for key, bins in sorted(history.bins.items())
            },
            history.alerts,
        ]
    )


def read(directory, **options):
    reader = RunReader(directory, **options)
    reader.refresh()
    return reader.history


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_scalars_are_those_that_were_written_and_the_rest_equals_an_eager_read(ending):
    records = list(varied_records(0, 5000))
    path = logformat.segment_path(write_run(Path("run"), records, LAYERS), 1)
    path.write_bytes(path.read_bytes().replace(b"\n", ending))
    history = read(path.parent)
    for key in ["train/loss", *ODD_KEYS]:
        expected = {record.step: record.scalars[key] for record in records if key in record.scalars}
        np.testing.assert_array_equal(history.scalars[key].arrays(), [list(expected), list(expected.values())])
    assert contents(history) == contents(read(path.parent, eager=True))
    assert "damaged_lines" not in history.meta


def test_following_a_run_through_a_resume_equals_reading_it_afterwards():
    records, run = list(varied_records(1, 1200)), write_run(Path("run"), (), LAYERS)
    reader = RunReader(run)
    for start in range(0, 1200, 150):
        append(run, records[start : start + 150], LAYERS)
        reader.refresh()
    resumed = [logformat.encode_record(record, ["b", "a"]) for record in list(varied_records(2, 900))[798:]]
    logformat.segment_path(run, 2).write_bytes(logformat.encode_header(400, {"layers": ["b", "a"]}) + b"".join(resumed))
    reader.refresh()
    assert reader.history.times.arrays()[0][-1] == 450
    assert contents(reader.history) == contents(read(run, eager=True))


def test_a_run_with_hundreds_of_keys_that_come_and_go_loses_none():
    records = [Record(n, 0.0, {"x": n, f"eval/task{n % 300}": -n}) for n in range(1, 701)]
    history = history_of(Path("run"), records)
    assert history.scalars["x"].arrays()[1].tolist() == list(range(1, 701))
    assert history.scalars["eval/task299"].arrays()[1].tolist() == [-299, -599]
    assert contents(history) == contents(read(Path("run"), eager=True))


@pytest.mark.parametrize("count", [1, 7, 1500, 9999])
def test_the_last_values_are_found_without_reading_them_all(count):
    history = history_of(Path("run"), [Record(step, 0.0, {"x": step / 4}) for step in range(1, 3001)])
    assert history.scalars["x"].last(count).tolist() == [step / 4 for step in range(1, 3001)][-count:]


@pytest.mark.parametrize(
    ("intact", "damaged", "lost"),
    [
        (b"50.25", b"5.0.25", "scalar"),
        (b'"step":50,', b'"step":5-0,', "scalar"),
        (b"50.5,", b"5x.5,", "layer"),
        (b"50.5,", b"", "layer"),
        (b"[50.75", b"[[50.75", "bins"),
    ],
)
def test_damage_found_by_a_lazy_read_affects_only_its_own_line_and_is_reported(intact, damaged, lost):
    records = [
        Record(n, 0.0, {"x": n + 0.25}, {"y": {"a": n + 0.5, "b": 1.0}}, {"z": {"a": (n + 0.75,)}})
        for n in range(1, 101)
    ]
    path = logformat.segment_path(write_run(Path("run"), records, LAYERS), 1)
    path.write_bytes(path.read_bytes().replace(intact, damaged))
    history = read(path.parent)
    kept = {
        "scalar": history.scalars["x"].arrays()[0].tolist(),
        "layer": history.layers["y"].arrays()[0].tolist(),
        "bins": [step for step, rows in history.bins["z"].items() if rows],
    }
    assert kept[lost] == [step for step in range(1, 101) if step != 50]
    assert history.meta["damaged_lines"] == ["deepseed-0001.jsonl:51"]


def test_a_log_that_another_tool_has_respaced_opens():
    path = logformat.segment_path(write_run(Path("run"), varied_records(3, 200), LAYERS), 1)
    before = contents(read(path.parent))
    path.write_text("".join(json.dumps(json.loads(line)) + "\n" for line in path.read_text().splitlines()))
    assert contents(read(path.parent)) == before


def test_a_compact_history_keeps_seven_digits_at_any_size():
    rows = [[1 / 3, 0.0], [1e300, 1.0], [1.0, 1e-60]]
    records = [Record(n, 0.0, {"x": 1.0}, {"y": dict(zip(LAYERS, row, strict=True))}) for n, row in enumerate(rows, 1)]
    history = read(write_run(Path("run"), records, LAYERS), compact=True)
    np.testing.assert_allclose(history.layers["y"].arrays()[2], rows, rtol=1e-7)
