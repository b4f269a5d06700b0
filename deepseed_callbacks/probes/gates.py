"""Statistics of attention gates: those from `add_attention_gates`, those of stock models, and those the user names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ..core.rank_metrics import NO_LAYER, RankMetrics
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
_NO_GATES = "The model has no attention gates. add_attention_gates(model) adds them, and gates= names your own."
_NOT_HOOKABLE = (
    "No gate ran where it could be hooked. That is so inside torch.compile, and in nn.DataParallel's replicas."
)


@dataclass(eq=False)
class _GateSource:
    """A module that may produce gate values.

    Its ``kind`` is "gate" if its output is the gate values, "attention" if it may compute some inside its forward, and
    "named" if the user named it with ``gates=``, in which case it may do either.
    """

    name: str
    layer: str
    module: nn.Module
    kind: str
    hook: ForwardHooks | None = None
    recorder: SigmoidRecorder | None = None  # while the module's forward is running
    has_gates: bool = False  # whether any have been seen


class Gates(Probe):
    """Measures each layer's mean gate value, the fractions of gates that are closed and open, and their histogram.

    Padding positions are left out. A `Gate` module's output is read directly. Stock models call `torch.sigmoid` inside
    the attention module, so a `SigmoidRecorder` is active during the forward of such a module.
    """

    name = "gate"
    keys = ("gate_mean", "gate_closed", "gate_open", "gate_histogram")
    cadence = Cadence.DEEP

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._step: Step | None = None
        self._summaries: list[tuple[_GateSource, DeferredValue]] = []
        self._why_misaligned: str | None = None
        self._observe = self.callback(SigmoidRecorder.observe)
        found = list(self._find_sources())
        self._sources = [source for source in found if not context.layers.modules[source.name][1]]
        self._some_are_compiled = len(self._sources) < len(found)
        for source in self._sources:
            before, after = partial(self._before_forward, source), partial(self._after_forward, source)
            source.hook = ForwardHooks(source.module, self.callback(before), self.callback(after))

    def _find_sources(self) -> Iterator[_GateSource]:
        layers, patterns = self.context.layers, self.context.options.gates
        if patterns is not None:
            candidates = [(name, module, "named") for name, module in layers.match(patterns, "gates")]
        else:
            candidates = [
                (name, module, kind)
                for name, (module, _) in layers.modules.items()
                if (kind := _source_kind(unwrap_model(module)))
            ]
        for name, module, kind in candidates:
            if (layer := layers.holding(name)) != NO_LAYER:
                yield _GateSource(name, layer, module, "gate" if isinstance(module, Gate) else kind)

    def attach_hooks(self, step: Step) -> None:
        self._step = step
        for source in self._sources:
            if source.hook and (source.kind == "gate" or not any(map(takes_fast_path, source.module.modules()))):
                source.hook.attach()

    def remove_hooks(self, step: Step) -> None:
        self._pause_hooks()

    def _pause_hooks(self) -> None:
        self._step = None
        for source in reversed(self._sources):
            self._stop_recording(source)  # a KeyboardInterrupt skips the forward hook that normally does this
            if source.hook:
                source.hook.pause()

    def close(self) -> None:
        self._pause_hooks()
        for source in self._sources:
            if source.hook:
                source.hook.detach()

    def _in_training_forward(self) -> bool:
        """False in an evaluation, and in a replay by activation checkpointing."""
        training = self.context.state.batch is not None or torch.is_grad_enabled()
        return self._step is not None and training and not in_backward()

    def _before_forward(self, source: _GateSource, args: Any, kwargs: Any) -> None:
        self._stop_recording(source)
        if source.kind != "gate" and self._in_training_forward():
            innermost_function_mode()  # raises now if torch lacks what `_stop_recording` needs to exit the mode
            source.recorder = SigmoidRecorder(self._observe)
            source.recorder.__enter__()

    @staticmethod
    def _stop_recording(source: _GateSource) -> SigmoidRecorder | None:
        """Exit the source's recorder, if it has one, and return that recorder."""
        recorder, source.recorder = source.recorder, None
        if recorder is not None and innermost_function_mode() is recorder:
            recorder.__exit__(None, None, None)
        return recorder

    def _after_forward(self, source: _GateSource, output: Any) -> None:
        recorder = self._stop_recording(source)
        if self._step is None or output is None or not self._in_training_forward():
            return
        found: list[Any] = [output] if recorder is None and source.kind != "attention" else []
        if recorder is not None:
            found = recorder.gates if source.kind == "attention" else recorder.gates or recorder.sigmoids or [output]
        for values in found:
            for outer in self._sources:  # an enclosing module's recorder has seen the same sigmoid
                if outer.recorder is not None:
                    outer.recorder.forget(values)
            with hidden_from_dispatch_modes():
                self._summarise(self._step, source, main_output(values))

    def _summarise(self, step: Step, source: _GateSource, gates: torch.Tensor | None) -> None:
        if gates is None:
            return
        source.has_gates = True
        mask = self._padding_mask(source)
        rows = gate_stats.by_position(gates, mask)
        if rows is None:
            self._why_misaligned = f"The gates of {source.name} do not line up with the attention mask."
        else:
            self._summaries.append((source, step.copy_to_host(gate_stats.summarise(rows, mask))))

    def _padding_mask(self, source: _GateSource) -> torch.Tensor | None:
        """The mask of the positions that the source runs on, which for a decoder are the target's."""
        batch = self.context.state.batch
        if batch is None:
            return None
        encoder_decoder = getattr(
            getattr(unwrap_model(self.context.layout.model), "config", None), "is_encoder_decoder", False
        )
        if not (encoder_decoder and "decoder" in source.name.split(".")):
            return batch.mask
        labels = batch.inputs.get("labels")
        return batch.inputs.get("decoder_attention_mask", None if labels is None else labels != -100)

    def step_end(self, step: Step) -> None:
        summaries, self._summaries = self._summaries, []
        # Recording torch calls is slow, so an attention module that has run without a gate is not hooked again.
        for source in list(self._sources):
            if source.hook and source.hook.fired and source.kind == "attention" and not source.has_gates:
                source.hook.detach()
                self._sources.remove(source)
        not_hookable = self._some_are_compiled or (
            not summaries and any(each.hook and not each.hook.fired for each in self._sources)
        )
        reason = self._why_misaligned or (_NOT_HOOKABLE if not_hookable else None if summaries else _NO_GATES)

        def finish(metrics: RankMetrics) -> None:
            by_layer: dict[str, list[list[float]]] = defaultdict(list)
            why = reason
            for source, summary in summaries:
                if gate_stats.out_of_range(summary.values):
                    why = f"The output of {source.name} is not between 0 and 1, so it is no gate."
                else:
                    by_layer[source.layer].append(summary.values)
            for layer, values in by_layer.items():
                gate_stats.record(metrics, layer, values)
            self.mark_unavailable(why)

        self.when_readable(step, finish)


def _source_kind(module: nn.Module) -> str | None:
    """The module's `_GateSource.kind`, or None if the module should not be hooked."""
    if isinstance(module, Gate):
        return "gate"
    if not _ATTENTION.search(type(module).__name__) or isinstance(module, nn.MultiheadAttention):
        return None
    # Flex attention compiles itself, and would do so again under a function mode.
    flex = getattr(getattr(module, "config", None), "_attn_implementation", None) == "flex_attention"
    return None if flex else "attention"
