"""The non-finite watch on light steps, which see the layers' outputs and nothing of backward."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ..step import Step
from ..tensors import tensors_in
from .base import Site
from .finite_hooks import OutputHooks
from .finite_shelf import Shelf
from .finite_sums import Sums, total

Finding = dict[str, Any]


class LightWatch:
    """On a CPU the shelf is judged by the model's output, and let go before backward, which then reuses its memory."""

    def __init__(
        self, site: Site, hooks: OutputHooks, shelf: Shelf, outputs: Sums, habitual: set[tuple[str, bool]]
    ) -> None:
        self._site, self._hooks, self._shelf, self._outputs, self._habitual = site, hooks, shelf, outputs, habitual
        self._spoilt: Finding | None = None  # if weights were not finite before this step's update
        self._output_seen = self._paired = False
        self.rest, self.resume = hooks.rest, hooks.resume

    def begin(self) -> None:
        self._paired = self._hooks.pair_up()

    def forward_begin(self) -> None:
        self._hooks.forward_begin()
        if self._site.device.at_hand:
            if self._shelf.entries:  # the end of the last forward was not seen
                self._shelf.clear()
            self._shelf.open(briefly=True)

    def forward_end(self, output: Any) -> None:
        shelf = self._shelf
        shelf.shut()
        if self._hooks.passing:
            self._hooks.forward_end()
        if not shelf.entries:
            return
        finite = _is_finite(output)
        self._output_seen |= finite is True
        # With a layer left out, a bad input need not be the output of the one that usually comes before.
        if finite or (self._paired and not self._ran_in_order()):
            shelf.clear()
            return
        fresh = False
        for layer, kept in shelf.take():
            if (value := total(kept)) is not None:
                self._outputs.add(layer, value)
                fresh = fresh or not (math.isfinite(size := float(value)) or self._is_habitual(layer, size))
        if fresh:
            self._spoilt = self._spoilt or self._spoilt_weights()

    def _ran_in_order(self) -> bool:
        ran = [layer for layer, _, _ in self._shelf.entries]
        return ran == [layer for layer in self._hooks.pairs.order or () if layer in ran or layer in self._shelf.lasting]

    def _is_habitual(self, layer: str, value: float) -> bool:
        return (layer, math.isnan(value)) in self._habitual

    def _spoilt_weights(self) -> Finding | None:
        """A bad gradient flows toward the input, so it began at the last layer whose weights it has reached.

        Clipping spreads it to all of an optimizer's layers, and then none is named. An infinity may be a mask.
        """
        layout, names = self._site.layout, self._site.layers.names
        for index in range(len(layout.optimizers)):
            shards = layout.weights(index)
            bad = {shard.layer for shard in shards if (size := total(shard.tensor)) is not None and size.isnan()}
            if bad:
                trained = [name for name in names if name in shards.layers]
                last = next((name for name in reversed(trained) if name in bad), None)
                return {"phase": "weights", "layer": None if trained[-1:] == [last] else last}
        return None

    def _first_trained_layer(self) -> str | None:
        """Where spoilt weights show, whichever layer the bad gradient came from."""
        layout = self._site.layout
        trained = {layer for index in range(len(layout.optimizers)) for layer in layout.weights(index).layers}
        return next((name for name in self._site.layers.names if name in trained), None)

    def step_end(self, step: Step) -> Callable[[], Finding] | Finding:
        """What to say if the loss is not finite. A function gives it once the step's slots can be read."""
        spoilt, output_seen, self._spoilt, self._output_seen = self._spoilt, self._output_seen, None, False
        if not self._outputs:
            return {"phase": "loss", "output_seen": output_seen}
        outputs = self._outputs.keep(step)
        seen_at = {earlier: later for later, earlier in self._hooks.pairs.before.items()} if self._paired else {}

        def find() -> Finding:
            if spoilt:
                return spoilt
            for layer, value, _ in outputs.non_finite():
                if not self._is_habitual(layer, value):
                    unsure = not self._site.device.at_hand and layer == self._first_trained_layer()
                    found = {"phase": "forward", "layer": layer, "value": str(value), "weights_unseen": unsure}
                    return found | {"seen_at": seen_at.get(layer)}
            return {"phase": "loss", "layers_seen": not output_seen, "output_seen": output_seen}

        return find


def _is_finite(output: Any) -> bool | None:
    """Whether a model's own loss is, or else all that it gives for one. None where that cannot be read."""
    loss = output.get("loss") if isinstance(output, dict) else output
    if type(loss) is torch.Tensor and not loss.ndim and loss.is_cpu:
        return math.isfinite(loss.item())
    sums = [total(each) for each in tensors_in(output) if each.is_floating_point()]
    if not sums or not all(each is not None and each.is_cpu for each in sums):
        return None
    return all(math.isfinite(each.item()) for each in sums if each is not None)
