"""What DeepSeed costs, beside a bare loop and other monitors. `docs/performance.md` gives the method and the results.

    pip install '.[benchmarks]'
    python benchmarks/overhead.py [--device cuda] [--rounds N] [PART ...]

It needs Linux and a quiet machine. All parts together take about 20 minutes.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import io
import itertools
import sys
import tempfile
import timeit
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import psutil
import torch

from benchmarks import overhead_jobs as jobs
from benchmarks import overhead_trainers as trainers
from benchmarks.overhead_monitors import Bare, DeepSeed, TraceMl, WandbWatch
from benchmarks.overhead_race import Cost, Entrant, cost, race
from deepseed_callbacks import watch
from deepseed_callbacks.core.hardware import cpu_model_name

# Named sinks, since "auto" would join the run of `wandb.watch`. They are what it picks when there is no tracker.
APART = partial(DeepSeed, sinks=["tensorboard", "console"])
LLAMA = "Llama, 12 layers of width 128, batch 2 x 64"
PEERS = (
    ("wandb.watch", WandbWatch, "wandb", 12),
    ("traceml-ai", TraceMl, "traceml_ai", 2),
)


def say(line: str) -> None:
    print(line, file=sys.__stdout__, flush=True)


def judge(what: str, value: float, most: float, form: str = "{:.2%}") -> None:
    say(f"  {'met   ' if value <= most else 'MISSED'}  {what}: {form.format(value)}, against {form.format(most)}")


def table(title: str, make_job, others: list[Entrant], options, rounds: int, loop=Bare) -> dict[str, Cost]:
    """Print a race's results, and give each entrant's cost."""
    bare = Entrant("bare", loop)
    entrants = [Entrant("bare again", loop), *others]
    race(make_job, [bare, *entrants], options.device, rounds, options.alone)
    costs = {entrant.name: cost(entrant, bare) for entrant in entrants}
    say(f"\n{title}: {costs['bare again'].step_s * 1000:.1f} ms a step, {rounds} rounds")
    say(f"  {'':20}{'median step':>12}{'CPU, in all':>30}{'wall, in all':>30}{'background':>12}{'its own figure':>16}")
    for entrant in entrants:
        each = costs[entrant.name]
        cpu, wall = ("{:+.2%} ({:+.2%}, {:+.2%})".format(*share) for share in (each.cpu, each.wall))
        background = (entrant.threads_s + entrant.children_s) / each.step_s
        claimed = "" if entrant.claimed is None else f"{entrant.claimed:.2%}"
        say(f"  {entrant.name:20}{each.median:>+12.2%}{cpu:>30}{wall:>30}{background:>12.2%}{claimed:>16}")
    return costs


def peers(options) -> None:
    others = [Entrant("DeepSeed", APART), Entrant("DeepSeed, every=1", partial(APART, every=1), 4)]
    for name, kind, package, one_round_in in PEERS:
        if find_spec(package):
            others.append(Entrant(name, kind, one_round_in))
        else:
            say(f"{name} is left out, since {package} is not installed.")
    costs = table(LLAMA, partial(jobs.llama, options.device), others, options, options.rounds)
    if "traceml-ai" in costs:
        judge("defaults, against traceml-ai", costs["DeepSeed"].most, costs["traceml-ai"].most)


def _in_framework(name: str, loop, ours, options) -> None:
    others = [Entrant("DeepSeed", ours), Entrant("DeepSeed, every=1", partial(ours, every=1), 4)]
    table(f"{LLAMA}, in {name}", partial(jobs.llama, options.device), others, options, options.rounds, loop)


def trainer(options) -> None:
    _in_framework("the Hugging Face Trainer", trainers.BareTrainer, trainers.DeepSeedInTrainer, options)


def lightning(options) -> None:
    _in_framework("Lightning", trainers.BareLightning, trainers.DeepSeedInLightning, options)


def _size_for(step_s: float, make_job, sizes) -> int:
    """The size at which a step takes nearest ``step_s``. The sizes take turns, since the machine's speed drifts."""
    candidates = {size: (make_job(size), []) for size in sizes}
    for _ in range(round(0.5 / step_s)):
        for job, times in candidates.values():
            times += timeit.repeat(job.step, number=1, repeat=6)[1:]
    return min(sizes, key=lambda size: abs(median(candidates[size][1]) - step_s))


