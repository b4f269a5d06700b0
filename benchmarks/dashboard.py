"""How quickly the dashboard opens a long run, and in how much memory.

    python benchmarks/dashboard.py                   # 100,000 and 1,000,000 steps; needs chromium and 3 GB of disk
    python benchmarks/dashboard.py --steps 100000

The run is synthetic: 96 gated layers, 23 scalars on every step at full precision, and every per-layer metric on each
deep step. The log is in the page cache. The server is a real `deepseed serve`, and the page is in headless Chromium,
with an empty cache. Times are wall-clock, with the server's own CPU seconds beside them. First charts are the
median of five starts. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from deepseed_callbacks.core.schema import GATE_BINS, Record, keys_of
from deepseed_callbacks.runs import logformat
from deepseed_callbacks.views.pages import VIEWS
from tests.browser import buffer_events, chromium, open_page, serve

LAYERS = [f"model.layers.{n}" for n in range(96)]
SPIKE = 77.0
TARGET_STEPS = 100_000
EVERY_STEP_SCALARS = {
    "train/loss": 2.0,
    "train/lr": 3e-4,
    "train/grad_norm": 1.0,
    "time/step_ms": 500.0,
    "time/data_ms": 10.0,
    "time/forward_ms": 150.0,
    "time/backward_ms": 300.0,
    "time/optimizer_ms": 30.0,
    "time/other_ms": 10.0,
    "throughput/samples_per_s": 64.0,
    "throughput/tokens_per_s": 65_536.0,
    "throughput/padding_fraction": 0.1,
    "throughput/mfu": 0.4,
    "progress/tokens": 1e9,
    "progress/fraction": 0.5,
    "progress/eta_s": 5e4,
    "progress/steps_per_s": 2.0,
    "progress/tokens_per_s": 65_000.0,
    "memory/allocated_bytes": 4e10,
    "memory/reserved_bytes": 5e10,
    "memory/peak_since_start_bytes": 6e10,
    "gpu/utilization": 90.0,
    "monitor/overhead": 0.009,
}
DEEP_STEP_SCALARS = {f"memory/{part}_bytes": 1e10 for part in ("parameters", "gradients", "optimizer", "activations")}


class SyntheticLog:
    """Writes the synthetic run. Records are drawn from a pre-encoded pool, since encoding a million takes minutes."""

    def __init__(self, directory: Path, steps: int, every: int) -> None:
        self._random, self._every, self.step = np.random.default_rng(0), every, 0
        self.spike_step = steps // 2 // every * every + 1
        self._plain = [self._encoded_body(deep=False) for _ in range(20_000)]
        self._deep = [self._encoded_body(deep=True) for _ in range(1000)]
        self._pick = random.Random(0).choice
        directory.mkdir()
        self.path = logformat.segment_path(directory, 1)
        self.path.write_bytes(logformat.encode_header(1, {"layers": LAYERS, "state": "running"}))
        self._began = time.time() - steps / 2
        self.add(steps)

    def _encoded_body(self, deep: bool, spike: bool = False) -> bytes:
        """A random record's encoded line, without the step and time at its start."""

        def noisy(value: float, count: int) -> list[float]:
            return (value * self._random.uniform(0.95, 1.05, count)).tolist()

        scalars = {
            key: noisy(value, 1)[0]
            for key, value in (EVERY_STEP_SCALARS | DEEP_STEP_SCALARS if deep else EVERY_STEP_SCALARS).items()
        }
        layers = {key: dict(zip(LAYERS, noisy(0.5, len(LAYERS)), strict=True)) for key in keys_of("layer") if deep}
        bins = {"gate_histogram": {name: tuple(noisy(0.05, GATE_BINS)) for name in LAYERS}} if deep else {}
        if spike:
            scalars["train/loss"] = layers["grad_norm"][LAYERS[40]] = SPIKE
        line = logformat.encode_record(Record(0, 0, scalars, layers, bins), LAYERS)
        return line[line.index(b',"scalars"') :]

    def add(self, count: int) -> None:
        with self.path.open("ab") as file:
            for step in range(self.step + 1, self.step + count + 1):
                pool = self._deep if (step - 1) % self._every == 0 else self._plain
                body = self._encoded_body(deep=True, spike=True) if step == self.spike_step else self._pick(pool)
                file.write(b'{"step":%d,"time":%.3f%b' % (step, self._began + step / 2, body))
        self.step += count


