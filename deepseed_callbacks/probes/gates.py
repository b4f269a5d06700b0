"""Attention gates: ours, those of stock models, and those that the user names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ..core.rank_metrics import OUTSIDE, RankMetrics
from ..instrument.context import RunContext
from ..instrument.step import Cadence, DeferredValue, Step
from ..instrument.tracer import takes_fast_path
from ..nn.gate import Gate
from ..torch_utils.compat import hidden_from_dispatch_modes, innermost_function_mode
from ..torch_utils.hooks import ForwardHooks, in_backward
from ..torch_utils.tensors import main_output
from ..torch_utils.wrappers import unwrap_model
from . import gate_stats
from .base import Probe
from .sigmoids import SigmoidRecorder

_ATTENTION = re.compile(r"Attention|Attn")
_NONE = "The model has no attention gates. add_attention_gates(model) adds them, and gates= names your own."
_HIDDEN = "No gate ran where it could be hooked. That is so inside torch.compile, and in nn.DataParallel's replicas."


@dataclass(eq=False)
class _Place:
    """A module that may yield gate values."""

    name: str
    layer: str
    module: nn.Module
    kind: str  # "gate" returns them; "attention" may compute some inside; "named" does one or the other
    hook: ForwardHooks | None = None
    watch: SigmoidRecorder | None = None
    has_gates: bool = False


class Gates(Probe):
    name = "gate"
    keys = ("gate_mean", "gate_closed", "gate_open", "gate_histogram")
    cadence = Cadence.DEEP

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._step: Step | None = None
        self._summaries: list[tuple[_Place, DeferredValue]] = []
        self._misaligned: str | None = None
        self._observe = self.callback(SigmoidRecorder.see)
        found = list(self._find())
        self._places = [place for place in found if not context.layers.modules[place.name][1]]
        self._compiled = len(self._places) < len(found)
        for place in self._places:
            before, after = partial(self._before, place), partial(self._after, place)
            place.hook = ForwardHooks(place.module, self.callback(before), self.callback(after))

    def _find(self) -> Iterator[_Place]:
        layers, patterns = self.context.layers, self.context.options.gates
        if patterns is not None:
            candidates = [(name, module, "named") for name, module in layers.match(patterns, "gates")]
        else:
            candidates = [
                (name, module, kind)
                for name, (module, _) in layers.modules.items()
                if (kind := _kind(unwrap_model(module)))
            ]
        for name, module, kind in candidates:
            if (layer := layers.holding(name)) != OUTSIDE:
                yield _Place(name, layer, module, "gate" if isinstance(module, Gate) else kind)

    def attach_hooks(self, step: Step) -> None:
        self._step = step
        for place in self._places:
            if place.hook and (place.kind == "gate" or not any(map(takes_fast_path, place.module.modules()))):
                place.hook.attach()

    def remove_hooks(self, step: Step) -> None:
        self._pause()

    def _pause(self) -> None:
        self._step = None
        for place in reversed(self._places):
            self._leave(place)  # an interrupt skips the hook that would have
            if place.hook:
                place.hook.pause()

    def close(self) -> None:
        self._pause()
        for place in self._places:
            if place.hook:
                place.hook.detach()

    def _counts(self) -> bool:
        training = self.context.state.batch is not None or torch.is_grad_enabled()
        return self._step is not None and training and not in_backward()

    def _before(self, place: _Place, args: Any, kwargs: Any) -> None:
        self._leave(place)
        if place.kind != "gate" and self._counts():
            innermost_function_mode()  # raises now if the mode could not be left safely later
            place.watch = SigmoidRecorder(self._observe)
            place.watch.__enter__()

    @staticmethod
    def _leave(place: _Place) -> SigmoidRecorder | None:
        watch, place.watch = place.watch, None
        if watch is not None and innermost_function_mode() is watch:
            watch.__exit__(None, None, None)
        return watch

    def _after(self, place: _Place, output: Any) -> None:
        watch = self._leave(place)
        if self._step is None or output is None or not self._counts():
            return
        found: list[Any] = [output] if watch is None and place.kind != "attention" else []
        if watch is not None:
            found = watch.gates if place.kind == "attention" else watch.gates or watch.sigmoids or [output]
        for values in found:
            for outer in self._places:  # a module around this one has seen the same sigmoid
                if outer.watch is not None:
                    outer.watch.forget(values)
            with hidden_from_dispatch_modes():
                self._take(self._step, place, main_output(values))

    def _take(self, step: Step, place: _Place, gates: torch.Tensor | None) -> None:
        if gates is None:
            return
        place.has_gates = True
        mask = self._mask(place)
        rows = gate_stats.by_position(gates, mask)
        if rows is None:
            self._misaligned = f"The gates of {place.name} do not line up with the attention mask."
        else:
            self._summaries.append((place, step.copy_to_host(gate_stats.summarise(rows, mask))))

    def _mask(self, place: _Place) -> torch.Tensor | None:
        batch = self.context.state.batch
        if batch is None:
            return None
        two_stacks = getattr(
            getattr(unwrap_model(self.context.layout.model), "config", None), "is_encoder_decoder", False
        )
        if not (two_stacks and "decoder" in place.name.split(".")):
            return batch.mask
        labels = batch.inputs.get("labels")
        return batch.inputs.get("decoder_attention_mask", None if labels is None else labels != -100)

    def step_end(self, step: Step) -> None:
        summaries, self._summaries = self._summaries, []
        # Watching a module's torch calls has a price, so one that ran without a gate is not watched again.
        for place in list(self._places):
            if place.hook and place.hook.fired and place.kind == "attention" and not place.has_gates:
                place.hook.detach()
                self._places.remove(place)
        hidden = self._compiled or (not summaries and any(p.hook and not p.hook.fired for p in self._places))
        reason = self._misaligned or (_HIDDEN if hidden else None if summaries else _NONE)

        def finish(metrics: RankMetrics) -> None:
            by_layer: dict[str, list[list[float]]] = defaultdict(list)
            why = reason
            for place, slot in summaries:
                if gate_stats.out_of_range(slot.values):
                    why = f"The output of {place.name} is not between 0 and 1, so it is no gate."
                else:
                    by_layer[place.layer].append(slot.values)
            for layer, values in by_layer.items():
                gate_stats.record(metrics, layer, values)
            self.mark_unavailable(why)

        self.when_readable(step, finish)


def _kind(module: nn.Module) -> str | None:
    if isinstance(module, Gate):
        return "gate"
    if not _ATTENTION.search(type(module).__name__) or isinstance(module, nn.MultiheadAttention):
        return None
    # Flex attention compiles itself, and would do so again under a function mode.
    flex = getattr(getattr(module, "config", None), "_attn_implementation", None) == "flex_attention"
    return None if flex else "attention"
