"""Runs that a release wrote, which every later version must open whole. Never rewrite the files in `stored/`.

`version-1` is a gated Llama on two ranks. It ran to step 5, resumed from step 3, met a NaN at step 6, and was then
evaluated. `version-1.json` is its export.

`version-1-light` has sparse records: most of its steps hold only the loss, the step time and the sample rate.
`version-1-callbacks.pickle` holds both callbacks and a record, as a framework or a user's sink may have pickled them.
"""

import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest

from deepseed_callbacks import Alert, DeepSeedCallback, DeepSeedLightningCallback, Record, load_run
from deepseed_callbacks.cli import main
from deepseed_callbacks.views.export import figures

STORED = Path(__file__).parent / "stored"
LAYERS = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]
either_form = pytest.mark.parametrize("name", ["version-1", "version-1.json"])


def lines(segment):
    return [
        json.loads(line) for line in (STORED / "version-1" / f"deepseed-000{segment}.jsonl").read_text().splitlines()
    ]


def numbers(values):
    return [math.nan if value is None else float(value) for value in values]


@either_form
def test_every_stored_value_comes_back(name):
    run = load_run(STORED / name)
    records = [line for line in lines(1) if line.get("step", 99) <= 3] + [*lines(2), *lines(3)]
    records = [line for line in records if "step" in line]
    assert [record["step"] for record in records] == [1, 2, 3, 4, 5, 6, 6]
    for record in records:
        step, scalars = record["step"], record["scalars"]
        np.testing.assert_array_equal(run.scalars.loc[step, list(scalars)], numbers(scalars.values()))
        for key, values in record.get("layers", {}).items():
            np.testing.assert_array_equal(run.layers(key).reindex(columns=LAYERS).loc[step], numbers(values))
        for key, values in record.get("ranks", {}).items():
            np.testing.assert_array_equal(
                run.ranks(key).reindex(columns=[0, 1]).loc[step][: len(values)], numbers(values)
            )
        for key, rows in record.get("bins", {}).items():
            assert run.bins(key).loc[step].to_numpy().tolist() == [row for row in rows if row]


@either_form
def test_the_resume_the_alert_and_the_facts_are_kept(name):
    run = load_run(STORED / name)
    assert run.layers("grad_norm").index.tolist() == [1, 3, 4, 6]  # the first start's step 5 was replaced
    assert run.scalars.loc[5, "train/loss"] == 3.881486547404322 and run.scalars.loc[6, "eval/accuracy"] == 0.75
    assert [(a.kind, a.severity, a.step, a.layer, a.rank) for a in run.alerts] == [
        ("non_finite", "error", 6, LAYERS[2], 1)
    ]
    assert (run.meta["state"], run.meta["layers"], run.meta["sharding"]["kind"]) == ("finished", LAYERS, "DDP")
    assert "damaged_lines" not in run.meta and "NVIDIA" in run.meta["unavailable"]["gpu/power_w"]


def test_the_commands_take_it(capsys):
    run = str(STORED / "version-1")
    assert main(["status", run, "--json"]) == 0 and json.loads(capsys.readouterr().out)["step"] == 6
    assert main(["plan", "--from-run", run, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["config"]["model"]["n_layers"] == 2
    assert main(["report", run, "-o", "report.html"]) == 0 and "model.layers.1" in Path("report.html").read_text()


def test_a_run_with_sparse_records_opens_whole(capsys):
    folder = STORED / "version-1-light"
    run = load_run(folder)
    records = [line for line in map(json.loads, (folder / "deepseed-0001.jsonl").open()) if "step" in line]
    for record in records:
        scalars = record["scalars"]
        np.testing.assert_array_equal(run.scalars.loc[record["step"], list(scalars)], numbers(scalars.values()))
    assert run.scalars[["time/step_ms", "time/data_ms", "train/lr"]].count().tolist() == [200, 104, 22]
    assert run.layers("grad_norm").shape == (9, 3) and "damaged_lines" not in run.meta
    assert [(alert.kind, alert.step) for alert in run.alerts] == [("non_finite", 190)]
    assert main(["status", str(folder), "--json"]) == 0 and json.loads(capsys.readouterr().out)["step"] == 200
    assert main(["report", str(folder), "-o", "report.html"]) == 0
    assert {"step_time", "throughput", "gradient_norm"} <= figures(run._history).keys()


def test_pickled_callbacks_and_records_load():
    for_trainer, for_lightning, record = pickle.loads((STORED / "version-1-callbacks.pickle").read_bytes())
    assert record == Record(3, 1.5, {"train/loss": 2.0}, alerts=(Alert("stall", "warning", 3),))
    assert (type(for_trainer), type(for_lightning)) == (DeepSeedCallback, DeepSeedLightningCallback)
    for callback in (for_trainer, for_lightning):
        assert (callback._run.options.every, callback._run.options.on_alert, callback.log_dir) == (7, "stop", None)
        callback._run.close()
