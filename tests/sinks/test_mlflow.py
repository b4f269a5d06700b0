"""Against a real `mlflow server` on loopback, which all these tests share."""

import gc
import json
import math
import os
import re
import sqlite3
import subprocess
import threading
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from uuid import uuid4

import mlflow
import pytest
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_MAX_RETRIES, MLFLOW_HTTP_REQUEST_TIMEOUT
from mlflow.protos.databricks_pb2 import BAD_REQUEST
from packaging.version import Version

from deepseed_callbacks import DeepSeedCallback, add_attention_gates, load_run
from deepseed_callbacks.cli import main
from deepseed_callbacks.sinks.backoff import Backoff
from deepseed_callbacks.sinks.trackers.mlflow.retries import without_retries
from deepseed_callbacks.sinks.trackers.mlflow.sink import valid_name
from tests.browser import chromium
from tests.sinks import jobs
from tests.sinks.jobs import STEPS, expected, ours, plain_loop, start
from tests.sinks.servers import OUTAGES, Proxy, mlflow_server
from tests.support import llama, script, until


def read_points(database, run_id):
    """Each name's (step, value) pairs, straight from the store, where a repeated point would show."""
    points = defaultdict(list)
    with closing(sqlite3.connect(database, timeout=60)) as store:
        query = "select key, step, value, is_nan from metrics where run_uuid = ? order by step, timestamp"
        for key, step, value, is_nan in store.execute(query, (run_id,)):
            points[key].append((step, math.nan if is_nan else value))
    return points


class Server:
    def __init__(self, port, folder):
        self.port, self.url, self.folder = port, f"http://127.0.0.1:{port}", folder
        self.client = mlflow.MlflowClient(self.url)
        self.since_ms = 0

    def runs(self):
        """Those of this test, in any experiment."""
        everywhere = [experiment.experiment_id for experiment in self.client.search_experiments()]
        return self.client.search_runs(everywhere, f"attributes.start_time >= {self.since_ms}")

    def points(self, run):
        return read_points(self.folder / "mlflow.db", run.info.run_id)

    def curves(self, run):
        points = self.points(run)
        assert all(len(pairs) == len(dict(pairs)) for name, pairs in points.items() if name.startswith("deepseed_"))
        return {name: dict(pairs) for name, pairs in points.items()}

    def files(self, run):
        root = self.folder / "artifacts" / run.info.experiment_id / run.info.run_id / "artifacts"
        return {str(path.relative_to(root)): path for path in root.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def _shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    with mlflow_server(folder) as port:
        yield Server(port, folder)


@pytest.fixture
def server(_shared_server, monkeypatch):
    _shared_server.since_ms = int(time.time() * 1000)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", _shared_server.url)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", f"test-{uuid4().hex[:6]}")
    yield _shared_server
    mlflow.end_run()
    mlflow.set_tracking_uri(None)
    mlflow.tracking.fluent._active_experiment_id = None
    os.environ.pop("MLFLOW_EXPERIMENT_ID", None)


@pytest.fixture
def proxy(server, monkeypatch):
    with Proxy(server.port) as proxy:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url)
        yield proxy


def patched_getters():
    """The names of MLflow's settings whose `get` is not their class's."""
    settings = (MLFLOW_HTTP_REQUEST_MAX_RETRIES, MLFLOW_HTTP_REQUEST_TIMEOUT)
    return [setting.name for setting in settings if "get" in vars(setting)]


needs_images = pytest.mark.skipif(
    Version(mlflow.__version__) < Version("3.11"), reason="needs MLflow 3.11, to send images. Upgrade mlflow."
)


def about_mlflow(warned):
    return [message for message in warned() if "MLflow" in message]


