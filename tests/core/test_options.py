import threading
from pathlib import Path

import pytest
import torch

from deepseed_callbacks import DeepSeedCallback, watch
from deepseed_callbacks.core.options import Options
from tests.support import llama, mlp, train_step, watched


def _watch(model=None, **options):
    model = model or mlp()
    return watch(model, torch.optim.SGD(model.parameters(), lr=0.1), **options)


@pytest.mark.parametrize("make", [_watch, DeepSeedCallback])
@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"logdir": "x"}, TypeError, "no option 'logdir'. Did you mean 'log_dir'"),
        ({"evrey": 2}, TypeError, "Did you mean 'every'"),
        ({"sinks": ["tensorbord"]}, ValueError, "no sink 'tensorbord'. Did you mean 'tensorboard'"),
        ({"sinks": [3]}, TypeError, "neither a sink's name nor an instance"),
        ({"every": 0}, ValueError, "every=0: expected 'auto' or a whole number of at least 1"),
        ({"every": 2.5}, ValueError, "whole number"),
        ({"every": True}, TypeError, "whole number"),
        ({"overhead_budget": 5}, ValueError, "0.01 for 1%"),
        ({"overhead_budget": float("nan")}, ValueError, "0.01 for 1%"),
        ({"start_step": -1}, ValueError, "at least 0"),
        ({"token_budget": float("inf")}, ValueError, "whole number"),
        ({"layers": [3]}, TypeError, "glob patterns"),
        ({"log_dir": "s3://bucket/run"}, ValueError, "local directory"),
        ({"strict": "maybe"}, ValueError, "True or False"),
    ],
)
def test_a_wrong_option_raises_at_construction(make, options, error, says):
    with pytest.raises(error, match=says):
        make(**options)


@pytest.mark.parametrize("option", ["layers", "gates"])
def test_a_pattern_that_matches_nothing_names_the_nearest_module(option):
    with pytest.raises(ValueError, match=rf"{option} pattern 'model.layer.1' .* Did you mean 'model.layers.1'"):
        _watch(llama(), **{option: ["lm_head", "model.layer.1"]})


def test_options_come_from_the_environment_unless_given():
    environ = {
        "DEEPSEED_EVERY": "5",
        "DEEPSEED_LAYERS": "a.*, b",
        "DEEPSEED_TOKEN_BUDGET": "1e9",
        "DEEPSEED_STRICT": "Yes",
    }
    environ |= {"DEEPSEED_SINKS": "TensorBoard", "DEEPSEED_LOG_DIR": "here", "DEEPSEED_TOTAL_STEPS": ""}
    assert Options.parse({"every": 2}, environ) == Options(
        every=2,
        layers=("a.*", "b"),
        token_budget=10**9,
        strict=True,
        sinks=("tensorboard",),
        log_dir=Path.cwd() / "here",
    )
    with pytest.raises(ValueError, match="DEEPSEED_EVERY='often'"):
        Options.parse({}, {"DEEPSEED_EVERY": "often"})


def test_a_misspelt_variable_warns(monkeypatch, warned):
    monkeypatch.setenv("DEEPSEED_EVRY", "3")
    watched(mlp(), [])
    (warning,) = warned()
    assert "Did you mean 'DEEPSEED_EVERY'" in warning


def test_disabled_it_hooks_nothing_and_writes_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("DEEPSEED_DISABLE", "1")
    model, threads = mlp(), set(threading.enumerate())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watch(model, optimizer) as monitor:
        train_step(model, optimizer, monitor, torch.ones(2, 8))
        monitor.log({"eval/x": 1})
        monitor.epoch_end()
        assert not model._forward_hooks and set(threading.enumerate()) <= threads
    assert monitor.log_dir is None and not list(tmp_path.iterdir())


def test_swapped_or_missing_arguments_are_named():
    model = mlp()
    with pytest.raises(TypeError, match=r"torch\.nn\.Module first"):
        watch(torch.optim.SGD(model.parameters(), lr=0.1), model)
    with pytest.raises(TypeError, match="an optimizer"):
        watch(model)
