"""Makes our own MLflow requests fail fast, and leaves everyone else's as they are."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

_TIMEOUT_S = 10

_ours = threading.local()


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def _read(usual: Callable[[], Any], ours: Callable[[], Any]) -> Any:
    return ours() if getattr(_ours, "calling", False) else usual()


def _adapt_settings() -> None:
    """MLflow takes its retries from the environment at each request, and its client has no argument for them.

    Its defaults block for 4 minutes on a dead server and 20 on a silent one. Setting the variables would take the
    retries from the user's calls too, so they only read differently inside `impatiently`.
    """
    from mlflow import environment_variables

    retries = environment_variables.MLFLOW_HTTP_REQUEST_MAX_RETRIES
    timeout = environment_variables.MLFLOW_HTTP_REQUEST_TIMEOUT
    if "get" not in vars(retries):
        chosen = timeout.get
        retries.get = partial(_read, retries.get, lambda: 0)
        timeout.get = partial(_read, chosen, lambda: _TIMEOUT_S if timeout.get_raw() is None else chosen())


@contextmanager
def without_retries() -> Iterator[None]:
    """Requests inside are made once, with a short timeout, and their faults show no password."""
    from mlflow.exceptions import MlflowException

    _adapt_settings()
    before, _ours.calling = getattr(_ours, "calling", False), True
    try:
        yield
    except (MlflowException, OSError) as error:
        raise ConnectionError(without_credentials(str(error))[:500]) from None
    finally:
        _ours.calling = before
