"""Finds a W&B key and its server, and never prompts."""

from __future__ import annotations

import netrc
import os
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from importlib import import_module
from urllib.parse import urlsplit

from ....core.guard import Guard

SECRET = "WANDB_API_KEY"
HOW_TO_ATTACH = (
    f"To log online, set {SECRET}. On Kaggle, attach a secret of that name (Add-ons, Secrets) and turn the internet "
    "on; on Colab, add it under Secrets."
)

_TIMEOUT_S = 3.0


def _from_kaggle() -> str:
    return str(import_module("kaggle_secrets").UserSecretsClient().get_secret(SECRET) or "")


def _from_colab() -> str:
    return str(import_module("google.colab.userdata").get(SECRET) or "")


def _from_netrc(base_url: str) -> str:
    """Where `wandb login` keeps it."""
    entry = netrc.netrc(os.environ.get("NETRC")).authenticators(urlsplit(base_url).netloc)
    return entry[2] if entry else ""


def find_key(base_url: str) -> str | None:
    sources: list[Callable[[], str]] = [
        lambda: os.environ.get(SECRET, ""),
        _from_kaggle,
        _from_colab,
        lambda: _from_netrc(base_url),
    ]
    keys: list[str] = []
    for source in sources:
        # Each has its own exceptions for "no such secret". A strict guard holds them, and nobody asks for them.
        Guard(strict=True).attempt("", lambda read: keys.append(read().strip()), source, hold=True)
        if any(keys):
            return keys[-1]
    return None


def answers(base_url: str) -> bool:
    """Whether the server is there. W&B's own client takes minutes to give up."""
    with suppress(OSError, HTTPException, ValueError):
        try:
            urllib.request.urlopen(urllib.request.Request(base_url, method="HEAD"), timeout=_TIMEOUT_S).close()
        except urllib.error.HTTPError as error:
            return error.code != 429 and error.code not in (500, 502, 503, 504)
        return True
    return False
