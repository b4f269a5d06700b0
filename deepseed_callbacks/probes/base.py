"""What a probe is, and what it is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch

from ..core.guard import Guard
from ..core.metadata import RunMetadata
from ..core.options import Options
from ..core.rank_metrics import RankMetrics
from ..core.worker import Worker
from ..engine.overhead import OverheadController
from ..instrument.step import Step
from ..sharding.layout import Layout
from ..torch_utils.devices import Device, Machine
from ..torch_utils.layers import LayerMap

if TYPE_CHECKING:
    from ..instrument.batch import Batch
    from ..instrument.graph import Graph, LayerCall

NO_UPDATE = "On some deep steps no update was seen: the loss scaler skipped it, or the optimizer's step is compiled."


class MicroBatchResult(NamedTuple):
    """What the caller says of a micro-batch that has ended."""

    loss: Any = None
    samples: Any = None
    tokens: Any = None
    loss_is_share: bool = False  # already divided, so that the step's loss is the sum


@dataclass
class RunContext:
    """The job that is being watched."""

    layers: LayerMap
    layout: Layout
    options: Options
    metadata: RunMetadata
    guard: Guard
    machine: Machine
    device: Device
    overhead: OverheadController
    # Turns a probe's method into one that is safe to hand to torch: guarded, and counted in our cost.
    callback: Callable[[Probe, Callable[..., object]], Callable[..., None]] = field(init=False)
    workers: list[Worker[Any]] = field(default_factory=list)  # the probes' threads, whose CPU time is our cost
    # The roster's index, by event and by whether the step is deep.
    listeners: dict[tuple[str, bool], list[tuple[Probe, Callable[..., object]]]] = field(default_factory=dict)
    cost_s: float = 0.0  # our time on the training thread, since a step was last charged with it
    autocast: torch.dtype | None = None
    batch: Batch | None = None  # of the training forward under way


class Probe:
    """One measurement. It overrides the events that it needs, and is retired at its first fault."""

    name: ClassVar[str]
    keys: ClassVar[Sequence[str]]  # what is unavailable without it
    deep_only = False

    def __init__(self, context: RunContext) -> None:
        self.context = context

    def when_readable(self, step: Step, finish: Callable[[RankMetrics], None]) -> None:
        """Call ``finish`` once the step's slots and spans can be read."""
        step.finishers.append((self, finish))

    def follow_every_step(self, wanted: bool) -> None:
        """Say whether there is anything to do between deep steps, for now."""
        if self.deep_only == wanted:
            self.deep_only = not wanted
            self.context.listeners.clear()

    def attach_hooks(self, step: Step) -> None:
        """A deep step's forward is near: put hooks in place. May be repeated."""

    def remove_hooks(self) -> None:
        """Take the hooks away again."""

    def forward_begin(self, step: Step, batch: Batch) -> None: ...

    def layer_begin(self, step: Step, call: LayerCall) -> None: ...

    def layer_end(self, step: Step, call: LayerCall, output: Any) -> None: ...

    def graph(self, step: Step, graph: Graph) -> None:
        """Autograd nodes that have been made and have not yet run."""

    def forward_end(self, step: Step, output: Any) -> None: ...

    def backward_end(self, step: Step) -> None: ...

    def gradients_ready(self, step: Step) -> None:
        """Gradients are complete and unclipped, unless another backward follows."""

    def update_begin(self, step: Step, optimizer: int) -> None: ...

    def update_end(self, step: Step, optimizer: int) -> None: ...

    def micro_batch_failed(self, step: Step) -> None:
        """The micro-batch under way has raised, and will have no end."""

    def micro_batch_end(self, step: Step, result: MicroBatchResult) -> None: ...

    def step_end(self, step: Step) -> None: ...

    def close(self) -> None: ...