def timed(process: psutil.Process, work: Callable[[], object]) -> tuple[float, float]:
    """Run ``work``, and return the wall-clock seconds and the CPU seconds that ``process`` used."""
    cpu, wall = sum(process.cpu_times()[:2]), time.perf_counter()
    work()
    return time.perf_counter() - wall, sum(process.cpu_times()[:2]) - cpu


def browser_cpu_s() -> float:
    total = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:2]) if "chrom" in child.name() else 0
    return total


def peak_mb(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def spike_is_drawn(tab: Any, step: int) -> bool:
    tab.show("Overview")
    loss = tab.traces("training_loss")[0]
    tab.show("Layers")
    cells = tab.traces("gradient_norm")[0]["customdata"]
    return (step, SPIKE) in zip(loss["x"], loss["y"], strict=True) and SPIKE in cells[40]


def live_update(tab: Any, log: SyntheticLog, process: psutil.Process) -> tuple[float, float]:
    """The time from writing a step until the Overview draws it, as wall and CPU seconds. The slowest of five tries."""

    def one_step() -> None:
        log.add(1)
        drawn = "step => document.querySelector('[data-chart=training_loss] .plot').data[0].x.at(-1) === step"
        while not tab.frame.evaluate(drawn, log.step):
            tab.page.wait_for_timeout(20)
        tab.settle()

    tab.show("Overview")
    return max(timed(process, one_step) for _ in range(5))


def first_charts(log: SyntheticLog, browser: Any) -> tuple[float, float, float]:
    """The time until a new page on a new server shows its charts: wall, server CPU and browser CPU seconds."""
    with serve(log.path.parents[1]) as server:
        with log.path.open("rb") as file:  # the system may have dropped it from the page cache
            while file.read(1 << 24):
                pass
        process, began = psutil.Process(server.process.pid), []

        def clocks() -> np.ndarray:
            return np.array([time.perf_counter(), sum(process.cpu_times()[:2]), browser_cpu_s()])

        with open_page(server.url, browser=browser, prepare=lambda page: began.append(clocks())) as tab:
            spent = clocks() - began[0]
            assert "training_loss" in tab.drawn()
    return tuple(spent.tolist())


def measure(folder: Path, steps: int, every: int) -> dict[str, Any]:
    log = SyntheticLog(folder / "run", steps, every)
    result: dict[str, Any] = {"steps": steps, "log_mb": log.path.stat().st_size / 1e6}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with chromium() as browser:
        wall_s, cpu_s, browser_s = map(
            statistics.median, zip(*(first_charts(log, browser) for _ in range(5)), strict=True)
        )
        result["first_charts_s"], result["first_charts_browser_cpu_s"] = (wall_s, cpu_s), browser_s
        with serve(folder) as server:
            process = psutil.Process(server.process.pid)
            with open_page(server.url, browser=browser) as tab:
                result["first_look_s"] = {
                    view.title: timed(process, lambda view=view: tab.show(view.title))
                    for view in list(VIEWS.values())[1:]
                }
                spike = spike_is_drawn(tab, log.spike_step)
                result["live_s"] = {"by events": live_update(tab, log, process)}
            with open_page(server.url, browser=browser, prepare=buffer_events) as tab:
                result["live_s"]["by polling"] = live_update(tab, log, process)
            result["refresh_s"] = {}
            for name, view in VIEWS.items():
                times = []
                for _ in range(5):
                    log.add(every)
                    address = f"{server.url}api/view?run=run&view={name}"
                    request = urllib.request.Request(address, headers={"Accept-Encoding": "gzip"})
                    times.append(timed(process, lambda request=request: opener.open(request).read()))
                result["refresh_s"][view.title] = tuple(map(statistics.median, zip(*times, strict=True)))
            result["server_mb"] = peak_mb(process)

        report, start = folder / "report.html", time.perf_counter()
        command = [sys.executable, "-m", "deepseed_callbacks", "report", folder / "run", "-o", report]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
            usage = os.wait4(child.pid, 0)[2]
        result["report_s"] = (time.perf_counter() - start, usage.ru_utime + usage.ru_stime)
        result["report_process_mb"], result["report_mb"] = usage.ru_maxrss * 1024 / 1e6, report.stat().st_size / 1e6
        with open_page(report.as_uri(), browser=browser) as tab:
            result["spike"] = spike and spike_is_drawn(tab, log.spike_step)
    return result


def print_result(result: dict[str, Any]) -> None:
    print(f"\n{result['steps']:,} steps, a log of {result['log_mb']:,.0f} MB{'':14}wall s   CPU s")
    rows = {
        "first charts, drawn in the browser": result["first_charts_s"],
        **{f"first look at {view}, drawn": times for view, times in result["first_look_s"].items()},
        **{f"refresh of {view}, the reply": times for view, times in result["refresh_s"].items()},
        **{f"live update {how}, drawn": times for how, times in result["live_s"].items()},
        "writing the .html report": result["report_s"],
    }
    for label, (wall, cpu) in rows.items():
        print(f"  {label:42}{wall:8.2f}{cpu:8.2f}")
    print(f"  the browser's CPU until the first charts: {result['first_charts_browser_cpu_s']:.2f} s")
    print(f"  report: {result['report_mb']:.1f} MB; the one-step spike is {'kept' if result['spike'] else 'LOST'}")
    print(
        f"  peak memory: server {result['server_mb']:.0f} MB, report {result['report_process_mb']:.0f} MB", flush=True
    )


def check_targets(results: list[dict[str, Any]]) -> dict[str, bool]:
    """Whether each performance target was met, by its description."""
    met = {
        "the spike is kept": all(result["spike"] for result in results),
        "under 1 GB": all(max(result["server_mb"], result["report_process_mb"]) < 1000 for result in results),
    }
    for result in results:
        if result["steps"] == TARGET_STEPS:
            met["first charts within 3 s"] = result["first_charts_s"][0] <= 3
            met["every refresh within 0.3 s"] = max(wall for wall, _ in result["refresh_s"].values()) <= 0.3
            met["a live update within 2 s"] = max(wall for wall, _ in result["live_s"].values()) <= 2
            met["the report under 10 MB"] = result["report_mb"] < 10
    small, large = results[0], results[-1]
    if (growth := large["steps"] / small["steps"]) > 1:
        time_ratio = large["first_charts_s"][1] / small["first_charts_s"][1]
        memory_ratio = large["server_mb"] / small["server_mb"]
        label = f"at most linear: {growth:g} × the steps, {time_ratio:.1f} × the CPU, {memory_ratio:.1f} × the memory"
        met[label] = max(time_ratio, memory_ratio) <= growth
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, nargs="+", default=[TARGET_STEPS, 1_000_000])
    parser.add_argument("--every", type=int, default=32, help="steps between deep steps (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    arguments, results = parser.parse_args(), []
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start")
    for steps in sorted(arguments.steps):
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(Path(folder), steps, arguments.every))
        print_result(results[-1])
    met = check_targets(results)
    print("", *(f"{'met   ' if good else 'MISSED'} {target}" for target, good in met.items()), sep="\n")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    return int(not all(met.values()))


if __name__ == "__main__":
    sys.exit(main())
