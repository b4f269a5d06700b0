"""The package as a user gets it."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from packaging.version import Version

from deepseed_callbacks import load_run
from deepseed_callbacks.cli import CommandError, demo, main
from tests.browser import get_json, open_tab, tensorboard
from tests.prerequisites import require_git_checkout, require_package_index
from tests.support import ROOT, run_python


def test_importing_loads_no_framework_and_starts_no_thread():
    result = run_python("""
        import sys, threading, warnings
        warnings.simplefilter("error")
        import deepseed_callbacks
        from deepseed_callbacks import Alert, Record, Sink
        heavy = set("torch transformers lightning accelerate deepspeed mlflow wandb tensorboard pynvml".split())
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
        assert threading.active_count() == 1
        from deepseed_callbacks import load_run
        assert not heavy & set(sys.modules)
    """)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_callback_made_before_a_fork_touches_nothing_and_each_child_logs():
    result = run_python("""
        import multiprocessing, sys, threading, torch
        def forbidden(*args):
            raise AssertionError("CUDA or NVML was touched")
        import pynvml
        torch.cuda._lazy_init = pynvml.nvmlInit = forbidden
        from deepseed_callbacks import DeepSeedCallback, watch
        from tests.support import mlp, train_step
        DeepSeedCallback()
        assert threading.active_count() == 1
        def work(name):
            model = mlp()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            train_step(model, optimizer, watch(model, optimizer, log_dir=name, strict=True), torch.ones(2, 8))
        children = [multiprocessing.get_context("fork").Process(target=work, args=(name,)) for name in "ab"]
        [child.start() for child in children]
        [child.join() for child in children]
        sys.exit(sum(child.exitcode for child in children))
    """)
    assert result.returncode == 0, result.stderr
    assert [len(load_run(name).scalars) for name in "ab"] == [1, 1]


def test_the_metrics_page_is_generated_from_the_catalogue():
    spec = importlib.util.spec_from_file_location("make_metrics", ROOT / "docs" / "make_metrics.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert module.PAGE.read_text(encoding="utf-8") == module.render(), "run `make docs`"


def test_the_oldest_versions_that_are_tested_are_the_oldest_that_are_declared():
    floors = re.findall(r'"([\w-]+)>=([\d.]+)"', (ROOT / "pyproject.toml").read_text().partition("dependencies")[2])
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements-oldest.txt").read_text().lower(), re.MULTILINE))
    untested = {name for name, floor in floors if Version(floor) != Version(pins.get(name, "0"))}
    assert untested == {"kaggle", "kubernetes", "greenlet", "traceml-ai"}  # the last two are for the benchmarks


def test_the_demo_names_a_folder_it_cannot_write_and_a_model_it_cannot_load(capsys, tmp_path):
    Path("file").touch()
    assert main(["demo", "--output-dir", "file"]) == 2 and "cannot write to file/runs" in capsys.readouterr().err
    assert main(["demo", "--model", str(tmp_path)]) == 2 and "as a causal language model" in capsys.readouterr().err


def test_the_demo_says_what_to_do_about_a_tensorboard_that_needs_pkg_resources(monkeypatch):
    def board():
        raise ModuleNotFoundError("No module named 'pkg_resources'")

    monkeypatch.setattr(importlib.import_module("tensorboard.program"), "TensorBoard", board)  # not its lazy proxy
    with pytest.raises(CommandError, match=r"pkg_resources.*pip install --upgrade tensorboard"):
        demo._serve(Path("runs"), 0)


def _call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the files that a clone would have, for tests that build the package from it."""
    require_git_checkout(ROOT)
    require_package_index()
    copy = tmp_path_factory.mktemp("repository")
    for name in _call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "copy"]):
        _call("git", *command, cwd=copy)
    return copy


@pytest.fixture(autouse=True)
def _no_pythonpath(monkeypatch):
    """A checkout on the developer's PYTHONPATH would hide the package that a test has installed."""
    monkeypatch.delenv("PYTHONPATH", raising=False)


def _environment_with(requirement, folder):
    """A new environment that borrows the dependencies, but not the checkout's editable install."""
    _call(sys.executable, "-m", "venv", "--without-pip", folder)
    python = folder / "bin" / "python"
    _call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # the .pth files in there are not followed
    where = _call(python, "-c", "import deepseed_callbacks.dashboards as d; print(d.__file__)")
    assert where.startswith(str(folder))
    return folder / "bin"


def _assert_tab_draws(url):
    assert {tag for tags in get_json(f"{url}data/plugin/scalars/tags").values() for tag in tags} >= {
        "train/loss",
        "deepseed_train/loss",
        "deepseed_gate_mean/model.layers.0",
    }
    with open_tab(url) as tab:
        for view in ("Layers", "Gates", "Memory"):
            tab.show(view)
            assert len(tab.drawn()) >= 2
        assert tab.errors == []


def test_from_a_wheel_the_demo_trains_and_plain_tensorboard_shows_the_tab(repository, tmp_path):
    _call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, repository)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA"))).decode()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"deepseed_callbacks"}
    assert {str(path.relative_to(repository)) for path in repository.glob("deepseed_callbacks/**/*.py")} <= set(names)
    assert "Requires-Dist: nvidia-ml-py" in metadata and "Requires-Dist: pynvml" not in metadata

    programs = _environment_with(wheel, tmp_path / "environment")
    _call(programs / "deepseed", "demo", "--steps", "4", "--no-serve")
    assert load_run("deepseed-demo").layers("gate_mean").shape == (4, 6)
    launcher = programs / "tensorboard"
    launcher.write_text(f"#!{programs / 'python'}\nfrom tensorboard.main import run_main\nrun_main()\n")
    launcher.chmod(0o755)
    with tensorboard("--logdir", "deepseed-demo/runs", executable=launcher) as url:
        _assert_tab_draws(url)


def test_from_a_git_url_the_demo_serves_the_tab(repository, tmp_path):
    programs = _environment_with(f"git+{repository.as_uri()}", tmp_path / "environment")
    command = [programs / "deepseed", "demo", "--steps", "4", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ) as process:
        try:
            url = next(match[1] for line in process.stdout if (match := re.search(r"at (http://\S+/)#deepseed", line)))
            _assert_tab_draws(url)
        finally:
            process.terminate()
    assert process.returncode == 0
