"""Running averages of finite values."""

from __future__ import annotations

import numpy as np

from ..runs.history import Floats

EMA_ALPHA = 0.1
_EMA_WINDOW = 400  # values in the convolution; an older value's weight is under 1e-19


def ema(values: Floats) -> Floats:
    """``y[0] = x[0]``, then ``y[n] = α x[n] + (1 − α) y[n − 1]``, as a convolution so that numpy does the loop."""
    weights = EMA_ALPHA * (1 - EMA_ALPHA) ** np.arange(_EMA_WINDOW)
    return np.convolve(np.pad(values, (_EMA_WINDOW - 1, 0), mode="edge"), weights, mode="valid")


def moving_average(values: Floats, width: int) -> Floats:
    """The trailing mean over ``width`` values, or over as many as there are at the start."""
    sums = np.cumsum(values)
    sums[width:] = sums[width:] - sums[:-width]
    return sums / np.minimum(np.arange(1, len(values) + 1), width)
