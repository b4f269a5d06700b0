"""`deepseed sync`: sends a stored run to MLflow, W&B or TensorBoard."""

from __future__ import annotations

import argparse
from importlib.util import find_spec
from pathlib import Path

from . import CommandError

_TARGETS = ("mlflow", "wandb", "tensorboard")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="RUN", type=Path, help="a run directory, or a folder that holds exactly one")
    parser.add_argument("--to", required=True, choices=_TARGETS, help="where to send what it does not have yet")


def run(arguments: argparse.Namespace) -> int:
    from ..sinks.sync import SyncError, sync
    from ..views.run import load_run

    if not find_spec(arguments.to):
        raise CommandError(f"{arguments.to} is not installed: pip install {arguments.to}")
    try:
        stored = load_run(arguments.path)
    except (OSError, ValueError) as error:
        raise CommandError(str(error)) from None
    try:
        print(sync(stored.path.resolve(), stored.meta, arguments.to))
    except (SyncError, OSError) as error:
        raise CommandError(str(error)) from None
    return 0
