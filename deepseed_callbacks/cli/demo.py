"""`deepseed demo`: trains a small model, then shows the run in TensorBoard."""

from __future__ import annotations

import argparse
import shlex
import signal
import threading
from importlib.util import find_spec
from pathlib import Path

from . import CommandError


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="fine-tune this pretrained causal model instead, such as distilbert/distilgpt2")
    parser.add_argument("--steps", type=_positive, help="optimizer steps (default: 240, or 40 with --model)")
    parser.add_argument("--output-dir", type=Path, default=Path("deepseed-demo"), help="(default: %(default)s)")
    parser.add_argument("--port", type=int, help="TensorBoard's port (default: the first free one from 6006)")
    parser.add_argument("--no-serve", action="store_true", help="do not start TensorBoard afterwards")


def run(arguments: argparse.Namespace) -> int:
    if not (find_spec("transformers") and find_spec("accelerate")):
        raise CommandError("the demo needs the Hugging Face Trainer: pip install transformers accelerate")
    runs = arguments.output_dir / "runs"
    try:
        runs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CommandError(f"cannot write to {runs}: {error.strerror}. Choose another --output-dir.") from None
    from .demo_training import train

    log_dir = train(arguments.model, arguments.steps, arguments.output_dir)
    print(f"\nThe run is in {log_dir}\nTo see it: tensorboard --logdir {shlex.quote(str(runs))}", flush=True)
    if not arguments.no_serve:
        _serve(runs, arguments.port)
    return 0


def _serve(runs: Path, port: int | None) -> None:
    """Run TensorBoard on loopback until SIGINT or SIGTERM."""
    from tensorboard import program

    try:
        board = program.TensorBoard()
    except ImportError as error:  # before 2.21 it needs `pkg_resources`, which setuptools 82 no longer has
        raise CommandError(f"TensorBoard did not start: {error}. Run: pip install --upgrade tensorboard") from None
    board.configure(logdir=str(runs), host="127.0.0.1", port=port)
    try:
        address = board.launch()
    except (program.TensorBoardServerException, OverflowError) as error:
        raise CommandError(f"TensorBoard did not start: {getattr(error, 'msg', error)}") from None
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    print(f"TensorBoard is at {address}#deepseed  (Ctrl+C stops it)", flush=True)
    while not stop.wait(0.5):
        pass
