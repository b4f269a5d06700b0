"""Who may read and who may push."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from werkzeug.exceptions import Forbidden, Unauthorized
from werkzeug.wrappers import Request


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Access:
    token: str
    exposed: bool = False  # tunnelled, or bound beyond loopback
    origins: tuple[str, ...] = ()  # other sites whose pages may call us

    @property
    def cookie_name(self) -> str:
        """Its name. Cookies ignore ports, so two servers on one host need different ones."""
        return f"deepseed-{hashlib.sha256(self.token.encode()).hexdigest()[:8]}"

    def matches(self, given: str | None) -> bool:
        return hmac.compare_digest((given or "").encode(errors="replace"), self.token.encode())

    def check_origin(self, request: Request) -> None:
        origin = request.headers.get("Origin")
        # A proxy may rewrite Host, but then the browser's own word says that the page is ours.
        same_origin = request.headers.get("Sec-Fetch-Site") == "same-origin"
        if origin and not same_origin and origin not in self.origins and origin.partition("://")[2] != request.host:
            raise Forbidden("Requests from other sites are refused. List a site with --allow-origin.")

    def check_push(self, request: Request) -> None:
        if not self.matches(_request_token(request)):
            raise Unauthorized("Pushing needs the token that `deepseed serve` printed.")

    def check_read(self, request: Request) -> None:
        # Under any name but loopback's, the request came through a proxy, or from a site that points its name at us.
        if not self.exposed and is_loopback(_host_name(request)):
            return
        if not (self.matches(_request_token(request)) or self.matches(request.cookies.get(self.cookie_name))):
            raise Unauthorized("This needs the token. Open the whole address that `deepseed serve` printed.")


def _request_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else request.args.get("token")


def _host_name(request: Request) -> str:
    try:
        return urlsplit(f"//{request.host}").hostname or ""
    except ValueError:
        return ""
