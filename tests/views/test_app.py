"""The WSGI app and the runs behind it, without TensorBoard."""

import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from werkzeug.test import Client

from deepseed_callbacks.runs import logformat
from deepseed_callbacks.views import assets, library
from deepseed_callbacks.views.app import Dashboard
from deepseed_callbacks.views.library import RunLibrary
from deepseed_callbacks.views.tensorboard_plugin import local_roots
from tests.views.logs import append, decoder_layers, deep_record, write_run, write_typical_run


@pytest.fixture
def logs(tmp_path):
    return write_typical_run(tmp_path / "logs" / "good").parent


@pytest.fixture
def client(logs):
    return Client(Dashboard(RunLibrary([("", logs)])))


def view(client, **query):
    return client.get("/api/view", query_string={"run": "good", "view": "layers", **query})


def test_runs_are_listed_newest_first(tmp_path):
    for name, started in {".": 2, "a": 1, "deep/b": 3}.items():
        write_run(tmp_path / name, started=started)
    assert RunLibrary([("", tmp_path)]).names() == ["deep/b", ".", "a"]


def test_a_run_name_cannot_lead_outside_the_log_directory(client, logs):
    outside = write_typical_run(logs.parent / "outside")
    for name in ("../outside", "good/../../outside", str(outside), "", "good\0"):
        assert view(client, run=name).status_code == 404


@pytest.mark.parametrize("name", ["__init__.py", "../pyproject.toml", "../dashboards/card.js", "nothing.js"])
def test_only_the_pages_own_files_are_served(client, name):
    assert client.get(f"/assets/{name}").status_code == 404


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"view": "gate"}, "Did you mean 'gates'?"),
        ({"theme": "drak"}, "'dark'"),
        ({"step": "x"}, "whole number"),
        ({"from": 5}, "both from and to"),
        ({"from": 5, "to": 4}, "from ≤ to"),
        ({"compare": list("abcdef")}, "At most 6"),
    ],
)
def test_a_bad_request_says_what_is_wrong(client, query, message):
    reply = view(client, **query)
    assert reply.status_code == 400
    assert message in reply.json["error"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\xff\x00 junk\n", "not a DeepSeed run log"),
        (b'{"format":"deepseed-run","version":99}\n', "Upgrade"),
        (logformat.encode_header(1, {"layers": 5}), "TypeError"),
    ],
)
def test_a_corrupt_run_gets_a_message_and_leaves_the_others(client, logs, content, message):
    logformat.segment_path(write_run(logs / "bad"), 1).write_bytes(content)
    assert sorted(client.get("/api/runs").json["runs"]) == ["bad", "good"]
    assert message in view(client, run="bad").json["error"]
    assert view(client).status_code == 200


def test_damaged_lines_and_dropped_records_are_reported(client, logs):
    with logformat.segment_path(logs / "good", 1).open("ab") as file:
        file.write(b"junk\n" + logformat.encode_line({"meta": {"dropped": {"pipeline": 3}}}))
    damaged, dropped = view(client).json["summary"]["warnings"]
    assert "deepseed-0001.jsonl:12" in damaged
    assert "3 (pipeline)" in dropped


def test_without_plotly_the_reply_says_how_to_get_it(client, monkeypatch):
    monkeypatch.setattr(assets, "find_spec", lambda name: None)
    assert "pip install" in client.get("/assets/plotly.min.js").json["error"]


def test_threads_share_a_growing_run(client, logs):
    names = decoder_layers()
    with ThreadPoolExecutor(4) as pool:
        replies = []
        for step in range(200, 220):
            append(logs / "good", [deep_record(step, names)], names)
            replies.append(pool.submit(view, Client(client.application), chart="gradient_norm"))
    assert all(reply.result().json["charts"][0]["figure"] for reply in replies)
    assert len(view(client).json["charts"][0]["figure"]["data"][0]["x"]) == 30


def test_only_the_last_few_runs_stay_in_memory(tmp_path):
    for name in "abc":
        write_run(tmp_path / name)
    runs = RunLibrary([("", tmp_path)], max_open=2)

    def history(name):
        with runs.open(name) as opened:
            return opened

    a, b, _, _ = map(history, "abac")
    assert history("a") is a
    assert history("b") is not b


def test_has_runs_follows_the_folder(tmp_path):
    runs = RunLibrary([("", tmp_path / "not yet")])
    assert not runs.has_runs()
    write_run(tmp_path / "not yet" / "run")
    assert runs.has_runs()
    shutil.rmtree(tmp_path / "not yet")
    assert not runs.has_runs()


def test_has_runs_does_not_wait_for_a_slow_disk(logs, monkeypatch):
    disk, searches = threading.Event(), []

    def slow_search(root):
        searches.append(root)
        disk.wait(30)
        return logformat.find_runs(root)

    monkeypatch.setattr(library, "find_runs", slow_search)
    runs = RunLibrary([("", logs)])
    assert not runs.has_runs()
    assert not runs.has_runs()
    disk.set()
    assert runs.names() == ["good"]
    assert runs.has_runs()
    assert len(searches) == 1


@pytest.mark.parametrize(
    ("logdir", "spec", "expected"),
    [
        (None, None, []),
        ("", "", []),
        ("gs://bucket/logs", "", []),
        ("/a:b,c", "", [("", "/a:b,c")]),
        ("~/logs", "", [("", Path.home() / "logs")]),
        ("", "one:/a,/b:c,far:s3://bucket,gs://bucket", [("one", "/a"), ("/b:c", "/b:c")]),
    ],
)
def test_only_local_folders_are_searched(logdir, spec, expected):
    assert local_roots(logdir, spec) == [(name, Path(path)) for name, path in expected]


def test_the_loader_imports_next_to_nothing_and_the_tab_no_torch():
    script = """
import sys
import deepseed_callbacks.views.tensorboard_loader
ours = {name: module for name, module in sys.modules.items() if name.startswith("deepseed_callbacks")}
aliases = {name for name, module in ours.items() if module.__spec__ is None}  # empty modules, for old pickles
assert aliases == {"deepseed_callbacks.options", "deepseed_callbacks.schema"} and len(ours.keys() - aliases) == 3
import deepseed_callbacks.views.tensorboard_plugin
assert not {"torch", "pandas", "plotly"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
