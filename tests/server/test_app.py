"""The server's routes and rules, without a socket."""

from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from werkzeug.test import Client

from deepseed_callbacks import Record, load_run
from deepseed_callbacks.runs import logformat
from deepseed_callbacks.server import uploads
from deepseed_callbacks.server.access import Access
from deepseed_callbacks.server.app import MAX_BODY_BYTES, Server
from deepseed_callbacks.server.changes import MAX_STREAMS

TOKEN = "a-token-for-tests"
HEADER = logformat.encode_header(1, {"layers": [], "state": "running", "total_steps": 4})
ONE, TWO = (logformat.encode_record(Record(step, step, {"train/loss": step / 2}), []) for step in (1, 2))
STORED = Path("served/run/deepseed-0001.jsonl")


@pytest.fixture
def start():
    Path("served").mkdir()
    with ExitStack() as stack:
        yield lambda **rules: Client(stack.enter_context(closing(Server(Path("served"), Access(TOKEN, **rules)))))


@pytest.fixture
def client(start):
    return start()


def push(client, batch, offset=0, token=TOKEN, **query):
    query = {"run": "run", "segment": 1, "offset": offset} | query
    return client.post("/api/push", query_string=query, data=batch, headers={"Authorization": f"Bearer {token}"})


def test_status_gives_a_pushed_runs_progress(client):
    assert client.get("/api/status").status_code == 404
    assert push(client, HEADER + ONE + TWO).json == {"offset": len(HEADER + ONE + TWO)}
    found = client.get("/api/status").json
    assert (found["run"], found["step"], found["loss"], found["fraction"]) == ("run", 2, 1, 0.5)
    assert client.get("/api/status?run=other").status_code == 404


def test_batches_sent_twice_or_overlapping_are_stored_once(client):
    for batch, offset in [(HEADER, 0), (ONE, len(HEADER)), (ONE, len(HEADER)), (ONE + TWO, len(HEADER)), (HEADER, 0)]:
        reply = push(client, batch, offset)
    assert STORED.read_bytes() == HEADER + ONE + TWO and reply.json["offset"] == STORED.stat().st_size


def test_a_write_torn_by_a_kill_is_completed_by_the_same_batch(client):
    push(client, HEADER)
    STORED.write_bytes(HEADER + ONE[:9])
    assert push(client, HEADER).json["offset"] == len(HEADER)
    assert push(client, ONE, len(HEADER)).status_code == 200 and STORED.read_bytes() == HEADER + ONE


@pytest.mark.parametrize(
    ("batch", "offset", "status", "words"),
    [
        (TWO, len(HEADER + ONE) + 1, 409, f"at most at {len(HEADER + ONE)}"),
        (TWO, 5, 409, "line's beginning"),
        (TWO, len(HEADER), 409, "different run"),
        (TWO[:-1], len(HEADER + ONE), 400, "whole lines"),
        (TWO + b"junk\n", len(HEADER + ONE), 400, "Line 2 is not a record"),
        (b'{"meta":' + b"[" * 100_000 + b"\n", len(HEADER + ONE), 400, "more than 16 deep"),
        (b"x" * (MAX_BODY_BYTES + 1), 0, 413, "16,777,216 bytes"),
        (b'{"hello":1}\n', 0, 400, "not a DeepSeed run log"),
        (HEADER.replace(b'"version":1', b'"version":2'), 0, 400, "Upgrade"),
        (TWO, -1, 400, "offset must be a whole number"),
    ],
    ids=lambda value: "batch" if isinstance(value, bytes) else None,
)
def test_a_bad_batch_is_refused_with_its_cause_and_changes_nothing(client, batch, offset, status, words):
    push(client, HEADER + ONE)
    reply = push(client, batch, offset)
    assert reply.status_code == status and words in reply.json["error"]
    assert STORED.read_bytes() == HEADER + ONE


def test_brackets_inside_a_string_do_not_count_as_nesting(client):
    line = logformat.encode_record(Record(1, 0.0, {'"' + "[" * 99: 1.0}), [])
    assert push(client, HEADER + line).status_code == 200


