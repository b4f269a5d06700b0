"""The checks of `deepseed selftest`, which `pytest -m gpu` runs too.

Each check returns what it found, or raises `Failure` or `NotApplicable`.
"""

from __future__ import annotations

import gc
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median, quantiles
from typing import Any

import torch

from ..alerts.formatting import size
from ..core.guard import Guard
from ..torch_utils.devices import Machine
from ..views.run import Run, load_run
from .selftest_jobs import LAYERS, Bench, Job

PASSED, FAILED, NOT_APPLICABLE = "passed", "FAILED", "does not apply"

_TIME_TOLERANCE = 0.1
_MEMORY_TOLERANCE = 0.02
_NVML_TOLERANCE = 0.05  # of the card's memory, since NVML counts the driver's own part as used
_NVML_TRAINING_S = 3.5  # NVML is read once a second
_OVERHEAD_LIMIT = 0.05  # far above the aim, since a few seconds of timing cannot resolve less
_OVERHEAD_S = 6.0
_MIN_PAIRS = 10


class Failure(Exception):
    """DeepSeed has got something wrong on this device."""


class NotApplicable(Exception):
    """The check cannot be made on this device."""


@dataclass(frozen=True)
class Result:
    check: str
    result: str  # `PASSED`, `FAILED` or `NOT_APPLICABLE`
    detail: str


def _verdict(passed: bool, detail: str) -> str:
    if not passed:
        raise Failure(detail)
    return detail


def _train(bench: Bench, job: Job, steps: int, **options: Any) -> Run:
    with bench.watch(job, **options) as monitor:
        job.train(steps, monitor)
    return load_run(str(monitor.log_dir))


def layer_times(bench: Bench) -> str:
    """Each layer's forward and backward time, against `torch.profiler`'s for the very same steps."""
    kind = bench.device.type
    by_kind = {each.name.lower(): each for each in torch.profiler.supported_activities()}
    if kind not in by_kind:
        raise NotApplicable(f"torch.profiler cannot time {kind} kernels")
    job, steps, warm_up = bench.heavy_job(), 9, 2
    job.train(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # advice on profiling schedules
        with torch.profiler.profile(activities=list({by_kind["cpu"], by_kind[kind]})) as profile:
            run = _train(bench, job, steps, every=1)
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CPU]
    errors = {}
    for layer in LAYERS:
        for key, expected in _profiled_ms(events, layer, on_cpu=kind == "cpu").items():
            if not all(expected):
                raise NotApplicable(f"torch.profiler recorded no {kind} kernels")
            pairs = list(zip(run.layers(key)[layer], expected, strict=True))[warm_up:]
            errors[f"{key} of layer {layer}"] = median(ours / theirs - 1 for ours, theirs in pairs)
    worst = max(errors, key=lambda name: abs(errors[name]))
    detail = f"the furthest from torch.profiler is {worst}, by {errors[worst]:+.1%}; the limit is {_TIME_TOLERANCE:.0%}"
    return _verdict(all(abs(error) <= _TIME_TOLERANCE for error in errors.values()), detail)


def _profiled_ms(events: list[Any], layer: str, on_cpu: bool) -> dict[str, list[float]]:
    """A layer's times in each step: of its forward's range, and of the backward nodes that this forward made."""

    def ms(event: Any) -> float:
        return float(event.cpu_time_total if on_cpu else sum(op.device_time_total for op in event.cpu_children)) / 1000

    def descendants(event: Any) -> Iterator[Any]:
        for child in event.cpu_children:
            yield child
            yield from descendants(child)

    forwards = sorted((each for each in events if each.name == f"layer {layer}"), key=lambda e: e.time_range.start)
    # The engine's range around a node also holds the node's hooks, and the sums of broadcast gradients.
    nodes = [
        (child.sequence_nr, each)
        for each in events
        if each.name.startswith("autograd::engine::evaluate_function")
        for child in each.cpu_children
        if each.name.endswith(f": {child.name}")
    ]
    numbers = [{op.sequence_nr for op in descendants(forward) if op.sequence_nr >= 0} for forward in forwards]
    return {
        "forward_ms": [ms(forward) for forward in forwards],
        "backward_ms": [sum(ms(node) for number, node in nodes if number in made) for made in numbers],
    }


