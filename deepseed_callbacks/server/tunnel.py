"""Gives the server a public address by running the user's `cloudflared`."""

from __future__ import annotations

import re
import shutil
import subprocess
import threading
from collections import deque

# Cloudflared's error messages mention api.trycloudflare.com, which is not the tunnel's address.
_ADDRESS = re.compile(r"https://(?!api\.)[a-z0-9-]+\.trycloudflare\.com")
_STARTUP_TIMEOUT_S = 45.0  # how long to wait for cloudflared to print the address


class TunnelError(Exception):
    """The tunnel could not be opened. The message says why, or what to do."""


def find_cloudflared() -> str:
    if program := shutil.which("cloudflared"):
        return program
    raise TunnelError(
        "--tunnel needs cloudflared on PATH. Install it with `brew install cloudflared` (macOS) or "
        "`winget install --id Cloudflare.cloudflared` (Windows), or for Linux from "
        "https://github.com/cloudflare/cloudflared/releases"
    )


class Tunnel:
    """A Cloudflare quick tunnel, which needs no account. Its address changes with every start."""

    def __init__(self, program: str, local_address: str) -> None:
        self._address: str | None = None
        self._lines: deque[str] = deque(maxlen=5)
        self._address_or_exit = threading.Event()
        try:
            self._process = subprocess.Popen(
                [program, "tunnel", "--no-autoupdate", "--url", local_address],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise TunnelError(f"{program} did not start: {error.strerror}.") from None
        threading.Thread(target=self._read_output, name="deepseed-tunnel", daemon=True).start()

    def address(self) -> str:
        """Wait for the public address and return it. Raises TunnelError if cloudflared exits or times out first."""
        in_time = self._address_or_exit.wait(_STARTUP_TIMEOUT_S)
        if self._address is None:
            what = "ended without giving an address" if in_time else f"gave no address in {_STARTUP_TIMEOUT_S:.0f} s"
            raise TunnelError(f"cloudflared {what}. Its last words:\n{self.recent_output}")
        return self._address

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    @property
    def recent_output(self) -> str:
        """The last few lines that cloudflared printed, for error messages."""
        return "\n".join(self._lines.copy())

    def close(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(3)
        except subprocess.TimeoutExpired:  # cloudflared would wait half a minute for open connections
            self._process.kill()
            self._process.wait()

    def _read_output(self) -> None:
        """Find the address in cloudflared's output, and keep reading so that it never blocks on a full pipe."""
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for line in output:
                self._lines.append(line.rstrip())
                if self._address is None and (match := _ADDRESS.search(line)):
                    self._address = match[0]
                    self._address_or_exit.set()
        self._address_or_exit.set()
