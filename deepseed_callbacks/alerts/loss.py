"""The course of the loss, and of its scale."""

from __future__ import annotations

from collections import deque
from itertools import pairwise
from statistics import fmean, median

from ..core.schema import Record
from .rule import Episodes, Rule, RuleContext, SignalsByRank

# A loss that has fallen almost to 0 is ragged in its own terms, so changes must also show against where it began.
_OF_START = 0.05


class LossSpike(Rule):
    kind = "loss_spike"
    finite_only = True

    WARM_UP = 15
    OVER_NOISE = 6.0  # times the mean change from step to step
    OVER_PEAK = 2.5  # times the largest recent rise
    OF_LEVEL = 0.25
    RAGGED, RAGGED_OVER_START = 0.2, 3.0  # where a few hard samples make the loss, it has a long tail
    ADOPT_AFTER = 30  # steps, after which the higher loss is the new level

    def __init__(self, run: RuleContext) -> None:
        super().__init__(run)
        self._episodes = Episodes(1, 50)
        self._count = self._high = 0
        self._start = self._level = self._last = self._noise = self._peak = 0.0

    def examine(self, record: Record, signals: SignalsByRank) -> None:
        loss = record.scalars.get("train/loss")
        if loss is None:
            return
        self._count += 1
        if self._count == 1:
            self._start, self._level, self._last = abs(loss), loss, loss
            return
        rise = loss - self._level
        ragged = self._noise > self.RAGGED * abs(self._level)
        spike = self._count > self.WARM_UP and rise > max(
            self.OVER_NOISE * self._noise,
            self.OVER_PEAK * self._peak,
            self.OF_LEVEL * abs(self._level),
            (self.RAGGED_OVER_START if ragged else _OF_START) * self._start,
        )
        if self._episodes.begins(spike):
            self._name(record, loss)
        self._high = self._high + 1 if spike else 0
        if self._high >= self.ADOPT_AFTER:
            self._level = self._last = loss
        elif not spike:
            self._noise += (abs(loss - self._last) - self._noise) * max(0.04, 1 / (self._count - 1))
            self._peak = max(self._peak * 0.998, rise)
            self._level += 0.2 * rise
            self._last = loss

    def _name(self, record: Record, loss: float) -> None:
        losses = record.ranks.get("train/loss", {})
        high = [rank for rank, value in losses.items() if value > (loss + self._level) / 2]
        rank = high[0] if len(high) == 1 < len(losses) else None
        self.alert(
            record.step,
            f"the loss jumped to {loss:.4g} from about {self._level:.4g}, where it usually moves by {self._noise:.2g}"
            + ("" if rank is None else f" (rank {rank} has {losses[rank]:.4g})"),
            "Look at this step's batch. If the loss stays high, resume from before it with a lower learning rate or "
            "with gradient clipping.",
            rank=rank,
        )


class LossVariance(Rule):
    kind = "loss_variance"
    finite_only = True

    BLOCK = 16  # steps
    OVER_CALM = 4.0  # times the noisiest of the recent calm blocks
    OF_LEVEL = 0.1

    def __init__(self, run: RuleContext) -> None:
        super().__init__(run)
        self._episodes = Episodes(2, 3)
        self._losses: list[float] = []
        self._calm: deque[tuple[float, float]] = deque(maxlen=6)  # (noise, level)
        self._start: float | None = None

    def examine(self, record: Record, signals: SignalsByRank) -> None:
        if (loss := record.scalars.get("train/loss")) is None:
            return
        self._losses.append(loss)
        if len(self._losses) < self.BLOCK:
            return
        losses, self._losses = self._losses, []
        noise, level = median(abs(b - a) for a, b in pairwise(losses)), fmean(losses)
        if self._start is None:
            self._start = abs(level)
        # The newest calm block is left out while there are others, since the trouble may have begun within it.
        past = list(self._calm)[:-1] or list(self._calm)
        calm = max((each for each, _ in past), default=None)
        bad = (
            calm is not None
            and noise > max(self.OVER_CALM * calm, self.OF_LEVEL * abs(level), _OF_START * self._start)
            and level > past[-1][1] - 0.1 * abs(past[-1][1])  # noise grows harmlessly as a model begins to learn
        )
        if self._episodes.begins(bad):
            self.alert(
                record.step,
                f"for {2 * self.BLOCK} steps the loss has swung by {noise:.3g} from step to step, against at most "
                f"{calm:.3g} before, and it is not falling (about {level:.4g})",
                "Lower the learning rate or raise the batch size, and check whether the mix of data has changed.",
            )
        if not bad:
            self._calm.append((noise, level))


class LossScaleCollapse(Rule):
    kind = "loss_scale_collapse"
    reads = ("train/loss_scale",)

    SKIPS = 10  # in a row, once the scale has been found
    SKIPS_AT_START = 50  # a scale may start at 2**32

    def __init__(self, run: RuleContext) -> None:
        super().__init__(run)
        self._episodes = Episodes(1, 100)
        self._skips = 0
        self._good: float | None = None  # the scale of the last step that was not skipped
        self._highest = 0.0

    def examine(self, record: Record, signals: SignalsByRank) -> None:
        scale, skipped = record.scalars.get("train/loss_scale"), record.scalars.get("train/skipped")
        if scale is None or skipped is None:
            return
        self._highest = max(self._highest, scale)
        self._skips = self._skips + 1 if skipped else 0
        if not skipped:
            self._good = scale
        limit = self.SKIPS_AT_START if self._good is None else self.SKIPS
        bottomed = bool(skipped) and (scale < 1 or (scale == 1 and self._skips >= 3))
        if self._episodes.begins(self._skips >= limit or bottomed):
            self.alert(
                record.step,
                f"the loss scale is down to {scale:g} from {self._highest:g}, and this is skipped update number "
                f"{self._skips} in a row",
                "The gradients overflow whatever the scale, so nothing is being learnt. Use bf16, or lower the "
                "learning rate, or keep the layer that overflows in fp32.",
                severity="error",
            )
