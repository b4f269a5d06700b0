"""Makes DeepSeed's MLflow requests fail fast, and leaves the user's requests as they are.

MLflow's defaults block for 4 minutes on a dead server and 20 on a silent one. Its client has no argument for retries or
timeouts: each request reads them from environment variables. Setting those would take the retries from the user's calls
too. The getters of the two variables are therefore patched, only while one of DeepSeed's calls is in progress, and give
different values only on the thread that makes the call.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_TIMEOUT_S = 10  # for one request, unless the user has set MLFLOW_HTTP_REQUEST_TIMEOUT
_MAX_ERROR_LENGTH = 500  # characters; MLflow's errors can quote a whole response

_this_thread = threading.local()  # `fail_fast` is True inside `without_retries`


def without_credentials(text: str) -> str:
    """``text`` with the ``user:password@`` part removed from every URL."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


@contextmanager
def without_retries() -> Iterator[None]:
    """MLflow requests in this block are made once, with a short timeout. Their errors show no password."""
    from mlflow.exceptions import MlflowException

    with _getters.patched():
        before, _this_thread.fail_fast = getattr(_this_thread, "fail_fast", False), True
        try:
            yield
        except (MlflowException, OSError) as error:
            raise ConnectionError(without_credentials(str(error))[:_MAX_ERROR_LENGTH]) from None
        finally:
            _this_thread.fail_fast = before


class _SharedPatch:
    """Patches both getters for the first caller and restores them after the last, since two monitors can overlap."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers = 0
        self._undo = ExitStack()

    @contextmanager
    def patched(self) -> Iterator[None]:
        from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_MAX_RETRIES as retries
        from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT as timeout

        with self._lock:
            if not self._callers:
                self._undo.enter_context(_override(retries, lambda _: 0))
                self._undo.enter_context(_override(timeout, lambda get: get() if timeout.is_set() else _TIMEOUT_S))
            self._callers += 1
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1
                if not self._callers:
                    self._undo.close()


@contextmanager
def _override(variable: Any, fail_fast_value: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """Make ``variable.get()`` return ``fail_fast_value(original_get)`` on the threads inside `without_retries`."""
    original, was_patched = variable.get, "get" in vars(variable)

    def get() -> Any:
        return fail_fast_value(original) if getattr(_this_thread, "fail_fast", False) else original()

    variable.get = get
    try:
        yield
    finally:
        if vars(variable).get("get") is get:  # otherwise other code has patched it since, and that patch must stay
            if was_patched:
                variable.get = original
            else:
                del variable.get


_getters = _SharedPatch()
