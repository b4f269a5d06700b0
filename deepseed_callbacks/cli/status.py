"""`deepseed status`: prints a run's state, progress and findings."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from . import CommandError

if TYPE_CHECKING:
    from rich.console import RenderableType

    from ..runs.history import History
    from ..runs.status import Status

_POLL_INTERVAL_S = 1.0  # between reads of the log with --watch
_MAX_FINDINGS = 10  # printed as text; --json lists them all
_BAR_WIDTH = 40  # characters
_STYLES = {"good": "green", "info": "cyan", "warning": "yellow", "error": "red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="RUN", help="a run directory or an exported .json")
    parser.add_argument("--json", action="store_true", help="print one JSON object; with --watch, a line per change")
    parser.add_argument("--watch", action="store_true", help="keep it up to date until the run finishes or fails")


def run(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.live import Live

    console, updates = Console(highlight=False), _follow(arguments.path, arguments.watch)
    if arguments.json:
        for name, _, status in updates:
            print(json.dumps({"run": name, **status.to_dict()}), flush=True)
    elif arguments.watch and console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for update in updates:
                live.update(_render(*update), refresh=True)
    else:
        for update in updates:
            console.print(_render(*update), soft_wrap=True)
    return 0


def _follow(path: Path, watch: bool) -> Iterator[tuple[str, History, Status]]:
    """Yield the run's name, history and status once. With ``watch``, yield again on each change until the run ends."""
    from ..runs.locate import open_run, run_name
    from ..runs.status import status_of

    try:
        reader, state, grew = open_run(path), None, True
        while True:
            status = status_of(reader.history, time.time())
            if grew or status.state != state:
                yield run_name(reader.directory), reader.history, status
            state = status.state
            if not watch or state in ("finished", "failed"):
                return
            time.sleep(_POLL_INTERVAL_S)
            grew = reader.refresh()
    except (OSError, ValueError) as error:
        raise CommandError(str(error)) from None


def _render(name: str, history: History, status: Status) -> RenderableType:
    from rich.text import Text

    from ..views.alert_markers import alert_heading, alert_sentence
    from ..views.labels import format_duration, format_number
    from ..views.overview import health, progress
    from ..views.summary import log_warnings

    verdict, done, text = health(status), progress(history, status), Text()

    def add(content: str, style: str = "", end: str = "\n") -> None:
        # Text from a log must not inject terminal escapes, or fail on a terminal that cannot encode it.
        content = "".join(letter if letter.isprintable() else " " for letter in content)
        encoding = sys.stdout.encoding or "utf-8"
        text.append(content.encode(encoding, "replace").decode(encoding) + end, style)

    silent_for = f" for {format_duration(status.age_s)}" if status.state == "silent" and status.age_s else ""
    add(f"{name}: {status.state or 'state unknown'}{silent_for}", "bold")
    loss = [] if status.loss is None else [f"loss {format_number(status.loss, 4)}"]
    add(", ".join([done["title"].replace(" · ", ", "), *loss]))
    if status.fraction is not None:
        filled = int(_BAR_WIDTH * min(max(status.fraction, 0), 1))
        add(f"[{'#' * filled}{'-' * (_BAR_WIDTH - filled)}]", "cyan", end=" " if done["left"] else "\n")
    for line in (done["left"] if status.eta_s is None else f"ETA {format_duration(status.eta_s)}", done["detail"]):
        if line:
            add(line.replace(" · ", ", "))
    add(" ".join([f"{verdict['title']}.", *verdict["lines"]]), _STYLES[verdict["level"]])
    for alert in status.findings[:_MAX_FINDINGS]:
        add(f"  {alert.severity}, step {alert.step:,}, {alert_heading(alert)}:", _STYLES.get(alert.severity, ""), " ")
        add(f"{alert_sentence(alert)} {alert.hint}".strip())
    if len(status.findings) > _MAX_FINDINGS:
        add(f"  and {len(status.findings) - _MAX_FINDINGS:,} more, which --json lists")
    for warning in log_warnings(history):
        add(warning, "yellow")
    text.rstrip()
    return text
