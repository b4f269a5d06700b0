"""The console sink: progress lines, alerts and a verdict, printed as plain text."""

from .sink import ConsoleSink

__all__ = ["ConsoleSink"]
