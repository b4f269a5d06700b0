"""Where a NaN or an infinity was born. One step later every weight has it, so this watches every step."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from ..reading import Reading
from ..step import Step
from .base import Outcome, Probe, Site
from .batch import Batch
from .finite_hooks import OutputHooks, register_first
from .finite_light import LightWatch
from .finite_shelf import Shelf
from .finite_sums import Sums, Table, total
from .graph import in_backward
from .sentinels import Sentinels

_GRADIENT_HOOK_S = 50e-6  # about what following one output through backward costs


class Finite(Probe):
    """Reduces each layer's output to its sum, which is finite only if every element is.

    On a CPU that waits until there is a sign of harm: see `Shelf`.

    Backward is followed in the same way on deep steps, and on all steps if that is cheap beside the step. Otherwise
    the sentinels stand for the layers' gradients. They also show a finite explosion, so that is signalled here too.
    """

    name = "non-finite"
    keys = ("non_finite",)

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._outputs, self._gradients = Sums(), Sums()
        self._shelf = Shelf()
        self._sentinels = Sentinels(site.layout)
        self._habitual: set[tuple[str, bool]] = set()  # (layer, is NaN): seen to do no harm, such as masked logits
        self._follows_all = True
        self._follows_first = False
        self._learning = False  # whether this forward tries the shelf out
        self._gradients_read = False  # in this micro-batch
        self._shelved = 0
        self._on_gradient = site.callback(self, self._see_gradient)
        self._hooks = OutputHooks(site, site.callback(self, self._see_output), self._shelf)
        self.light = LightWatch(site, self._hooks, self._shelf, self._outputs, self._habitual)

    def lighten(self) -> None:
        """Light steps are coming, and `light` takes over."""
        self._follows_all = False

    def forward_begin(self, step: Step, batch: Batch) -> None:
        self._hooks.forward_begin()
        self._follows_all = step.deep or self._follows_all
        # Averaged gradients are bad on every rank, but what reaches the first layer's output is this rank's own.
        self._follows_first = self.site.layout.world_size > 1
        if self._shelf.entries:  # a second forward, or one whose result was dropped
            self._empty_shelf(harm=True)
        at_hand = self.site.device.at_hand and not self._follows_first
        self._learning = at_hand and step.deep and self.site.options.every != 1  # for the steps between
        self._hooks.pairs.listening = self._learning and self.site.governor.may_lighten
        if at_hand and not self._follows_all:
            self._shelf.open()

    def forward_end(self, step: Step, output: Any) -> None:
        self._shelf.shut()
        self._hooks.forward_end()

    def _see_output(self, layer: str, output: Any) -> None:
        if self.site.batch is None and not torch.is_grad_enabled():
            return
        if (value := total(output)) is None:
            return
        if self._shelf.takes:
            self._shelf.put_sum(layer, value)
        elif not in_backward():
            if self._learning:
                self._shelf.try_out(layer, output)
            elif self._shelf.entries:  # a layer that is called by itself, after the model
                self._empty_shelf(harm=True)
            self._outputs.add(layer, value)
        if (self._follows_all or self._follows_first) and register_first(output, partial(self._on_gradient, layer)):
            self._follows_first = False

    def _see_gradient(self, layer: str, gradient: torch.Tensor | None) -> None:
        if (value := total(gradient)) is not None:
            self._gradients.add(layer, value)

    def backward_end(self, step: Step) -> None:
        self._gradients.end_pass()

    def gradients_ready(self, step: Step) -> None:
        self._sentinels.read(step)
        self._gradients_read = True

    def abandon(self, step: Step) -> None:
        self._shelf.shut()
        self._shelf.clear()

    def micro_end(self, step: Step, outcome: Outcome) -> None:
        self._shelf.shut()
        if self._shelf.entries:
            self._empty_shelf(harm=not self._learning and not self._is_harmless(step, outcome))
        if self._hooks.pairs.listening:
            self._hooks.pairs.learn(self._shelf.lasting)
        self._learning = self._gradients_read = False

    def _is_harmless(self, step: Step, outcome: Outcome) -> bool:
        loss = None if outcome.loss is None else step.keep_number(outcome.loss)
        if not (isinstance(loss, float) and math.isfinite(loss)):
            return False
        if not self._gradients_read:  # some frameworks tell only of a step's last backward
            self._sentinels.read(step)
        return self._sentinels.are_finite()

    def _empty_shelf(self, harm: bool) -> None:
        if self._learning:
            self._shelf.learn()
        elif harm:
            for layer, output in self._shelf.take():
                if (value := total(output)) is not None:
                    self._outputs.add(layer, value)
        else:
            self._shelved += len(self._shelf.entries)
            self._shelf.clear()

    def step_end(self, step: Step) -> None:
        followed, calls = self._follows_all, len(self._outputs) + self._shelved
        self._follows_all, self._shelved = self.site.governor.can_afford(calls * _GRADIENT_HOOK_S), 0
        outputs, gradients = self._outputs.keep(step), self._gradients.keep(step)
        sample = self._sentinels.keep(step)

        def finish(reading: Reading) -> None:
            sampled, skipped = Sentinels.sizes(sample), _skipped(reading)
            sizes, scale = reading.squares.get("gradient") or sampled, reading.scalars.get("train/loss_scale") or 1
            if finding := self._judge(reading, outputs, gradients, sizes, followed):
                reading.signals["skipped_non_finite" if skipped else "non_finite"] = finding
            elif not skipped and (surge := self._sentinels.surge(sampled, scale)):
                reading.signals["gradient_surge"] = surge

        self.later(step, finish)

    def _judge(
        self, reading: Reading, outputs: Table, gradients: Table, sizes: dict[str, float], followed: bool
    ) -> dict[str, Any] | None:
        """The origin, if there was harm: a loss or a gradient that is not finite. ``sizes`` are by layer."""
        bad_outputs, bad_gradients = outputs.non_finite(), gradients.non_finite()
        bad_loss = not math.isfinite(reading.sums.get("loss", 0.0))
        if not bad_loss:
            if _skipped(reading):
                return None
            known = [*sizes.values(), *filter(None, [reading.scalars.get("train/grad_norm")])]
            if all(map(math.isfinite, known)) and (known or not bad_gradients):
                self._habitual.update((each.layer, math.isnan(each.value)) for each in bad_outputs)
                return None
        for each in bad_outputs:
            if (each.layer, math.isnan(each.value)) not in self._habitual:
                return {"phase": "forward", "layer": each.layer, "value": str(each.value)}
        if bad_loss:
            return {"phase": "loss", "layers_seen": bool(outputs)}
        if bad_gradients and followed:
            first = bad_gradients[0]  # it came out of the layer that backward had reached before
            return {"phase": "backward", "layer": first.after or first.layer, "own": True, "at_loss": not first.after}
        bad = [name for name in self.site.layers.names if not math.isfinite(sizes.get(name, 0.0))]
        exact = "gradient" in reading.squares
        return {"phase": "backward", "layer": bad[-1] if bad else None, "own": bool(bad_gradients), "rough": not exact}

    def close(self) -> None:
        self._hooks.close()


def _skipped(reading: Reading) -> bool:
    """Whether a loss scaler has kept this step from the weights, or may have."""
    return bool(reading.scalars.get("train/skipped", "train/loss_scale" in reading.scalars))
