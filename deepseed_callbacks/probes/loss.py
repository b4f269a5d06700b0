"""The step's loss, folded from its micro-batches."""

from __future__ import annotations

from typing import Any

import torch

from ..instrument.batch import Batch
from ..instrument.context import RunContext
from ..instrument.step import Amount, Step, number
from ..torch_utils.compat import version
from ..torch_utils.tensors import first_tensor
from ..torch_utils.wrappers import unwrap_model
from .base import MicroBatchResult, Probe

_IGNORED_LABEL = -100

Parts = list[tuple[Amount, Amount | None]]  # (loss, weight); no weight on a share, or on a step's only loss


class Loss(Probe):
    """Weights each micro-batch's mean loss by what it is a mean over: labels, tokens or samples."""

    name = "loss"
    keys = ("train/loss",)

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._shifts_labels = any(_is_causal(part) for part in unwrap_model(context.layout.model).modules())
        self._parts: Parts = []
        # A step's only micro-batch needs no weight, so until one is needed the labels are counted late, if at all.
        self._weighs, self._has_weighed = True, False
        self._labels: Amount | None = None
        self._uncounted: tuple[torch.Tensor, int] | None = None  # labels, and the version that an overwrite changes
        self._tokens: Amount | None = None
        self._rows: int | None = None

    def forward_begin(self, step: Step, batch: Batch) -> None:
        self._rows = self._rows or batch.rows
        labels = batch.inputs.get("labels", batch.inputs.get("targets"))
        if self._labels is not None or labels is None or labels.dim() != 2 or labels.dtype != torch.int64:
            return
        if self._weighs or (current := version(labels)) is None:
            self._labels = self._count(step, labels)
        elif self._uncounted is None:
            self._uncounted = (labels, current)

    def _count(self, step: Step, labels: torch.Tensor) -> Amount:
        predicted = labels[:, 1:] if self._shifts_labels else labels
        return step.copy_to_host(torch.count_nonzero(predicted != _IGNORED_LABEL))

    def forward_end(self, step: Step, output: Any) -> None:
        batch = self.context.state.batch
        if (
            self._labels is None
            and self._uncounted is None
            and self._tokens is None
            and batch is not None
            and batch.shape
        ):
            prediction = first_tensor(output, torch.Tensor.dim)
            per_sample = prediction is not None and prediction.dim() <= 2 and len(prediction) == batch.rows
            labels = batch.inputs.get("labels")
            if not per_sample and (labels is None or labels.dim() > 1):
                self._tokens = batch.tokens(step)

    def micro_batch_failed(self, step: Step) -> None:
        self._labels = self._uncounted = self._tokens = self._rows = None

    def micro_batch_end(self, step: Step, result: MicroBatchResult, last: bool) -> None:
        if result.loss is not None:
            alone = last and not self._parts and self.context.layout.world_size == 1
            weighs = not (result.loss_is_share or alone)
            self._parts.append((step.read_later(result.loss), self._weight(step, result) if weighs else None))
            self._has_weighed |= weighs
            self._weighs = self._has_weighed
        self.micro_batch_failed(step)

    def _weight(self, step: Step, result: MicroBatchResult) -> Amount:
        if self._uncounted is not None and version(self._uncounted[0]) == self._uncounted[1]:
            return self._count(step, self._uncounted[0])
        given = (self._labels, result.tokens, self._tokens, result.samples, self._rows, 1.0)
        return step.read_later(next(amount for amount in given if amount is not None))

    def step_end(self, step: Step) -> None:
        parts, self._parts = self._parts, []
        if parts:
            self.when_readable(step, lambda metrics: fold(parts, metrics.sums))


def fold(parts: Parts, sums: dict[str, float]) -> None:
    plain = weighted = weights = 0.0
    shares = 0
    for amount, weight in parts:
        loss = number(amount)
        plain += loss
        if weight is None:
            shares += 1
        else:
            weighted, weights = weighted + loss * number(weight), weights + number(weight)
    if shares == len(parts):
        sums.update(loss=plain, loss_weight=1.0)
    elif not shares and weights > 0:
        sums.update(loss=weighted, loss_weight=weights)
    else:
        sums.update(loss=plain, loss_weight=len(parts))


def _is_causal(module: object) -> bool:
    """Whether it is a Hugging Face model that predicts each label from the position before it."""
    name = type(module).__name__
    config = getattr(module, "config", None)
    decoder_only = config is not None and not getattr(config, "is_encoder_decoder", False)
    return decoder_only and name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