def long(options) -> None:
    """The 12-layer job with a batch that makes a step take about 150 ms. Only a CPU's steps are sized for that."""
    if options.device == "cpu":
        rows = _size_for(0.15, lambda rows: jobs.llama("cpu", batch=(rows, 64)), range(3, 11))
        title, make_job = (
            f"Llama, 12 layers of width 128, batch {rows} x 64",
            partial(jobs.llama, "cpu", batch=(rows, 64)),
        )
    else:
        title = "Llama, 12 layers of width 1024, batch 4 x 512"
        make_job = partial(jobs.llama, options.device, 12, 1024, (4, 512))
    costs = table(title, make_job, [Entrant("DeepSeed", DeepSeed)], options, options.rounds)
    judge("defaults", costs["DeepSeed"].most, 0.01)


def short(options) -> None:
    """About 5 ms a step. Only a CPU's steps are sized for that."""
    make_job = partial(jobs.perceptron, options.device, 4, 256)
    rows = _size_for(0.005, make_job, range(48, 241, 16)) if options.device == "cpu" else 128
    title = f"Perceptron, 4 layers of width 256, batch {rows}"
    ours = table(title, partial(make_job, rows), [Entrant("DeepSeed", DeepSeed)], options, options.rounds)["DeepSeed"]
    judge("defaults", ours.most * ours.step_s * 1e6, 300, "{:.0f} us a step")


def _added_s(make_job, options, rounds: int, **settings) -> float:
    """The CPU time that DeepSeed adds to the median turn's steps, with its background."""
    bare, ours = Entrant("bare", Bare), Entrant("DeepSeed", partial(DeepSeed, **settings))
    race(make_job, [bare, ours], options.device, rounds, options.alone / 4)
    return median(ours.turns[number][0] - cpu_s for number, (cpu_s, _) in bare.turns.items()) + ours.threads_s


def depth(options) -> None:
    say("\nA deep step of a Llama of width 64")
    costs = [_added_s(partial(jobs.llama, options.device, n, 64, (1, 16)), options, 200, every=1) for n in (12, 120)]
    say(f"  {costs[0] * 1000:.1f} ms with 12 layers, and {costs[1] * 1000:.1f} ms with 120")
    judge("ten times the layers", costs[1] / costs[0], 10, "{:.1f} times")


def _heap_bytes(process: psutil.Process) -> int:
    """Without the libraries' own pages, which the system drops as it likes."""
    sizes = process.memory_full_info()
    return sizes.rss - sizes.shared + sizes.swap


def memory(options) -> None:
    say(f"\nHeap memory over {options.steps:,} steps, above the loop's own")
    job, process, sizes = jobs.hollow(options.device, 2), psutil.Process(), []
    for _ in range(1000):
        job.step()
    gc.collect()
    before = _heap_bytes(process)
    with tempfile.TemporaryDirectory() as folder, watch(job.model, job.optimizer, log_dir=folder) as monitor:
        for _ in range(10):
            for _ in range(options.steps // 10):
                monitor.step(job.step())
            sizes.append((_heap_bytes(process) - before) / 1e6)
    say("  after each tenth: " + ", ".join(f"{size:.0f}" for size in sizes) + " MB")
    judge("the most", max(sizes), 50, "{:.0f} MB")


def _peak_bytes(step, device: str) -> int:
    """The most that is allocated during a step, above what was before it."""
    if device != "cpu":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda each: each.start_ns())))


def deep_memory(options) -> None:
    job = jobs.llama(options.device, 12, 1024, (1, 16))  # few activations, so that the peak is at the update
    job.optimizer = torch.optim.AdamW(job.model.parameters(), lr=1e-6, fused=True)
    job.step()
    bare = _peak_bytes(job.step, options.device)
    with tempfile.TemporaryDirectory() as folder, watch(job.model, job.optimizer, log_dir=folder, every=1) as monitor:
        deep = _peak_bytes(lambda: monitor.step(job.step()), options.device)
    state = 16 * job.model.num_parameters()
    say(f"\nThe peak of a deep step, with {state / 1e6:.0f} MB of weights, gradients and optimizer state")
    judge("added", (deep - bare) / 1e6, max(state / 100, 64e6) / 1e6, "{:.1f} MB")


PARTS = {part.__name__: part for part in (memory, deep_memory, depth, short, long, trainer, lightning, peers)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--rounds", type=int, default=768, help="turns that each monitor takes")
    parser.add_argument("--alone", type=float, default=16.0, help="seconds that each runs alone, for its background")
    parser.add_argument("--steps", type=int, default=1_000_000, help="for the memory part")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)  # keeps a GPU's backward on the thread that is timed
    card = cpu_model_name() if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    say(f"{card}, one thread, torch {torch.__version__}")
    # Memory comes first, since the heap that another part frees would hide ours.
    for name in sorted(options.parts or PARTS, key=list(PARTS).index):
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):  # our console's lines
            PARTS[name](options)


if __name__ == "__main__":
    main()
