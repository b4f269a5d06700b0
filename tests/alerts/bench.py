"""An `AlertEngine` fed with constructed records, on a clock that only the test moves."""

import random

from deepseed_callbacks.alerts.engine import AlertEngine
from deepseed_callbacks.core.heartbeat import Heartbeat
from deepseed_callbacks.core.progress import Progress
from deepseed_callbacks.core.schema import Record
from deepseed_callbacks.core.signals import Signals
from tests.support import FakeClock

BLOCKS = [f"layers.{index}" for index in range(5)]
LAYERS = ["embed", *BLOCKS, "head"]
GB = 10**9


def times(data=1.0, forward=30.0, backward=60.0, optimizer=8.0, other=1.0):
    phases = dict(data=data, forward=forward, backward=backward, optimizer=optimizer, other=other)
    return {"time/step_ms": sum(phases.values())} | {f"time/{name}_ms": value for name, value in phases.items()}


def by_rank(*scalars):
    return {key: {rank: each[key] for rank, each in enumerate(scalars)} for key in scalars[0]}


class Bench:
    def __init__(self, ranks=1, **meta):
        self.clock, self.random = FakeClock(), random.Random(0)
        self.heartbeat, self.progress = Heartbeat(self.clock), Progress(0, 0, None, meta.get("total_steps"))
        hardware = {"device": "cuda:0", "memory_bytes": 16 * GB, "world_size": ranks}
        meta = {"first_step": 1, "layers": LAYERS, "hardware": hardware} | meta
        self.alert_engine = AlertEngine(meta, self.heartbeat, self.progress)
        self.step, self.alerts, self.ticked = 0, [], []

    def wait(self, seconds):
        """Let time pass without a step, ticking once a second."""
        until = self.clock() + seconds
        while self.clock() < until:
            second, pause = int(self.clock()), min(1.0, until - self.clock())
            self.clock.sleep(pause)
            if int(self.clock()) > second:
                records = self.alert_engine.tick()
                self.ticked += records
                self.alerts += [alert for record in records for alert in record.alerts]

    def feed(self, scalars=(), count=1, signals=(), **tables):
        """End ``count`` steps. ``scalars`` may be a function of the step."""
        by_rank_signals = {rank: Signals(**fields) for rank, fields in dict(signals).items()}
        for _ in range(count):
            self.step += 1
            values = dict(scalars(self.step) if callable(scalars) else scalars)
            self.wait(values.get("time/step_ms", 0.0) / 1000)
            self.heartbeat.at, self.heartbeat.last_step = self.clock(), self.step
            self.progress.advance(self.step, 100, self.clock())
            self.alerts += self.alert_engine.examine(Record(self.step, self.clock(), values, **tables), by_rank_signals)
        return self

    def found(self):
        return [(alert.kind, alert.step, alert.layer, alert.rank) for alert in self.alerts]

    def only(self, kind):
        assert [alert.kind for alert in self.alerts] == [kind]
        return self.alerts[0]
