"""The examples in CONTRIBUTING.md work as they are written."""

import re

import torch

from deepseed_callbacks.alerts import engine, rule
from deepseed_callbacks.engine import probe_runner
from deepseed_callbacks.probes import base
from deepseed_callbacks.views import chart, plot
from tests.support import ROOT, llama, watched


def test_the_metric_the_alert_and_the_chart(monkeypatch):
    names = {**vars(base), **vars(rule), **vars(plot)}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text("utf-8"), re.S):
        exec(example, names)
    monkeypatch.setattr(probe_runner, "PROBES", [*probe_runner.PROBES, names["LongestSequence"]])
    monkeypatch.setattr(engine, "RULES", [names["MostlyPadding"]])
    ids, mask = torch.ones(2, 20, dtype=torch.long), (torch.arange(20) < torch.tensor([[2], [3]])).long()
    run = watched(llama(), [{"input_ids": ids, "attention_mask": mask, "labels": ids}] * 20, every=10)
    assert run.scalars["throughput/longest_sequence"].tolist() == [3] * 20
    assert [alert.message for alert in run.alerts] == ["step 20: 88% of the batch is padding"]
    assert set(names["padding"](run._history, chart.Choices()).figure["data"][0]["y"]) == {0.875}
