"""The samples and tokens in a step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch

from ..core.rank_metrics import RankMetrics
from ..instrument.batch import Batch
from ..instrument.context import RunContext
from ..instrument.step import Amount, Step, number
from .base import MicroBatchResult, Probe

Counts = Sequence[dict[str, list[Amount]]]  # for each micro-batch: its "samples", "tokens" and "positions"

_UNKNOWN = {
    "samples": (["throughput/samples_per_s"], "No batch was seen. Pass samples= to monitor.step()."),
    "tokens": (
        ["throughput/tokens_per_s", "throughput/padding_fraction", "progress/tokens"],
        "No token ids were seen among the model's inputs. For text, pass tokens= to monitor.step().",
    ),
}


class Throughput(Probe):
    name = "throughput"
    keys = ("throughput/samples_per_s", "throughput/tokens_per_s", "throughput/padding_fraction", "progress/tokens")

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._micro: dict[str, list[Amount]] = {}  # the counts of the micro-batch under way
        self._tokens_so_far = 0.0
        self._micros: list[dict[str, list[Amount]]] = []

    def forward_begin(self, step: Step, batch: Batch) -> None:
        # Further forwards in one micro-batch, as in a GAN or a siamese model, bring more tokens but no more samples.
        if "samples" not in self._micro and batch.rows is not None:
            starts = batch.inputs.get("position_ids")
            packed = (
                starts is not None and batch.mask is None and tuple(starts.shape) == batch.shape and batch.rows == 1
            )
            self._micro["samples"] = [batch.rows]
            if packed and starts is not None:
                self._micro["samples"] = [step.copy_to_host(torch.count_nonzero(starts == 0).clamp(min=1))]
        if (tokens := batch.tokens(step)) is not None:
            self._micro.setdefault("tokens", []).append(tokens)
            self._micro.setdefault("positions", []).append(batch.positions)

    def micro_batch_failed(self, step: Step) -> None:
        self._micro = {}

    def micro_batch_end(self, step: Step, result: MicroBatchResult, last: bool) -> None:
        micro, self._micro = self._micro, {}
        if result.samples is not None:
            micro["samples"] = [step.read_later(result.samples)]
        if result.tokens is not None:
            micro["tokens"] = [step.read_later(result.tokens)]
        self._micros.append(micro)

    def step_end(self, step: Step) -> None:
        micros, self._micros = self._micros, []
        if step.deep:
            for kind, (keys, reason) in _UNKNOWN.items():
                if not micros or not all(kind in micro for micro in micros):
                    self.context.metadata.mark_unavailable(keys, reason)
        self.when_readable(step, partial(self._finish, micros))

    def _finish(self, micros: Counts, metrics: RankMetrics) -> None:
        add_up(micros, metrics.sums)
        if self.context.layout.world_size > 1:  # from which rank 0 makes up for a step that came late
            self._tokens_so_far += metrics.sums.get("tokens", math.nan)
            metrics.sums["tokens_so_far"] = self._tokens_so_far


def add_up(micros: Counts, sums: dict[str, float]) -> None:
    """A count is known only if every micro-batch has it."""
    for kind in micros[0] if micros else ():
        total = 0.0
        for micro in micros:
            if kind not in micro:
                break
            total += sum(map(number, micro[kind]))
        else:
            sums[kind] = total
