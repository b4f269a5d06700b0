"""The static files that the page loads: those in `dashboards/`, and Plotly's script from the installed package."""

from __future__ import annotations

from importlib import resources
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

PLOTLY = "plotly.min.js"
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".html": "text/html"}


def read_asset(name: str) -> tuple[bytes, str]:
    """A static file's content and media type. Raises FileNotFoundError for any other name."""
    if name == PLOTLY:
        return _plotly_script().read_bytes(), _MEDIA_TYPES[".js"]
    files = {file.name: file for file in resources.files("deepseed_callbacks.dashboards").iterdir()}
    media_type = _MEDIA_TYPES.get(PurePosixPath(name).suffix)
    if name not in files or media_type is None:
        raise FileNotFoundError(f"There is no asset named {name!r}.")
    return files[name].read_bytes(), media_type


def _plotly_script() -> Path:
    spec = find_spec("plotly")  # located without importing it, since only this one file is needed
    for folder in (spec.submodule_search_locations if spec else None) or ():
        if (path := Path(folder, "package_data", PLOTLY)).is_file():
            return path
    raise FileNotFoundError("The plotly package is missing or incomplete. Run: pip install --force-reinstall plotly")
