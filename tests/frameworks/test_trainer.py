import copy
import shutil
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from deepseed_callbacks import DeepSeedCallback, load_run
from tests.prerequisites import IS_TRANSFORMERS_4
from tests.support import EXACT, assert_same_weights, collate, gradient_norms, llama, row, text

ARGUMENTS = dict(
    output_dir="out", max_steps=4, per_device_train_batch_size=2, learning_rate=0.01, logging_steps=1,
    save_strategy="no", use_cpu=True, disable_tqdm=True, report_to="none",
)  # fmt: skip


def predictable(count):
    """Text with no label on its first token. Older Trainers divide the loss by a count that includes that label."""
    return [row | {"labels": row["labels"].index_fill(0, torch.tensor(0), -100)} for row in text(count)]


def make(model=None, options=EXACT, data=None, kind=Trainer, more=(), **arguments):
    callback = None if options is None else DeepSeedCallback(**options)
    trainer = kind(
        model or llama(),
        TrainingArguments(**ARGUMENTS | arguments),
        train_dataset=data or text(),
        eval_dataset=text(4),
        callbacks=[*more, *filter(None, [callback])],
    )
    return trainer, callback


def train(*args, resume=None, **kwargs):
    trainer, callback = make(*args, **kwargs)
    trainer.train(resume_from_checkpoint=resume)
    return trainer, callback and load_run(callback.log_dir)


def logged(trainer, key):
    return {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}


@pytest.mark.parametrize(("reentrant", "bf16"), [(None, False), (True, False), (False, True)])
def test_weights_are_bit_identical(reentrant, bf16):
    def weights(options):
        model = llama(attention_dropout=0.2)
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return train(model, options, gradient_accumulation_steps=2, max_grad_norm=0.1, bf16=bf16)[0].model

    assert_same_weights(weights(None), weights(EXACT))


@pytest.mark.parametrize("every", [1, 100])
def test_loss_norm_rate_and_evaluation_equal_the_trainers_own(every):
    trainer, run = train(
        options=EXACT | {"every": every},
        data=text(14),
        gradient_accumulation_steps=3,
        eval_strategy="steps",
        eval_steps=2,
    )
    for ours, theirs in {"loss": "loss", "grad_norm": "grad_norm", "lr": "learning_rate"}.items():
        values = run.scalars[f"train/{ours}"]
        values = values.round(4) if ours == "loss" and IS_TRANSFORMERS_4 else values  # as version 4 logs it
        assert values.to_dict() == pytest.approx(logged(trainer, theirs), rel=1e-6)
    assert run.scalars["eval/loss"].dropna().to_dict() == logged(trainer, "eval_loss")
    assert run.scalars.loc[3, "progress/tokens"] == collate(text(14))["attention_mask"].sum()
    assert run.scalars["progress/fraction"].tolist() == [0.25, 0.5, 0.75, 1]


@pytest.mark.parametrize(("size", "accumulation"), [(8, 1), (2, 4), (3, 4)])
def test_loss_and_layer_norms_match_one_big_batch_before_clipping(size, accumulation):
    reference = llama()
    loss = reference(**collate(predictable(8))).loss
    loss.backward()
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    _, run = train(data=predictable(8), max_steps=1, max_grad_norm=0.01, **sizes)
    assert run.scalars.loc[1, "train/loss"] == pytest.approx(loss.item(), rel=1e-6)
    assert row(run, "grad_norm", 1) == pytest.approx(gradient_norms(reference, run.meta["layers"]), rel=1e-5)


def test_a_nan_that_the_trainers_log_hides_is_kept():
    model, calls = llama(), iter([1, 1, float("nan"), 1])
    model.lm_head.register_forward_hook(lambda module, args, output: output * next(calls))
    trainer, run = train(model, max_steps=3)
    assert logged(trainer, "loss")[3] == 0 and run.ranks("train/loss")[0].isna().to_dict() == {
        1: False,
        2: False,
        3: True,
    }


def test_a_loss_scaler_is_undone_and_its_skips_are_marked():
    _, expected = train(max_steps=1)
    model, factors = llama(), iter([1, float("inf"), 1])
    model.lm_head.weight.register_hook(lambda gradient: gradient * next(factors))
    trainer, callback = make(model, max_steps=3)
    # What fp16=True sets up on a GPU.
    trainer.accelerator.scaler, trainer.accelerator.native_amp = torch.amp.GradScaler("cpu", init_scale=64.0), False
    trainer.train()
    run = load_run(callback.log_dir)
    assert row(run, "grad_norm", 1) == pytest.approx(row(expected, "grad_norm", 1), rel=1e-5)
    assert run.scalars[["train/skipped", "train/loss_scale"]].values.tolist() == [[0, 64], [1, 64], [0, 32]]


def test_evaluation_and_saving_are_not_training_time(clock):
    class Slow(list):
        def __getitem__(self, index):
            clock.sleep(0.001)
            return super().__getitem__(index)

    class Pauses(TrainerCallback):
        def on_prediction_step(self, *args, **kwargs):
            clock.sleep(100)

        on_save = on_prediction_step

    model = llama()
    model.lm_head.register_forward_hook(lambda *_: clock.sleep(0.01))
    pauses = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "steps",
        "save_steps": 3,
        "eval_on_start": True,
    }
    _, run = train(model, data=Slow(text(64)), more=[Pauses()], max_steps=5, gradient_accumulation_steps=2, **pauses)
    times = run.scalars.loc[2:, ["time/data_ms", "time/forward_ms", "time/step_ms"]]
    assert times.values.flatten() == pytest.approx([4, 20, 24] * 4)
    assert run.scalars["eval/loss"].dropna().index.tolist()[:3] == [0, 2, 4] and run.scalars.loc[1, "time/step_ms"] < 30


