"""From the ``sinks`` option to sink objects."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..core.sink import Sink
from ..core.sink_choices import is_installed, is_url

if TYPE_CHECKING:
    from .trackers.base import Tracker

_TRACKERS = {"mlflow": "MLflowSink", "wandb": "WandbSink"}  # module → class
_BUILT_IN = {"tensorboard": "TensorBoardSink", "console": "ConsoleSink", **_TRACKERS}
_AUTOMATIC = ("tensorboard", "console")


def make_tracker(name: str, framework_loggers: Sequence[Any] = (), may_create_run: bool = True) -> Tracker:
    tracker: Tracker = getattr(import_module(f".trackers.{name}", __package__), _TRACKERS[name])(
        framework_loggers, may_create_run
    )
    return tracker


def _make(choice: str, framework_loggers: Sequence[Any]) -> Sink:
    if choice in _TRACKERS:
        return make_tracker(choice, framework_loggers)
    if is_url(choice):
        sink: Sink = import_module(".http", __package__).HttpSink(choice)
    else:
        sink = getattr(import_module(f".{choice}", __package__), _BUILT_IN[choice])()
    return sink


def _logs_to_a_tracker(logger: Any) -> bool:
    return any(name in cls.__name__.lower() for cls in type(logger).__mro__ for name in _TRACKERS)


def make_sinks(choices: str | Sequence[str | Sink], trackers: Sequence[Any]) -> list[Sink]:
    """Called on rank 0's training thread as a run starts. ``trackers`` are the framework's own loggers."""
    # A list may still grow. The Trainer's callbacks do not, and most of them would keep the model alive.
    framework_loggers = trackers if isinstance(trackers, list) else tuple(filter(_logs_to_a_tracker, trackers))
    if choices == "auto":
        trackers = [
            make_tracker(name, framework_loggers, may_create_run=False) for name in _TRACKERS if is_installed(name)
        ]
        return [*(_make(name, framework_loggers) for name in _AUTOMATIC), *trackers]
    return [_make(choice, framework_loggers) if isinstance(choice, str) else choice for choice in choices]


def is_built_in(sink: Sink) -> bool:
    return type(sink).__module__.startswith(f"{__package__}.")
