"""The sink that pushes the run log to `deepseed serve` on another machine."""

from .sink import HttpSink

__all__ = ["HttpSink"]
