"""What some tests need beyond the pip packages. Each `require_` function skips the test and says what to install.

The browser is in `tests.browser`. Under CI=true, `tests.plugin` turns these skips into failures.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from tests.plugin import leave_out_if_quick

TOOLS = Path(sys.prefix, "tools")  # the conda-forge environment that `tests.install_tools` creates
CONTROL_PLANE = ("etcd", "kube-apiserver", "kube-controller-manager")
_OLDEST_KUBECTL = (1, 21)  # older releases embed Kustomize 2, which cannot read our overlays

IS_TRANSFORMERS_4 = version("transformers").startswith("4.")
HAS_SAVED_TENSORS = torch.__version__ >= "2.10"
needs_saved_tensors = pytest.mark.skipif(
    not HAS_SAVED_TENSORS, reason="needs torch 2.10, which shows what autograd has saved. Upgrade torch."
)
needs_a_fused_head = pytest.mark.skipif(
    IS_TRANSFORMERS_4, reason="needs a TRL that fuses the head and the loss. Upgrade trl and transformers."
)
needs_fsdp2_on_a_cpu = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="needs the pinned torch, to run FSDP2 on a CPU. Upgrade torch."
)


def find_tool(name):
    return shutil.which(name, path=TOOLS / "bin") or shutil.which(name)


def find_kubectl():
    return find_tool("kubectl")


def require_control_plane():
    """The paths of the programs of a Kubernetes control plane, by name."""
    leave_out_if_quick("a server")
    programs = {name: find_tool(name) for name in CONTROL_PLANE}
    if missing := [name for name, path in programs.items() if path is None]:
        pytest.skip(
            f"needs {', '.join(missing)}. Put micromamba on PATH so that `make test` installs them (Linux only)."
        )
    return programs


def require_kubectl():
    """The path of kubectl."""
    leave_out_if_quick("a second process")
    if (path := find_kubectl()) is None:
        pytest.skip("needs kubectl. Put it on PATH, or put micromamba on PATH so that `make test` installs it.")
    return path


def require_recent_kubectl(version_output):
    """Skip if this output of `kubectl version --client` is from too old a release, such as Debian 12's."""
    major, minor = map(int, re.search(r"v(\d+)\.(\d+)", version_output).groups())
    if (major, minor) < _OLDEST_KUBECTL:
        pytest.skip(f"needs kubectl {_OLDEST_KUBECTL[0]}.{_OLDEST_KUBECTL[1]} or later. Upgrade {find_kubectl()}.")


def require_git_checkout(folder):
    leave_out_if_quick("a second process")
    if shutil.which("git") is None:
        pytest.skip("needs git. Install it (Debian: `apt-get install git`).")
    if not (folder / ".git").exists():
        pytest.skip("needs a git checkout. Get the source with `git clone`, not as an archive.")


def require_package_index():
    """Skip unless pip can download setuptools, as it does for every build of the package."""
    leave_out_if_quick("a download")
    if not _can_download_setuptools():
        pytest.skip("needs pip's package index, to build the package. Check that `pip download setuptools` works.")


@cache
def _can_download_setuptools():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries=1", "--dest", folder, "setuptools"]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0


def require_model(name):
    """Skip unless the Hugging Face model is in the local cache or can be downloaded into it."""
    leave_out_if_quick("a download")
    from huggingface_hub import hf_hub_download

    try:
        for file in ("config.json", "tokenizer.json", "model.safetensors"):
            hf_hub_download(name, file)
    except Exception as error:  # noqa: BLE001 (the hub client passes on the errors of whichever HTTP library it uses)
        pytest.skip(
            f"needs the model {name}, which could not be downloaded ({type(error).__name__}). "
            f"With access to the Hugging Face Hub, run `.venv/bin/hf download {name}`."
        )
