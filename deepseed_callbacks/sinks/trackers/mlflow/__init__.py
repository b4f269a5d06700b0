"""The MLflow tracker. Importing this package does not import MLflow."""

from .sink import MLflowSink

__all__ = ["MLflowSink"]
