"""The sink that writes scalars to a TensorBoard event file."""

from .sink import TensorBoardSink

__all__ = ["TensorBoardSink"]
