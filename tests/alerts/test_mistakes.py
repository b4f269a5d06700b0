"""The silent mistakes and their look-alikes, planted in real training runs at default settings."""

import math
import subprocess
import sys

import pytest
import torch
import transformers

from benchmarks.mistakes import VARIANTS, Case, alerts_in, cases_of, is_right, train
from benchmarks.mistakes_planted import MISTAKES
from deepseed_callbacks import DeepSeedCallback, load_run
from deepseed_callbacks.alerts import checks
from tests.prerequisites import IS_TRANSFORMERS_4, needs_fsdp2_on_a_cpu, needs_saved_tensors
from tests.support import ROOT, assert_same_weights

pytestmark = pytest.mark.filterwarnings("ignore")


def one_case_of_each():
    """The families and entry points take turns. `benchmarks/mistakes.py` runs all their combinations."""
    for index, name in enumerate(VARIANTS):
        cases = [case for case in cases_of([name]) if case.ranks == 1 and case.via != "deepspeed"]
        yield from cases[index % len(cases) :][:1] if cases else ()


@pytest.mark.parametrize("case", one_case_of_each(), ids=str)
def test_a_mistake_gets_its_one_alert_and_a_look_alike_gets_none(case, tmp_path):
    if IS_TRANSFORMERS_4 and case.name == "rate_far_too_small":
        pytest.skip("With the initial weights of transformers 4, this seed's loss is too noisy to tell.")
    train(case, tmp_path)
    assert is_right(case, alerts := alerts_in(tmp_path)), alerts
    outcomes = load_run(tmp_path / "run").meta["checks"]
    assert {alert.kind for alert in alerts} <= {kind for kind, outcome in outcomes.items() if outcome == "raised"}


def test_every_kind_is_planted():
    assert {each.kind for each in MISTAKES.values()} == {rule.kind for rule in (*checks.MISTAKES, *checks.TRENDS)}


@needs_fsdp2_on_a_cpu
def test_on_two_ranks_under_ddp_fsdp_and_zero():
    names = ["ranks_get_the_same_data", "ddp_is_bypassed", "sampler_epoch_not_set", "data_parallel_with_accumulation"]
    command = [sys.executable, ROOT / "benchmarks/mistakes.py", "--via", "loop", "fsdp", "deepspeed", "--only", *names]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    assert "Mistakes named: 12 of 12. Look-alikes with no alert: 4 of 4." in result.stdout, (
        result.stdout + result.stderr
    )


@pytest.mark.parametrize(
    "case",
    [
        Case("nothing_unusual", "gpt2", "trainer"),
        Case("nothing_unusual", "cnn", "lightning"),
        Case("labels_not_shifted", "own_gpt", "loop"),
        Case("gradients_unscaled_before_clipping", "cnn", "loop"),
        Case("bf16_weights_at_a_small_rate", "gpt2", "loop"),
        Case("head_left_out_of_the_optimizer", "cnn", "accelerate"),
    ],
    ids=str,
)
def test_the_checks_leave_weights_and_random_streams_bit_identical(case, tmp_path, monkeypatch):
    watched, random = train(case, tmp_path).model, torch.get_rng_state()
    monkeypatch.setenv("DEEPSEED_DISABLE", "1")
    assert_same_weights(watched, train(case, tmp_path).model)
    assert torch.equal(random, torch.get_rng_state())


@pytest.mark.parametrize(
    ("via", "fix"), [("loop", "Create the optimizer after"), ("lightning", "configure_optimizers")]
)
def test_an_alert_gives_the_evidence_and_the_fix_in_the_jobs_framework(via, fix, tmp_path):
    train(Case("head_replaced_after_the_optimizer", "vit", via), tmp_path)
    (alert,) = alerts_in(tmp_path)
    head = "classifier" if via == "loop" else "model.classifier"
    assert f"{head}.weight and {head}.bias get gradients, but no optimizer holds them" in alert.message
    assert alert.layer == head and fix in alert.hint


def test_a_batch_without_labels_does_not_stop_the_trainer(tmp_path):
    setup = train(Case("one_batch_without_labels", "llama", "trainer"), tmp_path, on_alert="stop")
    assert [(alert.kind, alert.step) for alert in alerts_in(tmp_path)] == [("no_labels", 23)]
    assert all(weight.isfinite().all() for weight in setup.model.parameters())


def _train_a_library_classifier(told_to_divide, tmp_path):
    config = transformers.DistilBertConfig(vocab_size=9, dim=8, n_layers=1, n_heads=1, hidden_dim=8)
    model = transformers.DistilBertForSequenceClassification(config)
    if told_to_divide:
        model.accepts_loss_kwargs = False
    settings = dict(max_steps=1, gradient_accumulation_steps=2, save_strategy="no", use_cpu=True, report_to=[])
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(tmp_path, **settings),
        train_dataset=[{"input_ids": [3, 4, 5], "labels": row % 2} for row in range(16)],
        callbacks=[DeepSeedCallback(log_dir=tmp_path / "run", sinks=[], strict=True)],
    )
    return trainer.train().training_loss


@needs_saved_tensors
@pytest.mark.parametrize("told_to_divide", [False, True])
def test_a_library_classifier_is_reported_exactly_when_the_trainers_own_loss_is_doubled(told_to_divide, tmp_path):
    is_doubled = _train_a_library_classifier(told_to_divide, tmp_path) > 1.5 * math.log(2)
    assert [alert.kind for alert in alerts_in(tmp_path)] == ["loss_not_averaged"] * is_doubled
    assert not (told_to_divide and is_doubled)


def test_a_torch_that_hides_the_losses_factor_does_not_pass_the_check(tmp_path, monkeypatch):
    monkeypatch.setattr("deepseed_callbacks.torch_utils.compat.SAVED_TENSORS_ARE_READABLE", False)
    _train_a_library_classifier(False, tmp_path)
    assert f"torch {torch.__version__} does not show" in load_run(tmp_path / "run").meta["checks"]["loss_not_averaged"]
