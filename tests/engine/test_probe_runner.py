import pytest
import torch

from deepseed_callbacks.engine import probe_runner
from deepseed_callbacks.instrument.step import Cadence
from deepseed_callbacks.probes.base import Probe
from tests.golden.jobs import record
from tests.support import mlp, watched


@pytest.mark.parametrize("job", ["loop", "loss_scaler", "nan_in_backward", "detached_layer"])
def test_the_order_of_the_probes_changes_nothing(job, monkeypatch, tmp_path_factory):
    expected = record(job)
    monkeypatch.chdir(tmp_path_factory.mktemp("reversed"))
    monkeypatch.setattr(probe_runner, "PROBES", probe_runner.PROBES[::-1])
    assert record(job) == expected


@pytest.mark.parametrize(("cadence", "steps"), [(Cadence.EVERY_STEP, [1, 2, 3, 4]), (Cadence.DEEP, [1, 4])])
def test_a_new_probe_runs_at_the_cadence_that_it_declares(cadence, steps, monkeypatch):
    class Rows(Probe):
        name, keys = "rows", ("mine/rows",)

        def forward_begin(self, step, batch):
            step.report("mine/rows", torch.tensor(batch.rows))

    Rows.cadence = cadence
    monkeypatch.setattr(probe_runner, "PROBES", [Rows])
    run = watched(mlp(), [torch.ones(5, 8)] * 4, every=3)
    assert run.scalars["mine/rows"].dropna().to_dict() == dict.fromkeys(steps, 5)