@pytest.mark.parametrize("name", ["..", "../outside", "a/b", "a\\b", "", ".", "a\0", "a\n", "x" * 300, "link"])
def test_a_name_cannot_reach_outside_the_folder(client, name):
    Path("outside").mkdir()
    Path("served/link").symlink_to(Path("outside").absolute())
    assert push(client, HEADER, run=name).status_code == 400
    assert not list(Path().rglob("*.jsonl"))


def test_pushing_needs_the_token_even_on_loopback_and_with_the_cookie(client):
    client.get(f"/?token={TOKEN}")
    assert [push(client, HEADER, token=token).status_code for token in ("", "wrong", "é")] == [401] * 3
    assert not STORED.exists()


def test_an_exposed_server_shows_nothing_without_the_token_and_then_remembers_it(start):
    client = start(exposed=True)
    push(client, HEADER + ONE)
    paths = ["/", "/api/runs", "/api/status", "/api/events", "/api/view?run=run&view=overview", "/assets/dom.js"]
    assert {client.get(path).status_code for path in [*paths, "/?token=wrong"]} == {401}
    assert client.post("/api/open?name=a&size=1&offset=0", data=b"x").status_code == 401
    reply = client.get(f"/?token={TOKEN}")
    assert reply.location == "./" and "HttpOnly" in reply.headers["Set-Cookie"]
    assert {client.get(path).status_code for path in paths} == {200}


def test_under_another_host_name_reading_needs_the_token(client):
    hosts = ["127.0.0.1:8765", "[::1]:8765", "example.invalid"]
    assert [client.get("/api/runs", headers={"Host": host}).status_code for host in hosts] == [200, 200, 401]


def test_only_listed_origins_may_call(start):
    client = start(origins=("https://listed.invalid",))
    for method in (client.get, client.options):
        other, listed = (method("/api/runs", headers={"Origin": f"https://{n}.invalid"}) for n in ("other", "listed"))
        assert other.status_code == 403 and "Access-Control-Allow-Origin" not in other.headers
        assert listed.status_code < 300 and listed.headers["Access-Control-Allow-Origin"] == "https://listed.invalid"
    assert client.get("/api/runs", headers={"Origin": "http://localhost"}).status_code == 200


def test_event_streams_are_limited_and_closing_a_stream_frees_its_slot(client):
    def listen():
        return client.get("/api/events", headers={"Accept": "text/event-stream", "Accept-Encoding": "gzip"})

    streams = [listen() for _ in range(MAX_STREAMS)]
    assert next(streams[0].response) == f"data: {client.get('/api/events').json['stamp']}\n\n".encode()
    assert listen().status_code == 503
    streams.pop().close()
    assert listen().status_code == 200


def test_an_upload_arrives_in_chunks_and_stays_out_of_the_served_folder(client):
    log = HEADER + ONE + TWO

    def send(offset, piece):
        return client.post("/api/open", query_string={"name": "../a", "size": len(log), "offset": offset}, data=piece)

    for expected in ("../a (dropped)", "../a (dropped 2)"):
        assert send(0, log[:50]).json == {"run": None}
        assert send(60, log[60:]).status_code == 409
        assert send(50, log[50:]).json == {"run": expected}
        assert client.get("/api/status", query_string={"run": expected}).json["step"] == 2
    with pytest.raises(FileNotFoundError):
        load_run(".")


def test_an_upload_over_the_limit_is_refused_at_its_first_chunk(client):
    reply = client.post(f"/api/open?name=a&size={uploads.MAX_UPLOAD_BYTES + 1}&offset=0", data=b"x")
    assert reply.status_code == 413 and "2 GiB" in reply.json["error"]


@pytest.mark.parametrize("route", ["meta", "config/gpt2-t4", "evaluate", "search", "plan", "plan-search"])
def test_the_planners_routes_keep_the_rules_on_tokens_and_origins(start, route):
    client, path = start(exposed=True), f"/api/{route}"
    assert client.get(path).status_code == client.post(path, json={}).status_code == 401
    assert client.get(f"{path}?token={TOKEN}").status_code in (200, 400)
    assert client.post(f"{path}?token={TOKEN}", json={}, headers={"Origin": "https://other.example"}).status_code == 403
