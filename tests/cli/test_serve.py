"""`deepseed serve` as a process, with a fake cloudflared."""

import http.client
import os
import socket
import sys
from contextlib import closing, nullcontext
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from werkzeug.test import Client

from deepseed_callbacks import Record, load_run
from deepseed_callbacks.cli import main
from deepseed_callbacks.cli import serve as command
from deepseed_callbacks.runs import logformat
from deepseed_callbacks.server import listener
from deepseed_callbacks.server.app import MAX_BODY_BYTES
from tests.browser import serve
from tests.views.logs import write_run

ANNOUNCES = """
import sys, time
open("arguments", "w").write(" ".join(sys.argv[1:]))
print('INF Requesting a tunnel from https://api.trycloudflare.com/tunnel', file=sys.stderr)
print("INF |  https://some-odd-words.trycloudflare.com  |", file=sys.stderr, flush=True)
time.sleep(300)
"""


def fake_cloudflared(source):
    program = Path("bin", "cloudflared").absolute()
    program.parent.mkdir()
    program.write_text(f"#!{sys.executable}\n{source}")
    program.chmod(0o755)
    return str(program.parent)


def send_request(url, path, body=None, **headers):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def test_it_listens_on_loopback_refuses_a_large_body_unread_and_keeps_what_it_acknowledged():
    log = logformat.segment_path(write_run(Path("local"), [Record(1, 0.0, {"x": 2.0})]), 1).read_bytes()
    with serve(Path("served")) as server:
        process = psutil.Process(server.process.pid)
        sockets = process.net_connections() if psutil.version_info >= (6,) else process.connections()
        assert {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        push = f"/api/push?run=a&segment=1&offset=0&token={server.token}"
        status, text = send_request(server.url, push, b"", **{"Content-Length": str(MAX_BODY_BYTES + 1)})
        assert status == 413 and str(MAX_BODY_BYTES) in text
        assert send_request(server.url, push, log)[0] == 200
        server.process.kill()
    assert load_run("served/a").scalars["x"].tolist() == [2]


def test_a_tunnel_gives_the_line_to_paste_makes_reading_need_the_token_and_ends_with_the_server():
    path = fake_cloudflared(ANNOUNCES) + os.pathsep + os.environ["PATH"]
    with serve(Path("served"), "--tunnel", "--token", "my-own-token", env={"PATH": path}) as server:
        assert '"https://some-odd-words.trycloudflare.com/?token=my-own-token"])' in server.log.read_text()
        assert Path("arguments").read_text().endswith(f"--url {server.url.rstrip('/')}")
        assert [send_request(server.url, f"/api/runs{query}")[0] for query in ("", "?token=my-own-token")] == [401, 200]
        (tunnel,) = psutil.Process(server.process.pid).children()
        server.process.terminate()
        assert server.process.wait(30) == 0 and not tunnel.is_running()
        assert "Traceback" not in server.log.read_text()


def test_without_cloudflared_it_says_how_to_install_it(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert main(["serve", "served", "--tunnel"]) == 2 and "brew install cloudflared" in capsys.readouterr().err


def test_a_failed_tunnel_shows_cloudflareds_output(monkeypatch, capsys):
    monkeypatch.setenv("PATH", fake_cloudflared("raise SystemExit('ERR no route to https://api.trycloudflare.com')"))
    assert main(["serve", "served", "--port", "0", "--tunnel"]) == 2 and "ERR no route" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("host", "status"), [("0.0.0.0", 401), ("192.0.2.1", 401), ("::", 401), ("::1", 200), ("localhost", 200)]
)
def test_bound_beyond_loopback_reading_needs_the_token(monkeypatch, host, status):
    apps = []
    monkeypatch.setattr(listener, "listening", lambda app, host, port: apps.append(app) or nullcontext(1))  # no socket
    monkeypatch.setattr(command, "_wait", lambda tunnel: None)
    assert main(["serve", "served", "--host", host]) == 0
    with closing(apps[0]) as app:
        assert Client(app).get("/api/runs").status_code == status


def test_a_token_from_the_environment_is_not_printed_and_probes_need_none(monkeypatch, capsys):
    apps = []
    monkeypatch.setattr(listener, "listening", lambda app, host, port: apps.append(app) or nullcontext(1))  # no socket
    monkeypatch.setattr(command, "_wait", lambda tunnel: None)
    monkeypatch.setenv("DEEPSEED_SERVE_TOKEN", "from-a-secret\n")
    assert main(["serve", "served", "--host", "0.0.0.0"]) == 0
    assert "from-a-secret" not in capsys.readouterr().out
    with closing(apps[0]) as app:
        paths = ("/healthz", "/api/runs", "/api/runs?token=from-a-secret")
        assert [Client(app).get(path).status_code for path in paths] == [200, 401, 200]
    monkeypatch.setenv("DEEPSEED_SERVE_TOKEN", "short")
    assert main(["serve", "served"]) == 2 and "DEEPSEED_SERVE_TOKEN cannot be used" in capsys.readouterr().err


def test_a_port_in_use_and_a_file_given_as_the_folder_are_reported(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "served", "--port", str(taken.getsockname()[1])]) == 2
    assert "already in use" in capsys.readouterr().err
    Path("file").touch()
    assert main(["serve", "file"]) == 2 and "is a file" in capsys.readouterr().err


def test_the_token_is_kept_across_restarts_in_a_private_file_outside_the_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    tokens = []
    for folder in ("served", "served", "other"):
        with serve(Path(folder)) as server:
            tokens.append(server.token)
    assert tokens[0] == tokens[1] != tokens[2] and list(Path("served").iterdir()) == []
    kept = list(Path("state/deepseed/tokens").iterdir())
    assert {path.read_text().strip(): path.stat().st_mode & 0o777 for path in kept} == dict.fromkeys(tokens, 0o600)


def test_a_token_that_cannot_be_kept_is_new_and_a_damaged_one_names_its_file(tmp_path, monkeypatch, capsys):
    Path("file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    assert command._kept_token(tmp_path) != command._kept_token(tmp_path)
    assert "a restart will change it" in capsys.readouterr().err
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    command._kept_token(tmp_path)
    (path,) = Path("state/deepseed/tokens").iterdir()
    path.write_text("")
    assert main(["serve", ".", "--port", "0"]) == 2 and f"{path} does not hold a token" in capsys.readouterr().err
