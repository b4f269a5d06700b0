"""Pushes the run log to `deepseed serve`, with the standard library alone.

It sends the log's own bytes by offset, and not the records that it is handed. So it needs no queue, catches up after
any outage, and a batch that is sent twice is stored once.
"""

from __future__ import annotations

import base64
import hashlib
import http.client
import json
import logging
import re
import time
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlencode, urlsplit

from ...core.schema import Record
from ...core.sink_choices import check_url, url_token
from ...runs.logformat import segments
from ..backoff import Backoff
from ..base import BuiltInSink

_log = logging.getLogger("deepseed_callbacks")

_BATCH_BYTES = 1 << 20
_TIMEOUT_S = 5.0
_FLUSH_LIMIT_S = 2.0  # of catching up at a time, so that the records waiting behind it do not pile up
_CLOSE_LIMIT_S = 8.0
_CLOSING_PAUSES_S = (0.3, 1.0, 2.0)
_FIRST_RETRY_S, _MAX_RETRY_S = 0.5, 30.0  # a server that comes back is noticed within half a minute


class PushError(Exception):
    """A push that did not get through."""


class HttpSink(BuiltInSink):
    def __init__(self, url: str) -> None:
        self._server = _Connection(check_url(url))
        self.topic = f"pushing to {self._server.origin}"

    def open(self, meta: Mapping[str, Any]) -> None:
        self._directory = Path(meta["log_dir"])
        self._name = re.sub(r"[^A-Za-z0-9_.,=+@-]", "_", self._directory.name)[:100].strip(".,=+@-") or "run"
        self._renamed = self._warned = False
        self._sent: dict[int, int] = {}  # segment → the bytes that the server has
        self._backoff = Backoff(_FIRST_RETRY_S, _MAX_RETRY_S)
        self.flush()

    def write(self, record: Record) -> None:
        """The record is in the run log, which `flush` sends."""

    def flush(self) -> None:
        if not self._backoff.is_due(time.monotonic()):
            return
        try:
            self._catch_up(time.monotonic() + _FLUSH_LIMIT_S)
            self._backoff.reset()
        except PushError as error:
            self._backoff.fail(time.monotonic())
            if not self._warned:
                self._warned = True
                _log.warning("DeepSeed: %s failed (%s). It keeps trying, and will catch up.", self.topic, error)

    def close(self) -> None:
        deadline, problem = time.monotonic() + _CLOSE_LIMIT_S, "time ran out"
        try:
            for pause_s in (0.0, *_CLOSING_PAUSES_S):
                if time.monotonic() + pause_s >= deadline:
                    break
                time.sleep(pause_s)
                try:
                    if self._catch_up(deadline):
                        return
                except PushError as error:
                    problem = str(error)
            raise PushError(f"the end of the run was not sent: {problem}. All of it is in {self._directory}")
        finally:
            self._server.close()

    def _catch_up(self, deadline: float) -> bool:
        """Whether the server now has it all."""
        while batch := self._next_batch():
            if time.monotonic() > deadline:
                return False
            self._send(*batch)
        return True

    def _next_batch(self) -> tuple[int, int, bytes] | None:
        for number, path in segments(self._directory).items() if self._directory.is_dir() else ():
            offset = self._sent.get(number, 0)
            with path.open("rb") as file:
                file.seek(offset)
                # A header goes alone: the reply says how much the server has, from before a restart of either side.
                batch = (file.read(_BATCH_BYTES) if offset else b"") + file.readline()
            if batch := batch[: batch.rfind(b"\n") + 1]:
                return number, offset, batch
        return None

    def _send(self, number: int, offset: int, batch: bytes) -> None:
        query = urlencode({"run": self._name, "segment": number, "offset": offset})
        status, reply = self._server.post(query, batch)
        while status == 400 and (repaired := _blank_line(batch, reply.get("line"))) != batch:
            batch = repaired
            status, reply = self._server.post(query, batch)
        server_offset = reply.get("offset")
        if isinstance(server_offset, int) and (
            (status == 200 and server_offset > offset) or (status == 409 and 0 <= server_offset < offset)
        ):
            self._sent = {number: server_offset} if status == 409 else self._sent | {number: server_offset}
        elif status == 409 and not self._renamed:
            # Another run has the name, as when each session of a notebook uses the same `log_dir`.
            with segments(self._directory)[number].open("rb") as file:
                self._name += f"-{hashlib.sha256(file.readline()).hexdigest()[:6]}"
            self._renamed, self._sent = True, {}
        else:
            reason = self._server.redact(str(reply.get("error") or "it is not a reply of `deepseed serve`"))
            raise PushError(f"HTTP {status}: {reason[:200].rstrip('.')}")


def _blank_line(batch: bytes, number: Any) -> bytes:
    """Spaces in place of a damaged line: the rest gets through, and every offset stays as it is."""
    lines = batch.split(b"\n")
    if isinstance(number, int) and 0 < number < len(lines):
        lines[number - 1] = b" " * len(lines[number - 1])
    return b"\n".join(lines)


class _Connection:
    """Stays open, since a TLS handshake every second would take much of the overhead budget. It follows no redirect."""

    def __init__(self, url: str) -> None:
        self._parts, self._token = urlsplit(url), url_token(url)
        self._host = self._parts.netloc.rpartition("@")[2]
        self._path = self._parts.path.rstrip("/").removesuffix("/api/push") + "/api/push"
        self._open: http.client.HTTPConnection | None = None
        self.origin = f"{self._parts.scheme}://{self._host}"

    def redact(self, text: str) -> str:
        return text.replace(self._token, "…")

    def post(self, query: str, body: bytes) -> tuple[int, dict[str, Any]]:
        reused = self._open is not None
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/x-ndjson"}
        try:
            self._open = self._open or self._connect()
            self._open.request("POST", f"{self._path}?{query}", body, headers | {"User-Agent": "deepseed"})
            with self._open.getresponse() as response:
                status, content = response.status, response.read(1 << 16)
                if not response.isclosed():
                    self.close()
        except (OSError, http.client.HTTPException) as error:
            self.close()
            if reused and not isinstance(error, TimeoutError):  # the other end may close an idle connection
                return self.post(query, body)
            raise PushError(self.redact(f"{type(error).__name__}: {error}")) from None
        try:
            reply = json.loads(content)
        except ValueError:
            reply = None
        return status, reply if isinstance(reply, dict) else {}

    def close(self) -> None:
        if self._open is not None:
            self._open.close()
            self._open = None

    def _connect(self) -> http.client.HTTPConnection:
        if self._parts.scheme == "http":
            return http.client.HTTPConnection(self._host, timeout=_TIMEOUT_S)
        proxy = urllib.request.getproxies().get("https")
        if not proxy or urllib.request.proxy_bypass(self._host):
            return http.client.HTTPSConnection(self._host, timeout=_TIMEOUT_S)
        via = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        connection = http.client.HTTPSConnection(via.hostname or "", via.port or 80, timeout=_TIMEOUT_S)
        login = base64.b64encode(unquote(f"{via.username}:{via.password or ''}").encode()).decode()
        connection.set_tunnel(self._host, headers={"Proxy-Authorization": f"Basic {login}"} if via.username else {})
        return connection