def no_synchronization(bench: Bench) -> str:
    """Neither a deep nor an ordinary step waits for the device."""
    device = Machine().device(bench.device)
    if not device.is_async:
        raise NotApplicable(device.why_untimed or "a CPU has no queue to wait for")
    job = Job(bench.device)
    with bench.watch(job, every=2) as monitor:
        job.train(2, monitor)  # the first use of a kernel may wait while it is loaded
        if hasattr(bench.module, "set_sync_debug_mode"):
            bench.module.set_sync_debug_mode("error")
            try:
                job.train(4, monitor)
            finally:
                bench.module.set_sync_debug_mode("default")
            return "deep and ordinary steps raise nothing under set_sync_debug_mode('error')"
        heavy = bench.heavy_job()
        heavy.train(1)
        # Queue work that takes several times as long as the two steps that follow it.
        heavy.train(math.ceil(5 * bench.seconds(job, 2, monitor) / bench.seconds(heavy, 1)))
        earlier_work = device.record_event()
        job.train(2, monitor)
        waited = device.has_passed(earlier_work)
    when = "only after" if waited else "before"
    return _verdict(not waited, f"a deep and an ordinary step returned {when} the device had finished earlier work")


def memory(bench: Bench) -> str:
    """The memory categories, against what the allocator holds."""
    allocated = getattr(bench.module, "memory_allocated", getattr(bench.module, "current_allocated_memory", None))
    if allocated is None:
        raise NotApplicable(f"torch.{bench.device.type} has no allocator statistics")
    job = bench.large_job()
    job.model(job.batch).sum().backward()  # libraries take their workspaces
    job.optimizer.zero_grad()
    gc.collect()  # an earlier check's model must not be freed in the middle of this one
    other = allocated() - sum(parameter.nbytes for parameter in job.model.parameters())
    scalars: Any = _train(bench, job, 3, every=1, keep_samples=False).scalars.loc[3]  # kept batches are in no category
    state = sum(scalars[f"memory/{name}_bytes"] for name in ("parameters", "gradients", "optimizer"))
    compared = {"state": (state, scalars["memory/allocated_bytes"] - other)}
    if "memory/activations_bytes" in scalars:  # an older torch does not show them
        gc.collect()
        before = allocated()
        output = job.model(job.batch)  # its graph holds the batch, which was there before, and not the output
        held = allocated() - before + job.batch.nbytes - output.nbytes
        compared["activations"] = (scalars["memory/activations_bytes"], held)
    detail = "; ".join(f"{name} {size(ours)}, allocator {size(held)}" for name, (ours, held) in compared.items())
    return _verdict(all(abs(ours - held) <= _MEMORY_TOLERANCE * held for ours, held in compared.values()), detail)


def nvml(bench: Bench) -> str:
    """NVML reads the card that trains, and agrees with the runtime on its memory."""
    if "uuid" not in Machine().device(bench.device).describe() or torch.version.hip:
        raise NotApplicable("the device is not an NVIDIA GPU")
    job, deadline = bench.heavy_job(), time.monotonic() + _NVML_TRAINING_S
    with bench.watch(job, every=100) as monitor:
        while time.monotonic() < deadline:
            bench.seconds(job, 2, monitor)
    run = load_run(str(monitor.log_dir))
    if "gpu/memory_used_bytes" not in run.scalars:
        reason = run.meta["unavailable"].get("gpu/memory_used_bytes")
        raise NotApplicable(reason) if reason else Failure("no reading was recorded, and no reason")
    used, (free, total) = run.scalars["gpu/memory_used_bytes"].dropna().iloc[-1], bench.module.mem_get_info()
    detail, highest = f"{size(used)} used, and {size(total - free)} by the runtime's count", run.scalars.max()
    for key, unit in (("gpu/utilization", "% busy"), ("gpu/temperature_c", " C"), ("gpu/power_w", " W")):
        detail += f"; {highest[key]:.0f}{unit}" if key in highest else f"; no {key}"
    agrees = abs(used - (total - free)) <= _NVML_TOLERANCE * total
    return _verdict(agrees and highest.get("gpu/utilization", 100) > 0, detail)


