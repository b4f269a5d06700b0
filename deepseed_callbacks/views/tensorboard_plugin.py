"""Mounts the dashboard in TensorBoard."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from tensorboard.plugins import base_plugin

from .app import ROUTES, Dashboard
from .library import RunLibrary

if TYPE_CHECKING:
    from _typeshed.wsgi import StartResponse, WSGIApplication, WSGIEnvironment

_REMOTE = re.compile(r"[a-zA-Z][0-9a-zA-Z.+-]*://")


class DeepSeedPlugin(base_plugin.TBPlugin):
    """The DeepSeed tab. It reads run logs itself, so it does not matter how TensorBoard loads its event files."""

    plugin_name = "deepseed"

    def __init__(self, context: base_plugin.TBContext) -> None:
        self._library = RunLibrary(local_roots(context.logdir, getattr(context.flags, "logdir_spec", None)))
        self._dashboard = Dashboard(self._library)

    def is_active(self) -> bool:
        return self._library.has_runs()

    def frontend_metadata(self) -> base_plugin.FrontendMetadata:
        return base_plugin.FrontendMetadata(es_module_path="/assets/tensorboard.js", tab_name="DeepSeed")

    def get_plugin_apps(self) -> dict[str, WSGIApplication]:
        return dict.fromkeys(ROUTES, self._serve)

    def _serve(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        # TensorBoard passes the full path, so move the plugin's prefix into SCRIPT_NAME.
        before, mount, path = environ["PATH_INFO"].partition(f"/data/plugin/{self.plugin_name}")
        mounted = {**environ, "SCRIPT_NAME": environ.get("SCRIPT_NAME", "") + before + mount, "PATH_INFO": path}
        return self._dashboard(mounted, start_response)


def local_roots(logdir: str | None, logdir_spec: str | None) -> list[tuple[str, Path]]:
    """TensorBoard's local log folders, each with the prefix for its runs' names. Remote URLs are skipped."""
    named = [("", logdir)] if logdir else [_split_name(part) for part in (logdir_spec or "").split(",")]
    return [
        (name or (path if len(named) > 1 else ""), Path(os.path.abspath(os.path.expanduser(path))))
        for name, path in named
        if path and not _REMOTE.match(path)
    ]


def _split_name(part: str) -> tuple[str, str]:
    """Split an item of ``--logdir_spec``, which is ``name:path`` or a bare path that may itself contain a colon."""
    if ":" not in part or part.startswith("/") or _REMOTE.match(part) or os.path.splitdrive(part)[0]:
        return "", part
    name, _, path = part.partition(":")
    return name, path
