"""The faults. Each changes a job from a given step on, in a given block, and says what should be reported."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import torch
from torch import nn

from benchmarks.faults_job import DENSE, EXPERTS, Job
from deepseed_callbacks import add_attention_gates
from deepseed_callbacks.torch_utils import devices

Plant = Callable[[Job, int, int], str | None]  # (job, block, step) → the layer that should be named


@dataclass(frozen=True)
class Fault:
    kind: str
    plant: Plant
    steps: int | None  # to run after it; None for the job's whole length, which has two more deep steps
    exact: bool  # whether the alert must give the very step
    families: tuple[str, ...]
    loop_only: bool
    ranks: int


FAULTS: dict[str, Fault] = {}


def fault(kind, steps=None, exact=False, families=DENSE, loop_only=False, ranks=1):
    def register(plant: Plant) -> Plant:
        FAULTS[plant.__name__] = Fault(kind, plant, steps, exact, families, loop_only or ranks > 1, ranks)
        return plant

    return register


def change_output(module: nn.Module, when: Callable[[], bool], change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Make it part of the module's own forward, as a bug would be."""
    forward = module.forward

    def changed(*args, **kwargs):
        output = forward(*args, **kwargs)
        if not when():
            return output
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    module.forward = changed


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, change):
        ctx.change = change
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None


def in_backward(change: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda values: _Backward.apply(values, change)


def delay(seconds: float) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda values: (time.sleep(seconds), values)[1]


@fault("non_finite", steps=5, exact=True)
def nan_in_forward(job, block, step):
    change_output(job.part(block), lambda: job.step == step, lambda x: x.log())
    return job.block(block)[0]


@fault("non_finite", steps=5, exact=True)
def nan_in_backward(job, block, step):
    change_output(job.part(block), lambda: job.step == step, lambda x: x + (x * 0).sqrt())
    return job.block(block)[0]


@fault("non_finite", steps=5, exact=True, ranks=2)
def nan_in_forward_on_one_rank(job, block, step):
    return nan_in_forward(job, block, step)


@fault("non_finite", steps=5, exact=True, ranks=2)
def nan_in_backward_on_one_rank(job, block, step):
    return nan_in_backward(job, block, step)


@fault("no_gradient", steps=110)
def detached_layer(job, block, step):
    change_output(job.block(block)[1], lambda: job.step >= step, torch.Tensor.detach)
    return job.block(block)[0]


@fault("no_gradient", steps=110)
def detached_part_of_a_layer(job, block, step):
    change_output(job.part(block), lambda: job.step >= step, torch.Tensor.detach)
    return job.block(block)[0]


@fault("vanishing_gradient")
def vanishing_gradient(job, block, step):
    block = min(block, 3)  # the last block has no later one to be compared with
    change_output(job.block(block)[1], lambda: job.step >= step, in_backward(lambda gradient: gradient * 1e-6))
    return job.block(block)[0]


@fault("gradient_explosion", steps=30)
def exploding_gradient(job, block, step):
    change_output(job.block(block)[1], lambda: job.step >= step, in_backward(lambda gradient: gradient * 1e3))
    return job.block(block)[0]


def _scale_logits(job: Job, when: Callable[[], bool], factor: float) -> None:
    change_output(job.model.get_output_embeddings(), when, lambda logits: logits * factor)


@fault("loss_spike", steps=20, exact=True)
def loss_spike(job, block, step):
    _scale_logits(job, lambda: job.step == step, -8.0)


@fault("loss_variance", steps=100)
def ragged_loss(job, block, step):
    _scale_logits(job, lambda: job.step >= step and job.step % 3 == 0, -5.0)


@fault("loss_scale_collapse", steps=40, loop_only=True)
def overflow_at_any_scale(job, block, step):
    job.loss_scale = 2.0**12
    change_output(job.part(block), lambda: job.step >= step, in_backward(lambda gradient: gradient / 0))


@fault("data_bottleneck", steps=50)
def slow_loader(job, block, step):
    job.before_batch.append(lambda: job.step >= step and time.sleep(0.04))


@fault("slow_layer", steps=90)
def slow_layer_forward(job, block, step):
    change_output(job.part(block), lambda: job.step >= step, delay(0.03))
    return job.block(block)[0]


@fault("slow_layer", steps=90)
def slow_layer_backward(job, block, step):
    change_output(job.part(block), lambda: job.step >= step, in_backward(delay(0.03)))
    return job.block(block)[0]


@fault("slowdown", steps=50)
def everything_slows_down(job, block, step):
    for index in range(job.model.config.num_hidden_layers):
        change_output(job.part(index), lambda: job.step >= step, delay(0.012))


@fault("straggler", steps=40, ranks=2)
def slow_rank(job, block, step):
    change_output(job.part(block), lambda: job.step >= step, delay(0.08))


@fault("stall", steps=3, exact=True)
def hang(job, block, step):
    change_output(job.part(block), lambda: job.step == step, delay(33))


@fault("memory_leak")
def kept_outputs(job, block, step):
    kept = []
    change_output(job.part(block), lambda: job.step >= step, lambda x: (kept.append(x.repeat(32, 1, 1)), x)[1])


@fault("memory_leak")
def growing_optimizer_state(job, block, step):
    def grow():
        if job.step >= step:
            next(iter(job.optimizer.state.values()))[f"history{job.step}"] = torch.ones(100_000)

    job.before_batch.append(grow)


@fault("memory_pressure")
def container_fills_up(job, block, step):
    """The memory is real. Only the container's limit is made up, at 2 GB more than the job starts with."""
    used, kept = lambda: psutil.Process().memory_info().rss, []
    limit = used() + 2e9
    devices.host_memory_bytes = lambda: limit
    job.before_batch.append(
        lambda: job.step == step and kept.append(torch.ones(max(int(0.95 * limit - used()) // 4, 0)))
    )


@fault("out_of_memory", steps=3, exact=True)
def huge_allocation(job, block, step):
    change_output(job.part(block), lambda: job.step == step, lambda x: x.new_empty(1 << 50))


@fault("gate_saturation")
def saturated_gate(job, block, step):
    add_attention_gates(job.model)
    name, module = job.block(block)
    gate = next(part for part in module.modules() if type(part).__name__ == "Gate")
    change_output(gate, lambda: job.step >= step, lambda gates: (gates.logit(1e-6) - 12).sigmoid())
    return name


@fault("expert_collapse", families=EXPERTS)
def collapsed_router(job, block, step):
    """The router sees the same vector for every token."""
    job.part(block).gate.register_forward_pre_hook(lambda _, x: torch.ones_like(x[0]) if job.step >= step else None)
    return job.block(block)[0]
