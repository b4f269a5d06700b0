"""The monitors that `overhead.py` compares. Each wraps a job, and has a `step`."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from unittest import mock

from benchmarks.overhead_jobs import Job
from deepseed_callbacks import watch
from deepseed_callbacks.frameworks.adapter import Adapter
from deepseed_callbacks.torch_utils.devices import Machine


class Bare:
    def __init__(self, job: Job, folder: str, stack: ExitStack) -> None:
        self.job = job

    def step(self) -> None:
        self.job.step()

    def pause(self) -> None:
        """The other monitors' turns begin."""

    def resume(self) -> None: ...


class DeepSeed(Bare):
    def __init__(self, job: Job, folder: str, stack: ExitStack, **options) -> None:
        self.job, self.paused_at, self.paused_s = job, time.perf_counter(), 0.0
        # Its clock leaves out the others' turns, which it would take for training time.
        machine = Machine(lambda: time.perf_counter() - self.paused_s)
        with mock.patch.object(Adapter, "make_machine", lambda _: machine):
            self.controller = self.start(folder, stack, **options).monitor.controller

    def start(self, folder: str, stack: ExitStack, **options) -> Adapter:
        self.monitor = stack.enter_context(watch(self.job.model, self.job.optimizer, log_dir=folder, **options))
        return self.monitor._loop

    def step(self) -> None:
        self.monitor.step(self.job.step())

    def account(self) -> tuple[float, float]:
        """The two sums behind `monitor/overhead`: its own seconds on the training thread, and the training's."""
        return self.controller._cost_s, self.controller._trained_s

    def pause(self) -> None:
        self.paused_at = time.perf_counter()

    def resume(self) -> None:
        self.paused_s += time.perf_counter() - self.paused_at


class WandbWatch(Bare):
    """`wandb.watch` with gradients on every step, offline."""

    def __init__(self, job: Job, folder: str, stack: ExitStack) -> None:
        os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_BASE_URL="http://127.0.0.1:9")
        os.environ["WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"] = "http://127.0.0.1:9"
        import wandb

        settings = wandb.Settings(
            silent=True, console="off", x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True
        )
        self.job, self.run = job, stack.enter_context(wandb.init(dir=folder, settings=settings))
        self.run.watch(job.model, log="gradients", log_freq=1)

    def step(self) -> None:
        self.run.log({"loss": self.job.step().item()})


class TraceMl(Bare):
    """Step phases and memory, with nothing for each layer. Its automatic mode would patch the other monitors' jobs."""

    def __init__(self, job: Job, folder: str, stack: ExitStack) -> None:
        import traceml_ai

        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        command = [sys.executable, "-c", "from traceml_ai.launcher.cli import main; main()", "serve"]
        command += ["--logs-dir", folder, "--run-name", "run", "--aggregator-port", str(port)]
        aggregator = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=folder))
        stack.callback(aggregator.kill)
        place = dict(logs_dir=folder, session_id="run", aggregator_host="127.0.0.1", aggregator_port=port)
        traceml_ai.init(mode="manual", connect_timeout_sec=120, on_missing_aggregator="raise", **place)
        self.job, self.traceml = job, traceml_ai
        traceml_ai.wrap_forward(job.model)
        traceml_ai.wrap_optimizer(job.optimizer)

    def step(self) -> None:
        with self.traceml.trace_step(self.job.model):
            self.traceml.wrap_backward(self.job.loss()).backward()
            self.job.optimizer.step()
            self.job.optimizer.zero_grad()
