"""Keeps both trackers on loopback, and out of the developer's home."""

import os

import pytest

for name in ("MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID", "WANDB_API_KEY", "KAGGLE_KERNEL_RUN_TYPE"):
    os.environ.pop(name, None)


@pytest.fixture
def wandb_home(tmp_path, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.setenv("NETRC", str(tmp_path / "wandb-home" / "netrc"))
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))


@pytest.fixture
def no_charts(monkeypatch):
    """Skips the charts, which take seconds to draw."""
    for tracker in ("mlflow.MLflowSink", "wandb.WandbSink"):
        monkeypatch.setattr(f"deepseed_callbacks.sinks.trackers.{tracker}.upload_charts", lambda *_: iter(()))


@pytest.fixture
def no_pauses(monkeypatch):
    """Sends and retries without their usual pauses."""
    monkeypatch.setattr("deepseed_callbacks.pipeline.metrics_worker._PERIOD_S", 0.05)
    monkeypatch.setattr("deepseed_callbacks.sinks.worker._PERIOD_S", 0.05)
    monkeypatch.setattr("deepseed_callbacks.sinks.trackers.worker._PERIOD_S", 0.05)
    monkeypatch.setattr("deepseed_callbacks.sinks.trackers.worker._UPLOAD_INTERVAL_S", 0)
    monkeypatch.setattr("deepseed_callbacks.sinks.trackers.uploader._FIRST_RETRY_S", 0.05)
