"""Where a NaN or an infinity was born. One step later every weight has it, so this watches every step."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from ..core.rank_metrics import RankMetrics
from ..instrument.batch import Batch
from ..instrument.graph import in_backward
from ..instrument.step import Step
from .base import Probe, RunContext
from .gradient_samples import GradientSamples
from .output_hooks import OutputHooks, register_first
from .tensor_sums import Sums, Table, total

_GRADIENT_HOOK_S = 50e-6  # about what following one output through backward costs


class NonFiniteTracker(Probe):
    """Reduces each layer's output to its sum, which is finite only if every element is.

    Backward is followed in the same way on deep steps, and on all steps if that is cheap beside the step. Otherwise
    the sentinels stand for the layers' gradients. They also show a finite explosion, so that is signalled here too.
    """

    name = "non-finite"
    keys = ("non_finite",)

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._outputs, self._gradients = Sums(), Sums()
        self._samples = GradientSamples(context.layout)
        self._known_benign: set[tuple[str, bool]] = set()  # (layer, is NaN): seen to do no harm, such as masked logits
        self._follows_all = True
        self._follows_first = False
        self._on_gradient = context.callback(self, self._see_gradient)
        self._hooks = OutputHooks(context, context.callback(self, self._see_output))

    def forward_begin(self, step: Step, batch: Batch) -> None:
        self._hooks.forward_begin()
        self._follows_all = step.deep or self._follows_all
        # Averaged gradients are bad on every rank, but what reaches the first layer's output is this rank's own.
        self._follows_first = self.context.layout.world_size > 1

    def forward_end(self, step: Step, output: Any) -> None:
        self._hooks.forward_end()

    def _see_output(self, layer: str, output: Any) -> None:
        if self.context.batch is None and not torch.is_grad_enabled():
            return
        if (value := total(output)) is None:
            return
        if not in_backward():
            self._outputs.add(layer, value)
        if (self._follows_all or self._follows_first) and register_first(output, partial(self._on_gradient, layer)):
            self._follows_first = False

    def _see_gradient(self, layer: str, gradient: torch.Tensor | None) -> None:
        if (value := total(gradient)) is not None:
            self._gradients.add(layer, value)

    def backward_end(self, step: Step) -> None:
        self._gradients.end_pass()

    def gradients_ready(self, step: Step) -> None:
        self._samples.read(step)

    def step_end(self, step: Step) -> None:
        followed, calls = self._follows_all, len(self._outputs)
        self._follows_all = self.context.overhead.can_afford(calls * _GRADIENT_HOOK_S)
        outputs, gradients = self._outputs.copy_to_host(step), self._gradients.copy_to_host(step)
        sample = self._samples.copy_to_host(step)

        def finish(metrics: RankMetrics) -> None:
            sampled, skipped = GradientSamples.sizes(sample), _skipped(metrics)
            sizes, scale = metrics.squares.get("gradient") or sampled, metrics.scalars.get("train/loss_scale") or 1
            if finding := self._judge(metrics, outputs, gradients, sizes, followed):
                metrics.signals["skipped_non_finite" if skipped else "non_finite"] = finding
            elif not skipped and (surge := self._samples.surge(sampled, scale)):
                metrics.signals["gradient_surge"] = surge

        self.when_readable(step, finish)

    def _judge(
        self, metrics: RankMetrics, outputs: Table, gradients: Table, sizes: dict[str, float], followed: bool
    ) -> dict[str, Any] | None:
        """The origin, if there was harm: a loss or a gradient that is not finite. ``sizes`` are by layer."""
        bad_outputs, bad_gradients = outputs.non_finite(), gradients.non_finite()
        bad_loss = not math.isfinite(metrics.sums.get("loss", 0.0))
        if not bad_loss:
            if _skipped(metrics):
                return None
            known = [*sizes.values(), *filter(None, [metrics.scalars.get("train/grad_norm")])]
            if all(map(math.isfinite, known)) and (known or not bad_gradients):
                self._known_benign.update((each.layer, math.isnan(each.value)) for each in bad_outputs)
                return None
        for each in bad_outputs:
            if (each.layer, math.isnan(each.value)) not in self._known_benign:
                return {"phase": "forward", "layer": each.layer, "value": str(each.value)}
        if bad_loss:
            return {"phase": "loss", "layers_seen": bool(outputs)}
        if bad_gradients and followed:
            first = bad_gradients[0]  # it came out of the layer that backward had reached before
            return {"phase": "backward", "layer": first.after or first.layer, "own": True, "at_loss": not first.after}
        bad = [name for name in self.context.layers.names if not math.isfinite(sizes.get(name, 0.0))]
        exact = "gradient" in metrics.squares
        return {"phase": "backward", "layer": bad[-1] if bad else None, "own": bool(bad_gradients), "rough": not exact}

    def close(self) -> None:
        self._hooks.close()


def _skipped(metrics: RankMetrics) -> bool:
    """Whether a loss scaler has kept this step from the weights, or may have."""
    return bool(metrics.scalars.get("train/skipped", "train/loss_scale" in metrics.scalars))
