"""The monitors that `overhead.py` compares. Each wraps a job, and has a `step`."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from unittest import mock

import torch

from benchmarks.overhead_jobs import Job
from deepseed_callbacks import watch
from deepseed_callbacks.frameworks.adapter import Adapter
from deepseed_callbacks.probes.update_sampling import plans
from deepseed_callbacks.torch_utils.devices import Machine
from deepseed_callbacks.torch_utils.hooks import at_backward_end, output_nodes
from deepseed_callbacks.torch_utils.layers import LayerMap
from deepseed_callbacks.torch_utils.tensors import first_tensor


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
            self.governor = self.start(folder, stack, **options).step_monitor.context.overhead

    def start(self, folder: str, stack: ExitStack, **options) -> Adapter:
        self.monitor = stack.enter_context(watch(self.job.model, self.job.optimizer, log_dir=folder, **options))
        return self.monitor._loop

    def step(self) -> None:
        self.monitor.step(self.job.step())

    def account(self) -> tuple[float, float]:
        """The two sums behind `monitor/overhead`: its own seconds on the training thread, and the training's."""
        return self.governor._spent_s, self.governor._trained_s

    def pause(self) -> None:
        self.paused_at = time.perf_counter()

    def resume(self) -> None:
        self.paused_s += time.perf_counter() - self.paused_at


class EmptyHooks(Bare):
    """The hooks that it takes to see a step's phases and each layer's output, with nothing in them."""

    def __init__(self, job: Job, folder: str, stack: ExitStack) -> None:
        def nothing(*_) -> None: ...

        def follow_backward(module, args, output) -> None:
            output_nodes(output)[0].register_prehook(lambda _: at_backward_end(nothing))

        self.job = job
        job.model.register_forward_pre_hook(nothing, with_kwargs=True)
        job.model.register_forward_hook(follow_backward)
        job.optimizer.register_step_pre_hook(nothing)
        job.optimizer.register_step_post_hook(nothing)
        for block in job.blocks:
            block.register_forward_hook(nothing)


class Floor(Bare):
    """One fused norm of each block's gradients, kept on the device: about the least that any tool could do."""

    def __init__(self, job: Job, folder: str, stack: ExitStack) -> None:
        self.job, blocks = job, [list(block.parameters()) for block in job.blocks]

        def take_norms(*_) -> None:
            self.norms = [torch.stack(torch._foreach_norm([each.grad for each in block])).norm() for block in blocks]

        job.optimizer.register_step_pre_hook(take_norms)


class SameReads(Bare):
    """The torch calls and layer hooks behind a deep step's norms, update ratios, activations and times, and no more.

    It checks nothing, counts no memory, tokens or phases, looks for no NaN, and records nothing.
    """

    def __init__(self, job: Job, folder: str, stack: ExitStack) -> None:
        layers, self.job, self.kept = LayerMap(job.model), job, []
        self.weights = [each.detach() for each in job.model.parameters()]
        owners, sizes = zip(*((layers.owner(each), each.numel()) for each in job.model.parameters()), strict=True)
        (plan,) = plans(((owners, sizes, (1.0,) * len(sizes)),), len(layers.names))
        self.views = list(map(torch.as_strided, (self.weights[at] for at in plan.places), plan.counts, plan.strides))
        self.sizes, self.parameters = plan.sizes, list(job.model.parameters())
        job.optimizer.register_step_pre_hook(self._before_update)
        job.optimizer.register_step_post_hook(self._after_update)
        for layer in layers.layers:
            layer.module.register_forward_pre_hook(self._mark)
            layer.module.register_forward_hook(self._after_layer)

    def _mark(self, *_) -> None:
        self.kept.append(time.perf_counter())

    def _after_layer(self, module, args, output) -> None:
        self._mark()
        output = first_tensor(output)
        output.grad_fn.register_prehook(self._mark)
        values = output.detach()
        self.kept += torch.linalg.vector_norm(values), *values.aminmax()

    def _before_update(self, *_) -> None:
        self.kept += (torch.stack(torch._foreach_norm([each.grad for each in self.parameters])),)
        self.kept += (torch.stack(torch._foreach_norm(self.weights)),)
        self.sample = torch.cat(self.views)

    def _after_update(self, *_) -> None:
        self.kept = [torch.stack(torch._foreach_norm(torch.cat(self.views).sub_(self.sample).split(self.sizes)))]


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