@needs_images
def test_the_trainers_run_gains_our_metrics_tags_and_charts_and_the_ui_draws_them(server):
    callback = DeepSeedCallback(every=2, strict=True)
    jobs.trainer("mlflow", callback, add_attention_gates(llama())).train()
    gc.collect()  # when the Trainer's MLflow callback is collected, it ends whichever run is active by then
    (run,) = server.runs()
    curves = server.curves(run)
    assert ours(curves) == expected(callback.log_dir) and list(curves["loss"]) == list(range(1, STEPS + 1))
    assert run.info.status == "FINISHED" and run.data.tags["deepseed.model.class"] == "LlamaForCausalLM"
    assert run.data.tags["deepseed.hardware.world_size"] == "1"
    pictures = {name.split("+timestamp")[0] for name in server.files(run) if name.endswith(".png")}
    charts = ("gradient_norm", "forward_time", "gate_heatmap")
    assert pictures == {f"images/deepseed_charts~{chart}+step+{STEPS}" for chart in charts}

    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.set_default_timeout(120_000)
        page.route("**/mlflow/assistant/**", lambda route: route.abort())  # it has the server look for model providers
        address = f"{server.url}/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}"
        page.goto(address)
        page.get_by_text("deepseed_train/loss").first.wait_for(state="attached")
        page.goto(f"{address}/model-metrics")
        page.locator(".main-svg").first.wait_for()
        assert re.findall(r"(deepseed\S*)\s*\(\d+\)", page.inner_text("body"))[0] == "deepseed"  # the first section
        page.goto(f"{address}/artifacts/deepseed/charts.html")
        report = page.frame_locator("iframe")
        report.get_by_role("tab", name="Layers").click()
        report.locator("[data-chart=gradient_norm] .main-svg .hm image").wait_for()


def test_summary_sends_the_headlines_alone_to_a_run_with_the_given_name(server, no_charts):
    monitor = plain_loop(sinks=["mlflow"], tracker_metrics="summary", name="baseline")
    monitor.log({"eval/loss": 1.0, "eval/accuracy": 0.5})
    (run,) = server.runs()
    curves = server.curves(run)
    assert set(curves) == {
        f"deepseed/{name}" for name in ["grad_norm", "loss", "loss_eval", "lr", "samples_per_s", "step_ms"]
    }
    assert curves["deepseed/loss"] == expected(monitor.log_dir)["deepseed_train/loss"]
    assert run.info.run_name == "baseline"


@pytest.mark.parametrize("report_to", ["none", "mlflow"])
def test_the_trainers_own_metrics_are_sent_only_if_mlflow_lacks_them(server, no_charts, report_to):
    trainer = jobs.trainer(report_to, DeepSeedCallback(sinks=["mlflow"], strict=True))
    trainer.log = lambda logs, *args, log=trainer.log: log(logs | {"reward": 2.0}, *args)
    trainer.train()
    del trainer
    gc.collect()
    (run,) = server.runs()
    rewards = [name for name in server.curves(run) if "reward" in name]
    assert rewards == ["reward" if report_to == "mlflow" else "deepseed_train/reward"]


def test_lightnings_run_gains_our_metrics(server, no_charts):
    from lightning.pytorch.loggers import MLFlowLogger

    del os.environ["MLFLOW_TRACKING_URI"]
    log_dir = jobs.lightning(MLFlowLogger(tracking_uri=server.url))
    (run,) = server.runs()
    curves = server.curves(run)
    assert ours(curves) == expected(log_dir) and len(curves["loss"]) == STEPS and run.info.status == "FINISHED"


def test_accelerates_run_gains_our_metrics(server, no_charts):
    log_dir = jobs.accelerate("mlflow")
    (run,) = server.runs()
    curves = server.curves(run)
    assert ours(curves) == expected(log_dir) and len(curves["loss"]) == STEPS and run.info.status == "FINISHED"


def test_auto_opens_no_run(server):
    plain_loop()
    assert server.runs() == []


@pytest.mark.parametrize("sinks", ["auto", ["mlflow"]])
def test_a_run_that_the_user_opens_after_watch_is_joined_and_left_open(sinks, server, no_charts):
    monitor, step = start(sinks=sinks)
    mlflow.start_run()
    step()
    monitor.close()
    (run,) = server.runs()
    assert run.info.status == "RUNNING" and ours(server.curves(run)) == expected(monitor.log_dir)


@pytest.mark.parametrize("steps", [6, 14])
def test_a_run_that_opens_after_the_first_steps_gets_every_step(server, no_charts, steps):
    monitor, step = start(every="auto")
    for number in range(1, steps + 1):
        if number == 5:
            mlflow.start_run()
        step()
    monitor.close()
    (run,) = server.runs()
    assert ours(server.curves(run)) == expected(monitor.log_dir)
    assert list(expected(monitor.log_dir)["deepseed_train/loss"]) == list(range(1, steps + 1))


