"""Runs the WSGI app on a socket, with waitress."""

from __future__ import annotations

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import waitress

from .app import MAX_BODY_BYTES, Server
from .changes import MAX_STREAMS

_WORKERS = 6  # threads for ordinary requests, in addition to those for event streams


@contextmanager
def listening(app: Server, host: str, port: int) -> Iterator[int]:
    """Serve on a background thread, and yield the port. Raises OSError if the address cannot be bound."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host.strip("[]"), port), family=family) as listener:
            # This logger warns whenever a request has to wait.
            logging.getLogger("waitress.queue").setLevel(logging.ERROR)
            server = waitress.create_server(
                app,
                sockets=[listener],
                threads=MAX_STREAMS + _WORKERS,
                # Waitress refuses a body of this size or more by its Content-Length, before reading any of it.
                max_request_body_size=MAX_BODY_BYTES,
                ident="DeepSeed",
                asyncore_use_poll=True,
            )
            loop = threading.Thread(target=server.run, name="deepseed-serve", daemon=True)
            loop.start()
            try:
                yield listener.getsockname()[1]
            finally:
                app.close()
                server.task_dispatcher.shutdown(timeout=2)
                # Close the sockets on the server's own thread, which is still using them.
                server.trigger.pull_trigger(lambda: waitress.wasyncore.close_all(server._map))
                loop.join(2)
    finally:
        app.close()