SAVING = {"save_strategy": "steps", "save_steps": 2}


@pytest.mark.parametrize("restore", [False, True])
def test_a_resumed_job_continues_its_run_and_replaces_the_later_steps(restore):
    _, first = train(**SAVING)
    _, run = train(resume="out/checkpoint-2", max_steps=3, restore_callback_states_from_checkpoint=restore, **SAVING)
    assert run.path == first.path and len(list(run.path.glob("*.jsonl"))) == 2
    assert run.scalars["progress/tokens"].equals(first.scalars["progress/tokens"].loc[:3])
    assert run.scalars["train/loss"].equals(first.scalars["train/loss"].loc[:3])
    assert run.layers("grad_norm").index.tolist() == [1, 2, 3]


def test_a_checkpoint_alone_carries_the_token_count():
    _, first = train(**SAVING)
    shutil.rmtree(first.path)
    _, run = train(resume="out/checkpoint-2")
    assert run.scalars["progress/tokens"].equals(first.scalars["progress/tokens"].loc[3:])


def test_resuming_a_checkpoint_made_without_us_and_the_other_way_round():
    train(options=None, **SAVING)
    assert train(resume="out/checkpoint-2", **SAVING)[1].scalars.index.tolist() == [3, 4]
    assert train(options=None, resume="out/checkpoint-4", max_steps=6, **SAVING)[0].state.global_step == 6


@pytest.mark.filterwarnings("error:.*has been overridden after learning rate scheduler")
def test_a_second_train_call_is_a_new_run_and_evaluations_around_them_are_kept():
    trainer, callback = make(max_steps=2)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    first, after = callback.log_dir, trainer.evaluate()["eval_loss"]
    trainer.train()
    assert callback.log_dir != first and first.parent == Path("out/runs").absolute()
    assert load_run(first).scalars["eval/loss"].dropna().to_dict() == {0: before, 2: after}
    assert load_run(callback.log_dir).layers("backward_ms").index.tolist() == [1, 2]
    assert not {"training_step", "get_batch_samples"} & set(vars(trainer)) and "backward" not in vars(
        trainer.accelerator
    )


def test_a_crash_closes_the_run_as_failed():
    model, calls = llama(), iter([None, None])
    model.lm_head.register_forward_hook(lambda *_: [None for _ in range(1) if next(calls, True) and 1 / 0] or None)
    trainer, callback = make(model)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    run = load_run(callback.log_dir)
    assert run.meta["state"] == "failed" and run.scalars.index.tolist() == [1, 2]
    assert not model.model.layers[0]._forward_hooks


@pytest.mark.parametrize("place", ["loader", "clipping", "optimizer", "evaluation", "saving"])
def test_an_error_outside_the_forward_and_backward_closes_the_run_as_failed(place, monkeypatch):
    def fail(*args, **kwargs):
        raise KeyboardInterrupt(place)

    class Breaks(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            monkeypatch.setattr(*targets[place], fail)

    class Rows(list):
        pass

    each_second_step = {"eval_strategy": "steps", "eval_steps": 2, **SAVING}
    trainer, callback = make(data=Rows(text()), more=[Breaks()], **each_second_step)
    targets = {
        "loader": (Rows, "__getitem__"),
        "clipping": (trainer.accelerator, "unscale_gradients"),
        "optimizer": (torch.optim.AdamW, "_init_group"),
        "evaluation": (trainer, "prediction_step"),
        "saving": (trainer, "save_model"),
    }
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    run = load_run(callback.log_dir)
    assert (run.meta["state"], run.meta["error"]) == ("failed", f"KeyboardInterrupt: {place}")
    assert "deepseed" not in trainer.optimizer.step.__module__ and "call_event" not in vars(trainer.callback_handler)


def test_a_subclass_with_its_own_backward_gets_norms_and_no_wrong_phase():
    class Own(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = model(**inputs).loss
            loss.backward()
            return loss.detach()

    run, stock = (train(kind=kind, data=predictable(16), max_steps=1)[1] for kind in (Own, Trainer))
    assert row(run, "grad_norm", 1) == pytest.approx(row(stock, "grad_norm", 1), rel=1e-5)
    assert "time/forward_ms" not in run.scalars and run.scalars.loc[1, "time/step_ms"] > 0


def test_the_run_goes_where_the_users_tensorboard_looks(monkeypatch):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", "boards")
    assert train(report_to="tensorboard", max_steps=1)[1].path.parent == Path("boards").absolute()


def test_a_wrong_pattern_raises_when_the_trainer_is_built():
    with pytest.raises(ValueError, match=r"Did you mean 'lm_head'"):
        make(options={"layers": ["lmhead"]})


def test_running_out_of_memory_in_the_optimizer_closes_the_run_with_an_alert():
    class Fails(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **kwargs):
            if state.global_step == 1:
                raise torch.OutOfMemoryError("CUDA out of memory")

    trainer, callback = make(more=[Fails()])
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    run = load_run(callback.log_dir)
    assert run.meta["state"] == "failed" and [(alert.kind, alert.step) for alert in run.alerts] == [
        ("out_of_memory", 2)
    ]


def test_a_callback_that_has_been_used_can_be_copied_and_used_again():
    trainer, callback = make(max_steps=1)
    trainer.train()
    copied = copy.deepcopy(callback)
    make(options=None, more=[copied], max_steps=2)[0].train()
    assert load_run(copied.log_dir).layers("grad_norm").index.tolist() == [1, 2]
