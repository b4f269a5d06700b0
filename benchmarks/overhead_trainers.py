"""Jobs inside a Hugging Face or Lightning Trainer. It owns its loop, so it takes its turns in a greenlet."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress

from greenlet import getcurrent, greenlet

import deepseed_callbacks
from benchmarks.overhead_jobs import Job
from benchmarks.overhead_monitors import Bare, DeepSeed
from deepseed_callbacks.frameworks.adapter import Adapter

_FOR_EVER = 10**7  # steps


class _Stop(Exception):
    pass


def _in_turns(train: Callable[[], object], stack: ExitStack) -> Callable[[], object]:
    """Take the first step, and give a function that takes one more. ``train`` calls `_end_turn` after each."""

    def run() -> None:
        with suppress(_Stop):
            train()

    runner = greenlet(run)
    runner.switch()
    stack.callback(runner.throw, _Stop)
    return runner.switch


def _end_turn(*_, **__) -> None:
    getcurrent().parent.switch()


def _hugging_face(job: Job, folder: str, stack: ExitStack, callbacks: list) -> Callable[[], object]:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    on_cpu, batch = job.inputs["input_ids"].is_cpu, {name: each.cpu() for name, each in job.inputs.items()}
    quiet = dict(save_strategy="no", report_to="none", disable_tqdm=True, remove_unused_columns=False)
    trainer = Trainer(
        job.model,
        TrainingArguments(folder, max_steps=_FOR_EVER, per_device_train_batch_size=1, use_cpu=on_cpu, **quiet),
        data_collator=lambda _: dict(batch),
        train_dataset=range(100_000),
        optimizers=(job.optimizer, None),
        callbacks=[*callbacks, type("Turns", (TrainerCallback,), {"on_step_end": _end_turn})()],
    )
    return _in_turns(trainer.train, stack)


def _lightning(job: Job, folder: str, stack: ExitStack, callbacks: list) -> Callable[[], object]:
    import lightning.pytorch as pl
    from lightning.pytorch.loggers import TensorBoardLogger

    class Module(pl.LightningModule):
        def training_step(self, batch, index):
            return self.model(**batch).loss

        def on_train_batch_end(self, *_) -> None:
            _end_turn()

        def configure_optimizers(self):
            return job.optimizer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    module, device = Module(), job.inputs["input_ids"].device
    module.model = job.model
    trainer = pl.Trainer(
        accelerator=device.type,
        devices=1 if device.type == "cpu" else [device.index or 0],
        max_steps=_FOR_EVER,
        logger=TensorBoardLogger(folder),
        log_every_n_steps=1,
        callbacks=callbacks,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    return _in_turns(lambda: trainer.fit(module, itertools.repeat(job.inputs)), stack)


class BareTrainer(Bare):
    def __init__(self, job: Job, folder: str, stack: ExitStack) -> None:
        self.job, self.step = job, _hugging_face(job, folder, stack, [])


class BareLightning(Bare):
    def __init__(self, job: Job, folder: str, stack: ExitStack) -> None:
        self.job, self.step = job, _lightning(job, folder, stack, [])


class DeepSeedInTrainer(DeepSeed):
    def start(self, folder: str, stack: ExitStack, **options) -> Adapter:
        callback = deepseed_callbacks.DeepSeedCallback(log_dir=f"{folder}/run", **options)
        self.step = _hugging_face(self.job, folder, stack, [callback])
        return callback._run


class DeepSeedInLightning(DeepSeed):
    def start(self, folder: str, stack: ExitStack, **options) -> Adapter:
        callback = deepseed_callbacks.DeepSeedLightningCallback(log_dir=f"{folder}/run", **options)
        self.step = _lightning(self.job, folder, stack, [callback])
        return callback._run
