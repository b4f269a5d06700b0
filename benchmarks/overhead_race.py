"""Times monitors against a bare loop, in turns, so that the machine's noise falls on all of them alike."""

from __future__ import annotations

import gc
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks.overhead_jobs import Job
from benchmarks.overhead_monitors import Bare, DeepSeed

_TURN_S = 0.03  # a turn is one step, or as many as take this long


@dataclass
class Entrant:
    name: str
    kind: Callable[..., Bare]
    one_round_in: int = 1  # a costly monitor needs fewer turns to stand out from the noise
    monitor: Bare = field(init=False)
    threads: set[int] = field(default_factory=set)
    children: set[psutil.Process] = field(default_factory=set)
    threads_s: float = 0.0  # CPU time for each step, in the background
    children_s: float = 0.0
    turns: dict[int, tuple[float, float]] = field(default_factory=dict)  # by round: CPU and wall time for each step
    claimed: float | None = None  # what `monitor/overhead` says of the same steps


@dataclass(frozen=True)
class Cost:
    """Shares of the bare loop's time, each with its 95% interval."""

    step_s: float  # the bare loop's median
    median: float  # of the training thread's wall time
    cpu: tuple[float, float, float]
    wall: tuple[float, float, float]

    @property
    def most(self) -> float:
        return max(self.cpu[0], self.wall[0])


def _thread_ids() -> set[int]:
    return {thread.id for thread in psutil.Process().threads()}


def _threads_cpu_s(ids: set[int]) -> float:
    """Linux counts a thread's time to the nanosecond here, where psutil has hundredths of a second."""
    total = 0.0
    for each in ids:
        with suppress(OSError):
            total += int(Path(f"/proc/self/task/{each}/schedstat").read_text().split()[0]) / 1e9
    return total


def _children_cpu_s(children: set[psutil.Process]) -> float:
    return sum(sum(child.cpu_times()[:2]) for child in children if child.is_running())


def _run(monitor: Bare, steps: int, device: str) -> tuple[float, float]:
    monitor.resume()
    cpu, wall = time.thread_time(), time.perf_counter()
    for _ in range(steps):
        monitor.step()
    if device != "cpu":
        torch.cuda.synchronize(device)
    cpu, wall = time.thread_time() - cpu, time.perf_counter() - wall
    monitor.pause()
    return cpu / steps, wall / steps


def _run_alone(entrant: Entrant, seconds: float, device: str) -> None:
    """Background work follows the clock as well as the steps, so it is measured while no other job takes turns."""
    threads_s, children_s = _threads_cpu_s(entrant.threads), _children_cpu_s(entrant.children)
    steps, until = 0, time.perf_counter() + seconds
    while time.perf_counter() < until:
        _run(entrant.monitor, 5, device)
        steps += 5
    entrant.threads_s = (_threads_cpu_s(entrant.threads) - threads_s) / steps
    entrant.children_s = (_children_cpu_s(entrant.children) - children_s) / steps


def _claimed(entrant: Entrant, before: tuple[float, float], step_s: float) -> float:
    """What `monitor/overhead` says of the race alone. Its threads count as they do when no other job takes turns."""
    spent_s, trained_s = (now - then for now, then in zip(entrant.monitor.account(), before, strict=True))
    return spent_s / trained_s + entrant.threads_s / step_s


def race(make_job: Callable[[], Job], entrants: list[Entrant], device: str, rounds: int, alone_s: float) -> None:
    """Fill in the entrants' times. The first must be a bare loop."""
    lender = make_job()  # takes no turns, since the first model fills the heap's gaps and is slower for it
    lender.step()
    with ExitStack() as stack:
        for entrant in entrants:
            job, folder = make_job(), stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            job.share(lender)
            _run(Bare(job, folder, stack), 2, device)  # torch starts its own threads
            threads, children = _thread_ids(), set(psutil.Process().children(recursive=True))
            entrant.monitor = entrant.kind(job, folder, stack)
            _run_alone(entrant, 1.0, device)
            entrant.threads = _thread_ids() - threads
            entrant.children = set(psutil.Process().children(recursive=True)) - children
            if entrant.threads or entrant.children:
                _run_alone(entrant, alone_s * 0.75, device)  # start-up is left out
                gc.collect()
                gc.freeze()
                _run_alone(entrant, alone_s, device)
        gc.collect()
        gc.freeze()  # or a full collection of the libraries' objects would fall on one turn, at random
        steps, order = max(round(_TURN_S / _run(entrants[0].monitor, 5, device)[1]), 1), random.Random(0)
        ours = [(entrant, entrant.monitor.account()) for entrant in entrants if isinstance(entrant.monitor, DeepSeed)]
        for number in range(rounds):
            for entrant in order.sample(entrants, len(entrants)):
                if number % entrant.one_round_in == 0:
                    entrant.turns[number] = _run(entrant.monitor, steps, device)
        for entrant, before in ours:
            entrant.claimed = _claimed(entrant, before, float(np.mean([wall for _, wall in entrant.turns.values()])))


def cost(entrant: Entrant, bare: Entrant) -> Cost:
    """Background Python holds the interpreter's lock, so its time is added in full to the wall time too."""
    own = np.array(list(entrant.turns.values()))
    base = np.array([bare.turns[number] for number in entrant.turns])
    median = float(np.median(own[:, 1] / base[:, 1])) - 1
    step_s = float(np.median(base[:, 1]))
    own = own + np.array([entrant.threads_s + entrant.children_s, entrant.threads_s])
    base = base + np.array([bare.threads_s + bare.children_s, bare.threads_s])
    draws = np.random.default_rng(0).integers(len(own), size=(2000, len(own)))
    low, high = np.percentile(own[draws].sum(axis=1) / base[draws].sum(axis=1) - 1, [2.5, 97.5], axis=0)
    cpu, wall = zip(own.sum(axis=0) / base.sum(axis=0) - 1, low, high, strict=True)
    return Cost(step_s, median, cpu, wall)
