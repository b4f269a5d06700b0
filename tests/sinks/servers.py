"""Trackers' servers on loopback: the real MLflow, a stand-in for W&B, and ways for either to fail."""

import gzip
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import until

OUTAGES = ["refuse", "500", "429", "silent"]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def mlflow_server(folder):
    """Yields its port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = folder / "server.log"
    store = ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db", "--artifacts-destination", f"{folder}/artifacts"]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1", *store],
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""},
            start_new_session=True,  # a group of its own, so that its worker ends with it
        )
    try:
        until(lambda: process.poll() is not None or _listens(port), 240)
        assert process.poll() is None, log.read_text()
        yield port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        owner = self.server.owner
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (outage := owner.outage) is not None:
            owner.failed += 1
            if outage == "silent":
                until(lambda: owner.outage != "silent", 600)
            if outage in ("silent", "refuse"):
                return
        status, data = (int(outage), b"{}") if outage else owner.answer(self.command, self.path, self.headers, body)
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_HEAD = serve

    def log_message(self, *args):
        pass


class FlakyServer:
    """Gives its `answer`, except in the outage that `fail` has set."""

    def __init__(self):
        self.outage, self.failed, self.port, self._server = None, 0, 0, None
        self.fail(None)
        self.url = f"http://127.0.0.1:{self.port}"

    def fail(self, outage):
        """One of `OUTAGES`, or None to come back."""
        self.outage = outage
        if outage == "refuse" and self._server is not None:
            self._server.shutdown()
            self._server.server_close()
            self._server = None
        elif outage != "refuse" and self._server is None:
            self._server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
            self._server.owner, self.port = self, self._server.server_port
            threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.fail("refuse")


class Proxy(FlakyServer):
    """Stands in front of the real server at ``target``."""

    def __init__(self, target):
        super().__init__()
        self._target = target

    def answer(self, method, path, headers, body):
        connection = http.client.HTTPConnection("127.0.0.1", self._target, timeout=60)
        try:
            connection.request(method, path, body, dict(headers))
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()


class WandbStandIn(FlakyServer):
    """The least of W&B's protocol that its real client needs to open a run and stream rows."""

    def __init__(self):
        super().__init__()
        self.authorizations, self.bodies, self._lines = set(), [], {}

    @property
    def rows(self):
        return [json.loads(line) for _, line in sorted(self._lines.items())]

    def answer(self, method, path, headers, body):
        body = gzip.decompress(body) if headers.get("Content-Encoding") == "gzip" else body
        self.authorizations.add(headers.get("Authorization"))
        self.bodies.append(body)
        if path.endswith("file_stream"):
            history = json.loads(body).get("files", {}).get("wandb-history.jsonl", {"content": [], "offset": 0})
            self._lines.update(enumerate(history["content"], history["offset"]))
        if path.endswith("graphql"):
            return 200, json.dumps({"data": self._graphql(json.loads(body))}).encode()
        return 200, b"{}"

    def _graphql(self, request):
        query, given = request["query"], request.get("variables") or {}
        if "upsertBucket" in query:
            project = {"id": "p", "name": "deepseed", "entity": {"id": "e", "name": "someone"}}
            bucket = {"id": "b", "name": given.get("name"), "displayName": "run", "project": project}
            return {"upsertBucket": {"bucket": bucket}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in given["files"]]
            return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            return {"viewer": {"id": "v", "entity": "someone", "username": "someone", "flags": "{}"}}
        return {}