def test_the_thread_starts_when_the_user_opens_a_run_and_sends_the_earlier_steps(server, no_charts):
    earlier_threads = threading.enumerate()
    monitor, step = start()
    for _ in range(3):
        step()
    monitor._loop.flush()
    assert "deepseed-MLflowSink" not in jobs.thread_names(earlier_threads)
    mlflow.start_run()
    step()
    assert "deepseed-MLflowSink" in jobs.thread_names(earlier_threads)
    monitor.close()
    (run,) = server.runs()
    curves = server.curves(run)
    assert ours(curves) == expected(monitor.log_dir) and list(curves["deepseed_train/loss"]) == [1, 2, 3, 4]


def test_auto_catches_up_on_a_run_that_opens_late(server, no_charts):
    monitor, step = start(log_dir="run")
    step()
    until(lambda: list(Path("run").glob("*.jsonl")) and len(load_run("run").scalars))
    with mlflow.start_run():
        step()
    monitor.close()
    (run,) = server.runs()
    assert ours(server.curves(run)) == expected("run")


def test_our_own_run_is_ended_continued_on_resume_and_given_late_metrics(server, no_charts):
    long = ["0", "3", "5", *["0"] * 2000]  # options of over 10,000 characters, which the resumed job changes
    plain_loop(3, sinks=["mlflow"], log_dir="run", layers=long)
    assert [run.info.status for run in server.runs()] == ["FINISHED"] and load_run("run").meta["options"][
        "layers"
    ] == long
    monitor, step = start(sinks=["mlflow"], log_dir="run", start_step=3)
    with pytest.raises(KeyError), monitor:
        step()
        raise KeyError("the user's own")
    monitor.log({"eval/accuracy": 0.5})
    (run,) = server.runs()
    curves = server.curves(run)
    assert ours(curves) == expected("run") and curves["deepseed_eval/accuracy"] == {4: 0.5}
    assert run.info.status == "FAILED" and mlflow.active_run() is None
    plain_loop(1, sinks=["mlflow"], log_dir="run")
    assert len(server.runs()) == 2


def test_1500_awkward_names_reach_a_local_store_under_distinct_stable_names(server, monkeypatch, no_charts):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{server.folder}/mlflow.db")  # the server's own, made already
    awkward = ["gpu%", "gpu@", "a[0]", "a(0)", "a//b", "a/../b", "a/", "a:b", "x" * 300, "x" * 301]
    metrics = {name: float(at) for at, name in enumerate(awkward + [f"m{at}=%" for at in range(1490)])}
    monitor, step = start(sinks=["mlflow"])
    with monitor:
        step()
        monitor.log(metrics)
    (run,) = server.runs()
    curves = server.curves(run)
    assert [curves[valid_name(f"deepseed_{name}")] for name in metrics] == [{1: value} for value in metrics.values()]
    assert valid_name("deepseed_gpu%") == "deepseed_gpu_-e9287925"


@needs_images
def test_awkward_tensors_arrive_with_their_alert_and_charts(server, warned):
    monitor = jobs.log_awkward_tensors(sinks=["mlflow"])
    (run,) = server.runs()
    curves, files = server.curves(run), server.files(run)
    assert all(math.isnan(curves[f"deepseed_{name}"][1]) for name in ("nan", "inf", "train/loss", "grad_norm/0"))
    assert ours(curves) == expected(monitor.log_dir) and curves["deepseed_bf16"] == {1: 1.5}
    assert "non_finite" in files["deepseed/alerts.json"].read_text() and "deepseed/charts.html" in files
    assert about_mlflow(warned) == []


@needs_images
def test_charts_are_refreshed_during_training_and_spaced_by_their_cost(server, monkeypatch, no_pauses):
    monkeypatch.setattr("deepseed_callbacks.sinks.trackers.worker._FIRST_CHARTS_S", 0)
    monkeypatch.setattr("deepseed_callbacks.sinks.trackers.mlflow.sink._HEATMAPS", ("gradient_norm",))
    monitor, step = start(sinks=["mlflow"])
    pictures = lambda: [name for run in server.runs() for name in server.files(run) if name.endswith(".png")]  # noqa: E731
    step()
    until(pictures)
    for done in (2, 3):
        step()
        until(lambda done=done: done in server.curves(server.runs()[0])["deepseed_train/loss"])
    assert len(pictures()) == 1 and "deepseed/charts.html" in server.files(server.runs()[0])
    monitor.close()
    assert sorted(name.split("+")[2] for name in pictures()) == ["1", "3"]


