"""The HTTP sink's connection: keep-alive, redirects, TLS and proxies, against small servers on loopback."""

import base64
import datetime
import ipaddress
import logging
import os
import select
import socket
import ssl
import threading
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from deepseed_callbacks.sinks.http.connection import PushConnection, PushError

TOKEN = "not-to-be-shown"
OK = (200, {"offset": 1})


class Handler(BaseHTTPRequestHandler):
    """Answers a POST with the server's next reply, and tunnels a CONNECT to another port on loopback."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.client_address[1], self.path, self.headers))
        reply = self.server.replies.pop(0) if self.server.replies else (200, {}, b'{"offset": 1}')
        if reply == "hang up":
            self.close_connection = True
            return
        status, headers, body = reply
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)

    def do_CONNECT(self):
        self.server.requests.append((self.client_address[1], self.path, self.headers))
        self.close_connection = True
        if self.server.replies:
            self.send_error(self.server.replies.pop(0))
            return
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as target, suppress(OSError):
            self.send_response(200)
            self.end_headers()
            other_end = {self.connection: target, target: self.connection}
            while (ready := select.select(list(other_end), [], [], 10)[0]) and (data := ready[0].recv(1 << 16)):
                other_end[ready[0]].sendall(data)

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def _no_proxies_from_the_shell(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A server context with a certificate for 127.0.0.1, which clients in this test trust."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    name, day = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")]), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem, path = serialization.Encoding.PEM, tmp_path / "server.pem"
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + private)
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


@pytest.fixture
def serve():
    """Starts a server that gives ``replies`` in order, and then accepts everything."""
    with ExitStack() as stack:

        def start(*replies, tls=None):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            if tls is not None:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.replies, server.requests, server.address = list(replies), [], f"127.0.0.1:{server.server_port}"
            server.url = f"{'https' if tls else 'http'}://{server.address}"
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


def post(server, times=1):
    with closing(PushConnection(f"{server.url}/prefix/?token={TOKEN}")) as connection:
        return [connection.post("run=a", b"line\n") for _ in range(times)]


def test_posts_share_one_connection_and_carry_the_token_only_in_a_header(serve, caplog):
    server = serve()
    with caplog.at_level(logging.DEBUG):
        assert post(server, 3) == [OK] * 3
    ports, paths, headers = zip(*server.requests, strict=True)
    assert len(set(ports)) == 1 and set(paths) == {"/prefix/api/push?run=a"}
    assert headers[0]["Authorization"] == f"Bearer {TOKEN}" and TOKEN not in caplog.text


def test_a_reused_connection_that_breaks_is_retried_and_a_new_one_is_not(serve):
    assert post(serve((200, {}, b'{"offset": 1}'), "hang up"), 2) == [OK] * 2
    with pytest.raises(PushError):
        post(serve("hang up"))


@pytest.mark.parametrize("status", [301, 307])
def test_a_redirect_is_not_followed(serve, status):
    elsewhere = serve()
    assert post(serve((status, {"Location": elsewhere.url}, b""))) == [(status, {})] and not elsewhere.requests


def test_a_long_reply_is_cut_off_and_does_not_disturb_the_next_post(serve):
    assert post(serve((200, {}, b"x" * 200_000)), 2) == [(200, {}), OK]


def test_an_untrusted_certificate_is_refused(serve, tls, monkeypatch):
    server = serve(tls=tls)
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(PushError, match="CERTIFICATE_VERIFY_FAILED"):
        post(server)
    assert not server.requests


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_https_goes_through_one_proxy_tunnel_and_each_side_sees_only_its_own_secret(serve, tls, monkeypatch, scheme):
    server, proxy = serve(tls=tls), serve()
    monkeypatch.setenv("https_proxy", f"{scheme}me:p%40ss%E2%82%AC@{proxy.address}")
    assert post(server, 2) == [OK] * 2
    ((_, target, headers),) = proxy.requests
    assert target == server.address and TOKEN not in str(headers)
    assert headers["Proxy-Authorization"] == f"Basic {base64.b64encode('me:p@ss€'.encode()).decode()}"
    assert "Proxy-Authorization" not in server.requests[0][2]


def test_a_proxys_refusal_shows_no_secret(serve, tls, monkeypatch):
    server, proxy = serve(tls=tls), serve(407)
    monkeypatch.setenv("https_proxy", f"http://me:hunter2@{proxy.address}")
    with pytest.raises(PushError, match="407") as raised:
        post(server)
    assert TOKEN not in str(raised.value) and "hunter2" not in str(raised.value)


def test_plain_http_and_hosts_in_no_proxy_bypass_the_proxy(serve, tls, monkeypatch):
    proxy = serve()
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("https_proxy", proxy.url)
    assert post(serve()) == [OK]
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert post(serve(tls=tls)) == [OK] and not proxy.requests