def identical_weights(bench: Bench) -> str:
    """Training with dropout ends with the same bits, with and without DeepSeed."""
    steps = 6

    def weights(monitored: bool) -> list[torch.Tensor]:
        job = Job(bench.device, dropout=0.1)
        if monitored:
            _train(bench, job, steps, every=2)
        else:
            job.train(steps)
        return [parameter.detach().cpu() for parameter in job.model.parameters()]

    bare = weights(monitored=False)
    if not all(map(torch.equal, bare, weights(monitored=False))):
        raise NotApplicable("two runs without DeepSeed already differ on this device")
    same = sum(map(torch.equal, bare, weights(monitored=True)))
    return _verdict(same == len(bare), f"{same} of {len(bare)} tensors are bit-identical after {steps} steps")


def planted_nan(bench: Bench) -> str:
    """A NaN that begins between deep steps is traced to its step and layer."""
    job, steps, step, layer = Job(bench.device), itertools.count(1), 4, LAYERS[1]
    inside_layer = job.model.get_submodule(f"{layer}.0")
    inside_layer.register_forward_hook(lambda _, args, output: output * math.nan if next(steps) == step else None)
    alerts = _train(bench, job, step + 1, every=50).alerts
    found = [(alert.step, alert.layer) for alert in alerts if alert.kind == "non_finite"]
    reported = "; ".join(f"step {at}, layer {name}" for at, name in found) or "nothing"
    return _verdict(found == [(step, layer)], f"planted at step {step} in layer {layer}; the alert says {reported}")


def overhead(bench: Bench) -> str:
    """The time that DeepSeed adds at its defaults, from turns with and without it."""
    bare, job, steps = bench.heavy_job(), bench.heavy_job(), 3
    bare.train(2)
    with bench.watch(job) as monitor:
        job.train(9, monitor)  # a run's first steps are deep
        pairs: list[tuple[float, float]] = []
        deadline = time.monotonic() + _OVERHEAD_S
        while len(pairs) < _MIN_PAIRS or time.monotonic() < deadline:
            pairs.append((bench.seconds(bare, steps), bench.seconds(job, steps, monitor)))
    added = [monitored_s / bare_s - 1 for bare_s, monitored_s in pairs]
    (low, middle, high), step_ms = quantiles(added, n=4), 1000 * median(bare_s for bare_s, _ in pairs) / steps
    detail = f"{middle:+.1%} on {step_ms:.0f} ms steps (quartiles {low:+.1%} and {high:+.1%} over {len(pairs)} turns)"
    if quantiles(added, n=10)[0] > _OVERHEAD_LIMIT:
        raise Failure(f"{detail}; nine turns in ten are over {_OVERHEAD_LIMIT:.0%}")
    return detail


CHECKS: dict[str, Callable[[Bench], str]] = {
    "layer times": layer_times,
    "no synchronization": no_synchronization,
    "memory": memory,
    "NVML": nvml,
    "bit-identical weights": identical_weights,
    "planted NaN": planted_nan,
    "overhead": overhead,
}


def run_check(name: str, bench: Bench) -> Result:
    """Run one of `CHECKS`. Any exception in it is a failure, so that the other checks still run."""
    results: list[Result] = []

    def check() -> None:
        try:
            results.append(Result(name, PASSED, CHECKS[name](bench)))
        except NotApplicable as reason:
            results.append(Result(name, NOT_APPLICABLE, str(reason)))
        except Failure as failure:
            results.append(Result(name, FAILED, str(failure)))

    fault = Guard(strict=False, quiet=True).attempt(name, check)
    return Result(name, FAILED, fault) if fault else results[0]