@pytest.mark.parametrize("outage", OUTAGES)
def test_outages_at_the_start_and_mid_run_hold_no_step_and_lose_nothing(
    outage, server, proxy, monkeypatch, warned, no_pauses, no_charts
):
    monkeypatch.setattr(
        "deepseed_callbacks.sinks.trackers.record_source._MAX_BUFFERED", 1
    )  # so the catch-up has only the run log
    attempts, durations = [], []
    monkeypatch.setattr("deepseed_callbacks.sinks.backoff.Backoff.fail", _noting(attempts))
    monitor, step = start(sinks=["mlflow"], strict=False)
    arrived = lambda: [len(server.curves(run).get("deepseed_train/loss", ())) for run in server.runs()]  # noqa: E731
    for done in (5, 10):
        attempts.clear()
        proxy.fail(outage)
        proxy.failed = 0
        for at in range(5):
            if at == 2:
                until(lambda: attempts or proxy.failed)
            began = time.monotonic()
            step()
            durations.append(time.monotonic() - began)
        proxy.fail(None)
        until(lambda done=done: arrived() == [done])
    monitor.close()
    (run,) = server.runs()
    assert ours(server.curves(run)) == expected(monitor.log_dir) and run.info.status == "FINISHED"
    assert max(durations[1:]) < 1 and len(about_mlflow(warned)) == 1 and load_run(monitor.log_dir).meta["dropped"] == {}


def _noting(attempts):
    fail = Backoff.fail
    return lambda self, now: (attempts.append(now), fail(self, now))


