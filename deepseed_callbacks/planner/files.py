"""Reads a configuration file, or a model's ``config.json`` from disk or from the Hugging Face hub."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from .errors import PlanError

_MAX_FILE_BYTES = 8 << 20
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def _dict_without_duplicates(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Build a dict, rejecting duplicate keys. The JSON and YAML parsers would silently keep the last one."""
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if not isinstance(key, Hashable):
            raise PlanError(f"{key!r:.60} cannot be a key. Remove the extra brackets.")
        if key in mapping:
            raise PlanError(f"{key} is given twice. Remove one.")
        mapping[key] = value
    return mapping


class _Loader(yaml.SafeLoader):
    """A safe YAML loader that rejects duplicate keys and leaves numbers as strings."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        _dict_without_duplicates([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)


# Leave numbers as strings for `section` to parse, because YAML reads 010 as 8 and 1:30 as 90.
for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: str(node.value))


def _read_text(path: Path) -> str:
    """Read a file of limited size, in UTF-8, UTF-16 or Windows-1252."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PlanError(f"cannot read {path}: {error.strerror}.") from None
    if len(raw) > _MAX_FILE_BYTES:
        raise PlanError(f"{path} is too large to be a configuration.")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # PowerShell writes UTF-16
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def _load_yaml(text: str) -> Any:
    """Parse YAML. YAML forbids tabs, so they are expanded with the first tab width that parses."""
    for width in (2, 4) if "\t" in text else ():
        with suppress(yaml.YAMLError):
            return yaml.load(text.expandtabs(width), _Loader)
    return yaml.load(text.expandtabs(8), _Loader)


def parse_yaml(text: str, source: str) -> Any:
    """Parse YAML or JSON text. ``source`` names its origin in error messages."""
    try:
        return _load_yaml(text.replace("\xa0", " "))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise PlanError(f"{source}{line}: {error.problem}. It must be YAML or JSON.") from None
    except (yaml.YAMLError, RecursionError):
        raise PlanError(f"{source} is neither YAML nor JSON.") from None


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a YAML or JSON file that holds a mapping. The file extension is ignored."""
    text = _read_text(path)
    try:
        content = json.loads(text, object_pairs_hook=_dict_without_duplicates)
    except PlanError:
        raise
    except (ValueError, RecursionError):
        content = parse_yaml(text, str(path))
    if not isinstance(content, dict):
        raise PlanError(f"{path} holds no settings. It needs lines such as `model: {{preset: gpt2}}`.")
    return content


def read_hf_config(source: str) -> dict[str, Any]:
    """Read a Hugging Face config. ``source`` is a ``config.json``, a folder that holds one, or a hub id."""
    path = Path(source).expanduser()
    try:
        local = path.exists()
    except OSError:  # too long to be a file name
        local = False
    if not local:
        if source.endswith(".json") or not _HUB_ID.fullmatch(source):
            raise PlanError(f"model.hf: there is no file or folder {source!r:.200}. Give a config.json or a hub id.")
        path = _download(source)
    path = path / "config.json" if path.is_dir() else path
    try:
        config = json.loads(_read_text(path))
    except PlanError as error:
        raise PlanError(f"model.hf: {error}") from None
    except (ValueError, RecursionError) as error:
        raise PlanError(f"model.hf: {path} is not JSON ({error}). Give the model's config.json.") from None
    if not isinstance(config, dict):
        raise PlanError(f"model.hf: {path} is not a model's config.json.")
    return config


@lru_cache(maxsize=64)
def _download(hub_id: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise PlanError(
            f"model.hf: {hub_id!r} is not a file, and a hub id needs `pip install huggingface_hub`."
        ) from None
    try:
        return Path(hf_hub_download(hub_id, "config.json"))
    except (OSError, ValueError) as error:
        raise PlanError(
            f"model.hf: {hub_id!r} is not a file, and its config.json could not be had from the hub "
            f"({type(error).__name__}). Check the id, log in if the model is gated, or give the path of the file."
        ) from None
