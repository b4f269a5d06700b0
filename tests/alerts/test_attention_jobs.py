"""The attention alerts in real training, and the example that compares gates."""

import subprocess
import sys

import torch

from benchmarks.attention import DISTILGPT2, batches, fine_tune, grow_head, load
from deepseed_callbacks import load_run
from tests.prerequisites import IS_TRANSFORMERS_4, require_model
from tests.support import ROOT, VOCABULARY, llama, watched


def attention_alerts(run):
    return [alert for alert in run.alerts if alert.kind.startswith("attention")]


def test_a_pretrained_models_sinks_raise_nothing_and_a_head_that_grows_is_named():
    require_model(DISTILGPT2)
    model, data = load(DISTILGPT2), batches(DISTILGPT2, 8, 1, 24, ragged=False)
    run = fine_tune(model, data, 1e-4, grow_head(model, 2, 3, first_step=7, factor=30.0), every=1, log_dir="run")
    assert run.bins("head_sink").loc[1].max(axis=None) > 0.9
    alerts = attention_alerts(run)
    grown = 8 if IS_TRANSFORMERS_4 else 7  # the random numbers differ, and with them the head's logits
    expected = [("attention_logit_growth", grown), ("attention_collapse", 8)]
    assert [(alert.kind, alert.step) for alert in alerts] == expected
    assert all("head 3 of transformer.h.2" in alert.message and alert.layer == "transformer.h.2" for alert in alerts)


def repeating_rows(count):
    """Each row repeats its first four tokens, which only attention can predict."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        ids = torch.randint(VOCABULARY, (16, 4), generator=generator).repeat(1, 3)
        yield {"input_ids": ids, "labels": ids.masked_fill(torch.arange(12) < 4, -100)}


def test_in_pretraining_a_head_whose_logits_grow_is_named_before_the_loss_rises():
    """From step 151 on, the query weights of one of four heads grow by a fifth on every step."""
    model = llama(num_attention_heads=2, initializer_range=0.1)
    queries = model.model.layers[1].self_attn.q_proj.weight.data[16:]

    def rows():
        for step, batch in enumerate(repeating_rows(200), 1):
            queries.mul_(1.2 if step > 150 else 1.0)
            yield batch

    run = watched(model, rows(), optimizer=torch.optim.SGD(model.parameters(), 0.3), every=2)
    alert, loss = attention_alerts(run)[0], run.scalars["train/loss"]
    assert alert.kind == "attention_logit_growth" and "head 1 of model.layers.1" in alert.message
    rise = loss.rolling(5).mean().loc[151:] / loss.loc[131:150].mean()
    assert rise.max() > 1.25
    assert 150 < alert.step < rise.index[rise > 1.25][0]


def test_the_experiment_trains_three_runs_and_writes_their_report(tmp_path):
    command = [sys.executable, ROOT / "examples/gates_and_sinks.py", "--steps", "3", "--width", "16", "--output", "out"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "largest head's sink" in done.stdout and (tmp_path / "out/report.html").is_file()
    plain, gated = load_run("out/no-gates"), load_run("out/head-gates")
    assert plain.bins("head_gate").empty and gated.bins("head_gate").loc[1].to_numpy().tolist() == [[0.5] * 4] * 4
    first_layer = (1, "model.layers.0")  # before any gate, so the same weights and batch give the same attention
    assert plain.bins("head_sink").loc[first_layer].equals(gated.bins("head_sink").loc[first_layer])
