"""The Weights & Biases tracker. Importing this package does not import wandb."""

from .sink import WandbSink

__all__ = ["WandbSink"]
