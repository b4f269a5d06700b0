"""The base class of probes, and the events that they receive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ..instrument.batch import Batch
from ..instrument.context import RunContext
from ..instrument.graph import Graph, LayerCall
from ..instrument.step import Cadence, Finisher, Step

NO_UPDATE = "On some deep steps no update was seen: the loss scaler skipped it, or the optimizer's step is compiled."


@dataclass(frozen=True, slots=True)
class MicroBatchResult:
    """What the framework or the user reports at the end of a micro-batch. Each value is a number, a tensor or None."""

    loss: Any = None
    samples: Any = None
    tokens: Any = None
    loss_is_predivided: bool = False  # already divided, so that the step's loss is the sum over its micro-batches


class Probe:
    """One measurement. A probe overrides the events that it needs, and is turned off at its first exception.

    Events come in the order in which they are listed here, and only on steps that the probe's `cadence` selects. With
    an optimizer's closure, `update_begin` comes before the forward, and again after each backward. Events
    run on the training thread, except that on a GPU autograd's own thread sends those that come during a backward.
    A probe never reads a tensor's values: it calls `Step.copy_to_host`, and reads them in a finisher.
    """

    name: ClassVar[str]  # as in "the gradient probe failed"
    keys: ClassVar[Sequence[str]]  # the metrics and alerts that are unavailable without it
    cadence = Cadence.EVERY_STEP  # a probe may change its own, with effect from the next step
    every_rank: ClassVar[bool] = True  # otherwise it runs on rank 0 alone
    reads_times: ClassVar[bool] = False  # if so, its finishers do not run for a step whose times the device has lost
    background_cpu_s = 0.0  # the CPU time of any thread that it runs, which counts as overhead

    def __init__(self, context: RunContext) -> None:
        self.context = context

    def when_readable(self, step: Step, finish: Finisher) -> None:
        """Call ``finish(metrics)`` on the training thread, once the step's deferred values and spans can be read."""
        step.finishers.append((self, finish))

    def after_other_finishers(self, step: Step, finish: Finisher) -> None:
        """Like `when_readable`, but after every probe's `when_readable`, for a finisher that reads others' metrics."""
        step.late_finishers.append((self, finish))

    def callback(self, method: Callable[..., object]) -> Callable[..., None]:
        """Make a method safe to register as a torch hook: guarded, and counted in the overhead."""
        return self.context.callback(self, method)

    def mark_unavailable(self, reason: str | None) -> None:
        """Record why this probe's `keys` are missing. None withdraws the reason."""
        self.context.metadata.mark_unavailable(self.keys, reason)

    def attach_hooks(self, step: Step) -> None:
        """Before the step's first forward, and again after an evaluation or a save inside the step."""

    def forward_begin(self, step: Step, batch: Batch) -> None:
        """Before each training forward. Under the Trainer and Lightning, ``batch`` is what the data loader gave."""

    def model_inputs(self, step: Step, batch: Batch) -> None:
        """With the inputs of each call of the model that is trained on.

        Under the Trainer one forward may have several, as with Sentence-Transformers, and their inputs need not be the
        loader's, as with GRPO. Where no call can be seen, it comes once, with the batch of `forward_begin`.
        """

    def model_output(self, step: Step, output: Any) -> None:
        """Under the Trainer, after each call of `model_inputs` that was seen. Elsewhere `forward_end` has it."""

    def layer_begin(self, step: Step, call: LayerCall) -> None:
        """Before a layer's forward, or its replay by activation checkpointing. Only on deep steps."""

    def layer_end(self, step: Step, call: LayerCall, output: Any) -> None:
        """After that forward or replay. ``output`` is None if it raised. Only on deep steps."""

    def graph(self, step: Step, graph: Graph) -> None:
        """When a forward or replay has made autograd nodes that have not yet run. Only on deep steps."""

    def forward_end(self, step: Step, output: Any) -> None:
        """After each training forward, and after one without gradients, such as a target network's.

        ``output`` is the model's, or the loss where the framework computes that.
        """

    def backward_begin(self, step: Step) -> None:
        """Before a backward pass has changed any gradient. Under a DeepSpeed engine it may come twice."""

    def backward_end(self, step: Step) -> None:
        """After each backward pass."""

    def gradients_ready(self, step: Step) -> None:
        """When the gradients are averaged over ranks and not yet clipped. It comes again if another backward does."""

    def update_begin(self, step: Step, optimizer: int) -> None:
        """Before the update of the optimizer with this index, after any clipping. Not for a skipped update."""

    def update_end(self, step: Step, optimizer: int) -> None:
        """After that update."""

    def named_phase_changed(self, step: Step) -> None:
        """At any point, when ``context.state.named_phase`` has changed."""

    def micro_batch_failed(self, step: Step) -> None:
        """When a forward or backward has raised. That micro-batch gets no `micro_batch_end`."""

    def micro_batch_end(self, step: Step, result: MicroBatchResult, last: bool) -> None:
        """After each micro-batch. ``last`` is true if it is known to be the step's last."""

    def step_end(self, step: Step) -> None:
        """After the step's last micro-batch and update. This is the last chance to add tensors and finishers."""

    def remove_hooks(self, step: Step) -> None:
        """After `step_end`, and before an evaluation or a save inside the step."""

    def close(self) -> None:
        """At the run's end, or when the probe is turned off, whatever its cadence."""
