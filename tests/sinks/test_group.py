"""How a run's sinks are told apart, and which of them get a thread."""

import threading

import pytest

from deepseed_callbacks import Sink
from deepseed_callbacks.sinks.factory import make_tracker
from deepseed_callbacks.sinks.group import SinkGroup
from tests.sinks.jobs import start


@pytest.mark.parametrize(("name", "class_name"), [("mlflow", "MLflowSink"), ("wandb", "WandbSink")])
def test_a_tracker_is_not_a_sink_and_keeps_the_name_that_its_drops_are_counted_under(name, class_name):
    tracker = make_tracker(name)
    assert not isinstance(tracker, Sink) and not hasattr(tracker, "write") and type(tracker).__name__ == class_name


def test_only_the_built_in_console_counts_as_printing_alerts():
    namesake = type("ConsoleSink", (Sink,), {"write": lambda self, record: None, "prints_alerts": True})()
    assert SinkGroup.create(["console"], ()).prints_alerts
    assert not SinkGroup.create([namesake, "tensorboard", "mlflow"], ()).prints_alerts


def test_installed_trackers_with_no_run_never_start_a_thread(monkeypatch):
    started, start_thread = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: started.append(self.name) or start_thread(self))
    monitor, step = start()
    with monitor:
        step()
    monitor.log({"eval/accuracy": 0.5})
    assert "deepseed-ConsoleSink" in started
    assert not {"deepseed-MLflowSink", "deepseed-WandbSink"} & set(started)
