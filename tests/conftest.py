"""Settings that every test shares: no telemetry, and no DeepSeed options from the developer's shell."""

import os

import pytest

from deepseed_callbacks.core import shutdown

pytest_plugins = ["pytester", "tests.plugin"]

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", NO_GCE_CHECK="true", TOKENIZERS_PARALLELISM="false")
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9",
)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the test models are tiny, and spinning workers disturb timings
for name in [name for name in os.environ if name.startswith("DEEPSEED_")]:
    del os.environ[name]


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` imports no other test, and so needs no tracker, browser or framework but transformers."""
    only_gpu = config.getoption("markexpr") == "gpu"
    return (only_gpu and collection_path.is_file() and collection_path.name != "test_cuda.py") or None


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEEPSEED_JOBS_DIR", str(tmp_path / "job-store"))  # `deepseed serve` shows the store's runs
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path.parent / "state"))  # where `deepseed serve` keeps its tokens


@pytest.fixture(autouse=True)
def _forget_mixed_precision():
    yield
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # transformers 4 leaves a Trainer's there for every later one


@pytest.fixture(autouse=True)
def _close_forgotten_monitors():
    yield
    for monitor in shutdown.open_monitors():
        monitor.close()


@pytest.fixture
def use_machine(monkeypatch):
    """Makes every run that starts in the test use the given clock and devices."""

    def use(machine):
        monkeypatch.setattr("deepseed_callbacks.frameworks.adapter.Adapter.make_machine", staticmethod(lambda: machine))
        return machine

    return use


@pytest.fixture
def clock(use_machine):
    """A clock that moves only when the test moves it."""
    from deepseed_callbacks.torch_utils.devices import Machine
    from tests.support import FakeClock

    return use_machine(Machine(FakeClock())).clock


@pytest.fixture
def warned(caplog):
    """DeepSeed's warnings so far, from any thread."""
    return lambda: [
        r.getMessage() for r in caplog.records if r.name == "deepseed_callbacks" and r.levelname == "WARNING"
    ]


@pytest.fixture
def no_saved_samples(monkeypatch):
    """For a job on fake tensors. Batches are still kept, but their thread, which may read values, saves none."""
    monkeypatch.setattr("deepseed_callbacks.pipeline.samples.SampleWriter.handle", lambda self, items: None)
