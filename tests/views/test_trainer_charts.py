"""The charts of what trainers log, of named phases, of shares of the step, and of an alert's own cell."""

import io
import warnings

import pytest
from matplotlib.image import imread

from deepseed_callbacks.core.schema import Alert, Record
from deepseed_callbacks.runs.status import status_of
from deepseed_callbacks.views import export, layers, speed, training
from deepseed_callbacks.views.chart import Choices
from deepseed_callbacks.views.layer_shares import time_by_layer
from deepseed_callbacks.views.overview import overview
from deepseed_callbacks.views.pages import VIEWS, draw_chart, draw_view
from tests.views.logs import decoder_layers, deep_record, history_of

DEFAULTS = Choices()
LAYERS = ["embed", "block", "activation"]


def traces(chart):
    return {trace.get("name"): trace for trace in chart.figure["data"]}


def policy_step(step):
    """Odd steps generate for 200 ms and are deep. The rest of every step takes 100 ms."""
    times = {"data": 1.0, "forward": 30.0, "backward": 60.0, "optimizer": 8.0, "other": 1.0 + 200 * (step % 2)}
    scalars = {f"time/{phase}_ms": ms for phase, ms in times.items()} | {"time/step_ms": sum(times.values())}
    scalars |= {"train/loss": 0.0, "train/reward": step / 10}
    if step % 2 == 0:
        return Record(step, step, scalars)
    scalars |= {"phase/<b>generate_ms": 200.0, "time/unattributed_ms": 20.0, "memory/parameters_bytes": 8.0}
    per_layer = {"forward_ms": {"embed": 1.0, "block": 19.0}, "backward_ms": {"embed": 3.0, "block": 47.0}}
    return Record(step, step, scalars, per_layer)


@pytest.fixture
def policy(tmp_path):
    return history_of(tmp_path, map(policy_step, range(1, 9)), LAYERS)


def test_reward_is_the_headline_and_the_top_panel(policy):
    tiles = overview(policy, status_of(policy, 9))["headlines"]
    assert (tiles[0]["label"], tiles[0]["value"]) == ("Reward", "0.8") and "Loss" not in str(tiles)
    drawn = traces(training.training_loss(policy, DEFAULTS))
    assert (drawn["Reward"]["yaxis"], drawn["Reward"]["y"][-1], drawn["Loss"]["yaxis"]) == ("y", 0.8, "y2")


def test_a_named_phase_is_taken_out_of_other_and_counts_as_zero_where_it_did_not_run(policy):
    chart = speed.step_time(policy, DEFAULTS)
    tops = {name: trace["y"][:2] for name, trace in traces(chart).items()}
    assert (tops["Optimizer"], tops["Phase: &lt;b&gt;generate"], tops["Other"]) == ([99, 99], [299, 99], [300, 100])
    assert "Forward 15% · Backward 30% · Optimizer 4% · Phase: <b>generate 50%" in chart.subtitle


def test_layers_and_the_time_in_no_layer_are_shares_of_the_mean_step(policy):
    chart = time_by_layer(policy, DEFAULTS)
    shares = {name: trace["x"] for name, trace in traces(chart).items()}
    assert traces(chart)["Forward"]["y"] == ["embed", "block", "(in no layer)"]
    assert shares == {
        "Forward": [1 / 200, 19 / 200, None],
        "Backward": [3 / 200, 47 / 200, None],
        "In no layer": [None, None, 20 / 200],
    }
    assert "33.0% of the step. 10.0% of the step is in no layer" in chart.subtitle


def test_every_logged_metric_can_be_seen_and_trls_main_ones_come_first(tmp_path):
    keys = [*(f"train/m{n}" for n in range(9)), "mine", "train/kl"]
    measured = {"train/lr": 1.0, "eval/f1": 1.0, "phase/a_ms": 1.0}
    history = history_of(tmp_path, [Record(1, 0.0, dict.fromkeys(keys, 2.0) | measured)])
    groups = [key for key, _ in training.logged_metrics(history, DEFAULTS).controls[0].options]
    shown = [name for key in groups for name in traces(training.logged_metrics(history, Choices(logged=key)))]
    assert shown == ["kl", *(f"m{n}" for n in range(9)), "mine"]


def test_an_alert_between_deep_steps_gets_its_own_cell_and_a_link_to_it(tmp_path):
    alert = Alert("non_finite", "error", 50, "activation", message="NaN")
    deep = [Record(n, n, {"memory/parameters_bytes": 8.0}, {"grad_norm": {"embed": 1.0}}) for n in (1, 33, 65)]
    history = history_of(tmp_path, [*deep, Record(50, 50, alerts=(alert,))], LAYERS)
    figure = draw_chart(layers.gradient_norm, history, DEFAULTS).figure
    cells, mark = figure["data"]
    assert (cells["x"], cells["y"]) == (["1", "33", "50", "65"], ["embed", "activation"])
    assert cells["customdata"] == [[1, 1, None, 1], [None] * 4]
    assert (mark["x"], mark["y"]) == (["50"], ["activation"])
    label, flag = figure["layout"]["annotations"]
    assert (label["text"], flag["x"]) == ("Step 50: Non-finite value in activation", 2)
    link = overview(history, status_of(history, 0))["findings"][0]["link"]
    assert link == {"view": "layers", "chart": "gradient_norm", "steps": [1, 65], "label": label["name"]}


@pytest.mark.parametrize(
    ("kind", "chart"),
    [
        ("slow_layer", "forward_time"),
        ("attention_collapse", "entropy_heatmap"),
        ("attention_logit_growth", "logit_heatmap"),
        ("gate_saturation", "gate_heatmap"),
        ("expert_collapse", "expert_imbalance"),
    ],
)
def test_a_findings_link_leads_to_a_chart_of_its_subject_that_has_its_label(tmp_path, kind, chart):
    names = decoder_layers()
    history = history_of(
        tmp_path, [deep_record(1, names), Record(7, 7, alerts=(Alert(kind, "warning", 7, names[2]),))], names
    )
    link = overview(history, status_of(history, 0))["findings"][0]["link"]
    (drawn,) = draw_view(VIEWS[link["view"]], history, Choices(window=tuple(link["steps"])), [chart])
    assert link["chart"] == chart and link["label"] in [
        each.get("name") for each in drawn["figure"]["layout"]["annotations"]
    ]


def test_control_characters_are_spelled_out_and_a_picture_of_any_script_gives_no_warning(tmp_path, caplog):
    names = ["\x1b[31mred", "学习层"]
    alert = Alert("non_finite", "error", 1, names[0], message=f"in {names[0]}")
    record = Record(1, 0.0, layers={"grad_norm": dict.fromkeys(names, 1.0)}, alerts=(alert,))
    history = history_of(tmp_path, [record], names, model={"name": "模型"})
    assert layers.gradient_norm(history, DEFAULTS).figure["layout"]["yaxis"]["ticktext"] == [r"\x1b[31mred", "学习层"]
    assert "\x1b" not in "".join(
        overview(history, status_of(history, 0))["findings"][0][k] for k in ("place", "message")
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert imread(io.BytesIO(export.png(history, "gradient_norm"))).std() > 0