def test_a_silent_server_does_not_hold_the_exit_and_sync_then_completes_the_users_run(server, proxy, capsys, no_charts):
    source = """
        import mlflow, sys
        from unittest.mock import patch
        from tests.sinks.jobs import start
        patch("deepseed_callbacks.engine.step_monitor.CLOSE_WAIT_S", 3).start()
        with mlflow.start_run():  # MLflow's own exit handler would wait for the server to end an open run
            monitor, step = start(log_dir="run", strict=False)
            step()
        print("fail now", flush=True)
        sys.stdin.readline()
        for _ in range(5):
            step()
        print("done", flush=True)
        sys.exit(7)
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(script(source), text=True, **pipes) as job:
        assert "fail now\n" in iter(job.stdout.readline, "")
        proxy.fail("silent")
        print(file=job.stdin, flush=True)
        assert "done\n" in iter(job.stdout.readline, "")
        began = time.monotonic()
        errors = job.stderr.read()
    assert job.returncode == 7 and time.monotonic() - began < 3 + 10  # the rest is the interpreter's own exit
    assert f"records are unsent. To send them: deepseed sync {Path('run').resolve()} --to mlflow" in errors
    proxy.fail(None)
    del os.environ["MLFLOW_TRACKING_URI"]  # the run directory remembers it
    assert main(["sync", "run", "--to", "mlflow"]) == 0
    (run,) = server.runs()
    assert ours(server.curves(run)) == expected("run") and run.info.status == "FINISHED"


def test_a_relaunch_sends_what_the_first_job_could_not(server, proxy, monkeypatch, warned, no_pauses, no_charts):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url.replace("//", "//me:hunter2@"))
    proxy.fail("refuse")
    plain_loop(5, sinks=["mlflow"], log_dir="run", strict=False)
    assert "5 records are unsent" in warned()[-1] and load_run("run").meta["dropped"] == {"MLflowSink": 5}
    proxy.fail(None)
    plain_loop(2, sinks=["mlflow"], log_dir="run", start_step=3)
    (run,) = server.runs()
    assert ours(server.curves(run)) == expected("run")
    assert "hunter2" not in "".join(warned()) + Path("run/deepseed-mlflow.json").read_text()


def test_sync_sends_a_log_with_its_nan_and_alerts_and_a_second_adds_nothing(server, tmp_path, capsys):
    directory = jobs.troubled_log(tmp_path / "run")
    assert main(["sync", "run", "--to", "mlflow"]) == 0
    (run,) = server.runs()
    curves, files = server.curves(run), server.files(run)
    assert ours(curves) == expected(directory) and run.info.status == "FINISHED"
    assert math.isnan(curves["deepseed_train/loss"][3]) and math.isnan(curves["deepseed_grad_norm/a"][3])
    table = server.client.load_table(run.info.experiment_id, "deepseed/alerts.json", [run.info.run_id])
    assert table[["kind", "step", "layer"]].values.tolist() == [["non_finite", 3, "b"]]
    assert "Sent 16 values" in capsys.readouterr().out

    assert main(["sync", "run", "--to", "mlflow"]) == 0
    assert "has it all already" in capsys.readouterr().out and server.files(run) == files
    (directory / "deepseed-mlflow.json").unlink()  # as when only the log was copied to another machine
    assert main(["sync", "run", "--to", "mlflow"]) == 0
    assert len(server.runs()) == 1 and repr(server.curves(run)) == repr(curves)
    assert len(json.loads(files["deepseed/alerts.json"].read_text())["data"]) == 1


def test_a_server_that_refuses_repeated_points_still_gets_the_rest(server, tmp_path, monkeypatch, no_charts):
    """As MLflow before 3.16 does. The first batch is stored in part, and its reply is lost."""
    log_batch, stored = mlflow.MlflowClient.log_batch, set()

    def refusing(client, run_id, metrics=(), **options):
        if stored & {(metric.key, metric.step) for metric in metrics}:
            raise mlflow.MlflowException("UNIQUE constraint failed", error_code=BAD_REQUEST)
        loses_reply = metrics and not stored
        taken = metrics[:-3] if loses_reply else metrics
        log_batch(client, run_id, metrics=taken, **options)
        stored.update((metric.key, metric.step) for metric in taken)
        if loses_reply:
            raise OSError("connection reset")

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", refusing)
    directory = jobs.troubled_log(tmp_path / "run")
    assert main(["sync", "run", "--to", "mlflow"]) == 0
    (run,) = server.runs()
    assert ours(server.curves(run)) == expected(directory)


def test_an_old_client_sends_the_page_of_charts_and_says_why_it_sends_no_images(server, monkeypatch, warned):
    monkeypatch.setattr(mlflow, "__version__", "2.22.1")
    plain_loop(sinks=["mlflow"])
    (run,), (warning,) = server.runs(), about_mlflow(warned)
    assert list(server.files(run)) == ["deepseed/charts.html"] and "MLflow 2.22.1 cannot send images" in warning


def test_sync_to_a_dead_server_says_so(proxy, tmp_path, capsys, no_pauses):
    jobs.troubled_log(tmp_path / "run")
    proxy.fail("500")
    assert main(["sync", "run", "--to", "mlflow"]) == 2
    assert "MLflow did not get the whole run" in capsys.readouterr().err and proxy.failed <= 6


def test_the_users_own_requests_keep_their_retries():
    read = lambda: (MLFLOW_HTTP_REQUEST_MAX_RETRIES.get(), MLFLOW_HTTP_REQUEST_TIMEOUT.get())  # noqa: E731
    usual, environment, meanwhile = read(), dict(os.environ), []
    with without_retries():
        user = threading.Thread(target=lambda: meanwhile.append(read()))
        user.start()
        user.join()
        assert read() == (0, 10) and dict(os.environ) == environment
    assert meanwhile == [usual] == [read()] and usual[0] > 0


def test_the_getters_are_restored_after_overlapping_monitors_and_after_a_late_evaluation(server, no_charts):
    mlflow.set_experiment(os.environ["MLFLOW_EXPERIMENT_NAME"])  # or the two monitors would race to create it
    (first, first_step), (second, second_step) = (start(sinks=["mlflow"], log_dir=name) for name in "ab")
    first_step()
    second_step()
    first.close()
    second_step()
    second.close()
    assert patched_getters() == []
    first.log({"eval/accuracy": 0.5})
    assert patched_getters() == []
    assert {run.info.run_name: ours(server.curves(run)) for run in server.runs()} == {n: expected(n) for n in "ab"}


def test_a_call_still_fails_fast_after_an_overlapping_call_on_another_thread_has_ended():
    entered, leave = threading.Event(), threading.Event()

    def earlier_call():
        with without_retries():
            entered.set()
            leave.wait(60)

    other = threading.Thread(target=earlier_call)
    other.start()
    assert entered.wait(60)
    with pytest.raises(ConnectionError), without_retries():
        leave.set()
        other.join()
        assert MLFLOW_HTTP_REQUEST_MAX_RETRIES.get() == 0 and len(patched_getters()) == 2
        raise OSError("the server is down")
    assert patched_getters() == []


def test_the_users_own_timeout_and_patch_are_kept(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "33")
    monkeypatch.setitem(vars(MLFLOW_HTTP_REQUEST_MAX_RETRIES), "get", lambda: 99)
    with without_retries():
        assert (MLFLOW_HTTP_REQUEST_MAX_RETRIES.get(), MLFLOW_HTTP_REQUEST_TIMEOUT.get()) == (0, 33)
    assert MLFLOW_HTTP_REQUEST_MAX_RETRIES.get() == 99
