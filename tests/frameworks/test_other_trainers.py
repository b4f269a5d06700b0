"""Trainers whose step is not one forward of one model on one batch, and the options that describe such a step."""

import datasets
import pytest
import sentence_transformers as st
import torch
import transformers
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from deepseed_callbacks import DeepSeedCallback, load_run
from tests.frameworks.test_trainer import ARGUMENTS, logged, make, train
from tests.prerequisites import HAS_SAVED_TENSORS, IS_TRANSFORMERS_4, require_model
from tests.support import EXACT, VOCABULARY, assert_same_weights, collate, llama, text

QUERIES = ["a cat", "where is the nearest railway station", "rain", "how tall do oak trees grow"]
PASSAGES = ["cats sleep for most of the day", "turn left", "it falls from clouds when the air cools", "very"]


def _samples(run):
    return (run.scalars["throughput/samples_per_s"] * run.scalars["time/step_ms"] / 1000).dropna().tolist()


def _embed(callbacks, cached):
    require_model("sentence-transformers/all-MiniLM-L6-v2")
    model = st.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    losses = st.sentence_transformer.losses
    st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments(**ARGUMENTS | {"max_steps": 2, "per_device_train_batch_size": 4}),
        datasets.Dataset.from_dict({"query": QUERIES, "passage": PASSAGES}),
        loss=losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)
        if cached
        else losses.MultipleNegativesRankingLoss(model),
        callbacks=callbacks,
    ).train()
    return model


@pytest.mark.parametrize("cached", [False, True])
def test_sentence_transformers_has_every_tower_counted(cached):
    callback = DeepSeedCallback(**EXACT)
    model = _embed([callback], cached)
    run = load_run(callback.log_dir)
    masks = [
        model.tokenizer(texts, padding=True, return_tensors="pt")["attention_mask"] for texts in (QUERIES, PASSAGES)
    ]
    tokens, positions = sum(int(mask.sum()) for mask in masks), sum(mask.numel() for mask in masks)
    assert run.scalars["progress/tokens"].tolist() == [tokens, 2 * tokens]
    assert run.scalars.loc[1, "throughput/padding_fraction"] == pytest.approx(1 - tokens / positions)
    assert _samples(run) == pytest.approx([4, 4])
    if cached or not HAS_SAVED_TENSORS:
        assert "memory/activations_bytes" not in run.scalars
        reason = "cached loss" if HAS_SAVED_TENSORS else f"torch {torch.__version__}"
        assert reason in run.meta["unavailable"]["memory/activations_bytes"]
    else:
        assert run.scalars.loc[1, "memory/activations_bytes"] > 6 * positions * 384 * 4  # each block's input, at least
    assert_same_weights(model, _embed([], cached))


def _translate(callbacks):
    torch.manual_seed(0)
    sizes = dict(d_model=16, d_ff=32, d_kv=4, num_layers=2, num_heads=4, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **sizes))
    data = [example | {"labels": example["input_ids"][:5]} for example in text(8)]
    evaluation = dict(eval_strategy="steps", eval_steps=2, predict_with_generate=True, generation_max_length=4)
    arguments = transformers.Seq2SeqTrainingArguments(**ARGUMENTS, **evaluation)
    transformers.Seq2SeqTrainer(
        model, arguments, train_dataset=data, eval_dataset=data[:2], callbacks=callbacks
    ).train()
    return model


def test_the_seq2seq_trainer_counts_its_source_tokens_and_not_its_evaluations():
    callback = DeepSeedCallback(**EXACT)
    model = _translate([callback])
    run = load_run(callback.log_dir)
    assert run.scalars.loc[4, "progress/tokens"] == collate(text(8))["attention_mask"].sum()
    assert _samples(run) == pytest.approx([2] * 4)
    assert_same_weights(model, _translate([]))


def test_a_layer_wise_optimizer_has_its_real_rate_and_state_and_no_gradient_norm():
    model = llama()
    optimizers = {parameter: torch.optim.AdamW([parameter], lr=0.004) for parameter in model.parameters()}
    schedules = {each: torch.optim.lr_scheduler.ExponentialLR(optimizers[each], 0.5) for each in optimizers}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()
        schedules[parameter].step()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    trainer, callback = make(model, max_steps=12, lr_scheduler_type="constant")
    trainer.optimizer_cls_and_kwargs = (LayerWiseDummyOptimizer, {"optimizer_dict": optimizers})
    trainer.train()
    run = load_run(callback.log_dir)
    state = sum(value.nbytes for each in optimizers.values() for s in each.state.values() for value in s.values())
    rate = 0.004 if IS_TRANSFORMERS_4 else 0.001  # version 4 steps the constant schedule too, which resets the rate
    assert run.scalars.loc[3, ["train/lr", "memory/optimizer_bytes"]].tolist() == pytest.approx([rate, state])
    assert "train/grad_norm" not in run.scalars and "memory/gradients_bytes" not in run.scalars
    assert "inside backward" in run.meta["unavailable"]["grad_norm"]
    assert [alert for alert in run.alerts if alert.severity != "info"] == []


def test_a_callbacks_phase_and_the_trainers_own_logs(clock):
    class Retrieving(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            with callback.phase("retrieve"):
                clock.sleep(0.25)
            clock.sleep(0.1)
            self.log({"hit_rate": self.state.global_step / 10, "note": "text", "lr": 5.0})
            return super().compute_loss(*args, **kwargs)

    trainer, callback = make(kind=Retrieving, eval_strategy="steps", eval_steps=2)
    with callback.phase("before any run"):
        trainer.evaluate()
    trainer.train()
    run = load_run(callback.log_dir)
    times = run.scalars.loc[1:, ["phase/retrieve_ms", "time/other_ms", "time/forward_ms", "time/step_ms"]]
    assert times.values.tolist() == [pytest.approx([250, 250, 100, 350])] * 4
    assert run.scalars.loc[1:, "train/hit_rate"].tolist() == [0.0, 0.1, 0.2, 0.3]
    assert run.scalars.loc[1:, "train/lr"].to_dict() == pytest.approx(logged(trainer, "learning_rate"))
    assert not {"train/note", "train/runtime"} & set(run.scalars)


def test_count_batch_gets_the_trainers_batch():
    def count(batch):
        return {"samples": 3 * len(batch["labels"]), "tokens": (batch["labels"] != -100).sum() - 1}

    _, run = train(options=EXACT | {"count_batch": count}, data=text(8))
    assert run.scalars.loc[4, "progress/tokens"] == collate(text(8))["attention_mask"].sum() - 4
    assert _samples(run) == pytest.approx([6] * 4)
