"""Recognises the forwards that a `torch.distributed.pipelining` schedule runs."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

from ..core.pipeline_stage import PipelineStage
from ..engine.step_monitor import StepMonitor
from ..torch_utils.compat import PIPELINE_STAGE_CLASS
from .frames import find_on_call_stack


class PipelineStageFinder:
    """`watch` is given only a stage's module, so the stage is found on the call stack when it calls that module."""

    def __init__(self, monitor: StepMonitor) -> None:
        self._monitor = monitor

    def calling_stage(self) -> Any:
        """The stage that is calling the model, or None. A job with none in its first step is searched no more."""
        monitor = self._monitor
        if "torch.distributed.pipelining" not in sys.modules or (monitor.steps_taken and not monitor.layout.stage):
            return None
        stage = find_on_call_stack(PIPELINE_STAGE_CLASS)
        known = monitor.layout.stage
        if stage is not None and not (known and stage.stage_index in known.indices):
            indices = sorted([stage.stage_index, *(known.indices if known else ())])
            monitor.pipeline_stage_found(PipelineStage(indices, stage.num_stages), stage.group_size)
            self._patch(stage)
        return stage

    @staticmethod
    def is_training(stage: Any) -> bool:
        """False for an evaluation, and for the forward with which a stage finds out its tensors' shapes."""
        return bool(stage.has_backward) and find_on_call_stack(PIPELINE_STAGE_CLASS, "forward_one_chunk") is not None

    def _patch(self, stage: Any) -> None:
        for method, wrapper in (
            ("scale_grads", self._finish_gradients),
            ("perform_reduce_grad", self._finish_gradients),
            ("backward_weight_one_chunk", self._weight_backward),
        ):
            if hasattr(stage, method):
                self._monitor.patcher.wrap(stage, method, wrapper)
        if not hasattr(stage, "scale_grads"):  # torch 2.6, where the gradients are final after this method's last call
            self._monitor.patcher.wrap(stage, "backward_weight_one_chunk", self._finish_gradients)

    def _finish_gradients(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """After its last backward, the schedule divides the gradients by the number of micro-batches."""
        result = method(*args, **kwargs)
        self._monitor.run_event(self._monitor.gradients_ready)
        return result

    def _weight_backward(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        monitor = self._monitor
        if (stage := monitor.layout.stage) is not None and not stage.splits_backward:
            monitor.layout.stage = replace(stage, splits_backward=True)
        monitor.run_event(monitor.backward_begin)
        result = method(*args, **kwargs)
        monitor.run_event(monitor.backward_end)
        return result
