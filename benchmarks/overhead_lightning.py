"""What Lightning's `grad_norm` recipe and `DeviceStatsMonitor` cost. A Trainer owns its loop, so it takes no turns."""

from __future__ import annotations

import logging
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import grad_norm

from benchmarks.overhead_jobs import Job

_STEPS, _WARM_UP = 14, 3


class _Module(pl.LightningModule):
    def __init__(self, job: Job, logs_norms: bool) -> None:
        super().__init__()
        self.job, self.model, self.logs_norms, self.starts = job, job.model, logs_norms, []

    def training_step(self, batch, index):
        self.starts.append(time.perf_counter())
        return self.job.loss()

    def on_before_optimizer_step(self, optimizer) -> None:
        if self.logs_norms:
            self.log_dict(grad_norm(self.model, norm_type=2))

    def configure_optimizers(self):
        return self.job.optimizer


def _step_s(job: Job, device: torch.device, recipe: bool) -> float:
    module = _Module(job, recipe)
    with tempfile.TemporaryDirectory() as folder:
        pl.Trainer(
            accelerator=device.type,
            devices=1 if device.type == "cpu" else [device.index or 0],
            max_epochs=1,
            logger=TensorBoardLogger(folder),
            log_every_n_steps=1,
            callbacks=[DeviceStatsMonitor(cpu_stats=device.type == "cpu")] if recipe else [],
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, range(_STEPS))
    return median(end - start for start, end in pairwise(module.starts[_WARM_UP:]))


def recipe_costs(make_job: Callable[[], Job], device: str, pairs: int = 9) -> list[float]:
    """The share of wall time that the recipe adds to a Trainer's steps, from short fits with and without it in turn."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    where = torch.device(device)
    return sorted(_step_s(make_job(), where, True) / _step_s(make_job(), where, False) - 1 for _ in range(pairs))
