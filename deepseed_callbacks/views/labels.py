"""Names and numbers as they appear in a figure."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from ..runs.history import Floats
from .theme import Theme

_MAX_NAME_LENGTH = 28
_MAX_LAYER_TICKS = 42
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "&#36;", "%": "&#37;"})


def escape(text: str) -> str:
    """Plotly reads tags and entities in any label, ``$`` as mathematics and ``%{`` as a template."""
    return text.translate(_ENTITIES)


def sentence(text: str) -> str:
    text = text.strip()
    if not text:
        return ""
    first_word = text.split()[0]
    if first_word.isalpha() and first_word.islower():  # but not `torch.compile`
        text = text[0].upper() + text[1:]
    return text if text.endswith((".", "!", "?")) else text + "."


def full_name(layer: str) -> str:
    return layer or "(model)"  # `named_modules()` calls the root ""


def short_names(layers: Sequence[str]) -> list[str]:
    """Names for an axis, still unescaped: without the path that nearly all share, and cut where still long."""
    names = [full_name(layer) for layer in layers]
    paths = [name.split(".") for name in names]
    while paths:
        # A head such as `lm_head` stands outside `model.`, and should not keep that prefix on all the others.
        head, count = Counter(path[0] for path in paths).most_common(1)[0]
        inside = [path for path in paths if path[0] == head]
        shorter = [path[1:] if path[0] == head else path for path in paths]
        numbered = any(len(path) < 2 or path[1].isdigit() for path in inside)  # a bare "3" says too little
        if count < max(2, 0.6 * len(paths)) or numbered or len(set(map(tuple, shorter))) < len(paths):
            break
        paths = shorter
    names = [".".join(path) for path in paths]
    elided = [_elide(name, 8) for name in names]
    if len(set(elided)) < len(elided):  # they differ in the middle: show that part
        long = [name for name in names if len(name) > _MAX_NAME_LENGTH]
        shared = max(len(list(takewhile(lambda letters: len(set(letters)) == 1, zip(*long, strict=False)))) - 8, 0)
        elided = [
            "…" + _elide(name[shared:], 16) if shared and len(name) > _MAX_NAME_LENGTH else _elide(name, 16)
            for name in names
        ]
    return elided


def _elide(name: str, front: int) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[:front]}…{name[front + 1 - _MAX_NAME_LENGTH :]}"


def layer_labels(layers: Sequence[str], estimated: Collection[str] = ()) -> list[str]:
    """The categories of a `layer_axis`, which are what a hover shows."""
    return [escape(full_name(layer)) + (" (estimated)" if layer in estimated else "") for layer in layers]


def layer_axis(theme: Theme, layers: Sequence[str], estimated: Collection[str] = ()) -> dict[str, Any]:
    """A vertical axis with the first layer at the top."""
    count, names = len(layers), short_names(layers)
    stride = math.ceil(count / _MAX_LAYER_TICKS)
    shown = [*range(0, count - stride, stride), count - 1]
    return theme.axis(
        type="category",
        categoryorder="array",
        categoryarray=layer_labels(layers, estimated),
        range=[count - 0.5, -0.5],
        tickvals=offset_ticks(shown, count),
        ticktext=[("≈ " if layers[index] in estimated else "") + escape(names[index]) for index in shown],
        tickcolor=theme.surface if stride == 1 else theme.muted,
        showgrid=False,
        fixedrange=stride == 1,
    )


def offset_ticks(indices: Iterable[int], count: int) -> list[float]:
    """Where to put short tick labels on an axis of ``count`` categories, so that a hover still shows the full ones.

    A hover takes the text of any tick within 1/10,000 of the axis. The other way is to send a label for every cell.
    """
    return [index + count / 4999 for index in indices]


def axis_range(low: float, high: float) -> dict[str, Any]:
    """An axis's extent. Unlike a plain range, it can grow with a live run and leave the reader's zoom alone."""
    return {"autorange": True, "autorangeoptions": {"minallowed": float(low), "maxallowed": float(high)}}


def layer_height(count: int) -> int:
    """A figure's height in pixels, with room for each label that `layer_axis` shows."""
    return 72 + min(max(15 * count, min(26 * count, 300), 150), 15 * _MAX_LAYER_TICKS)


def step_axis(theme: Theme, first: int, last: int) -> dict[str, Any]:
    whole_steps = {"dtick": 1} if last - first < 8 else {"nticks": 8 if last < 10_000 else 6}
    style = {"showgrid": False, "showline": True, "showspikes": True, "spikemode": "across", "spikedash": "dot"}
    return theme.axis("Step", tickformat=",d", hoverformat=",d", **style, **whole_steps)


def byte_unit(size: float) -> tuple[str, float]:
    """The unit in which ``size`` reads best, and its bytes."""
    power = min(int(math.log2(max(size, 1)) // 10), 4)
    return ("B", "KiB", "MiB", "GiB", "TiB")[power], 1024.0**power


def format_bytes(size: float) -> str:
    unit, scale = byte_unit(size)
    return f"{format_number(size / scale)} {unit}"


def format_count(value: float) -> str:
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if 0.9995 * size <= value < math.inf:
            return f"{format_number(value / size)}{suffix}"
    return f"{value:,.0f}" if 100 <= value < math.inf else format_number(value)


def format_ms(ms: float) -> str:
    return f"{format_number(ms / 1000)} s" if ms >= 999.5 else f"{format_number(ms)} ms"


def format_duration(seconds: float) -> str:
    """In its two largest units."""
    minutes, rest = divmod(max(round(seconds), 0), 60)
    hours, days = minutes // 60, minutes // 1440
    if hours:
        return f"{days:,} d {hours % 24} h" if days else f"{hours} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def format_number(value: float, significant: int = 3) -> str:
    """A few significant digits, with an exponent only for the very large and the very small."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "∞" if value > 0 else "−∞"
    if 1000 <= abs(float(f"{value:.{significant}g}")) < 1e5:
        return f"{value:,.0f}"
    digits, _, exponent = f"{value:.{significant}g}".partition("e")
    return f"{digits}e{int(exponent)}" if exponent else digits


def numbers(values: Floats) -> list[Any]:
    """Nested lists for strict JSON: five significant digits, and None for what is not finite."""
    finite = np.isfinite(values)
    usable = np.where(finite & (values != 0), values, 1.0)
    shift = 4 - np.floor(np.log10(np.abs(usable)))
    # A power of ten is exact up to 1e22, so that these come out as the short decimals that they stand for.
    up, down = 10 ** np.clip(shift, 0, 22), 10 ** np.clip(-shift, 0, 22)
    rounded = np.where(np.abs(shift) > 22, usable, np.round(usable * up / down) / up * down)
    cells = np.where(values == 0, 0.0, rounded).astype(object)
    cells[~finite] = None
    return list(cells.tolist())


def largest(values: Floats) -> float:
    """The largest finite value, or 0 if none is above it. For choosing a unit or a range, never for drawing."""
    return float(np.max(values, where=np.isfinite(values), initial=0))
