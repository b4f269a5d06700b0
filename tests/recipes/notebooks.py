"""Runs a notebook's cells from top to bottom, in a real kernel."""

import os
import re
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

from tests.browser import open_page
from tests.prerequisites import require_model
from tests.recipes.jobs import EXAMPLES, PATIENCE_S, environment, free_port

NOTEBOOKS = EXAMPLES / "notebooks"


class Notebook:
    def __init__(self, name):
        self.document = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)

    @property
    def small_model(self):
        """The Hugging Face model that the notebook loads with RECIPE_SIZE=small."""
        source = "\n".join(cell.source for cell in self.document.cells)
        (name,) = re.findall(r'^MODEL = "(\S+)" if SMALL', source, re.MULTILINE)
        return name

    def run(self, **variables):
        require_model(self.small_model)
        # With no folders to search, the kernel is this interpreter's own, whatever others the developer has installed.
        kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
        client = NotebookClient(self.document, km=kernel, timeout=PATIENCE_S, startup_timeout=PATIENCE_S)
        ours = {"MASTER_PORT": str(free_port()), "IPYTHONDIR": os.path.abspath("ipython")}
        client.execute(env=environment(**ours, **variables), cleanup_kc=True)
        return self

    @property
    def outputs(self):
        return [output for cell in self.document.cells for output in cell.get("outputs", [])]

    @property
    def text(self):
        return "\n".join(output.get("text") or output["data"].get("text/plain", "") for output in self.outputs)

    @property
    def dashboard(self):
        """The output of the one cell that shows it."""
        pages = (output.get("data", {}).get("text/html", "") for output in self.outputs)
        (frame,) = (page for page in pages if '<iframe title="DeepSeed"' in page)
        return frame

    def drawn(self, *views):
        """The charts that Chromium draws in these views of the dashboard."""
        Path("output.html").write_text(f'<!doctype html><meta charset="utf-8">{self.dashboard}', encoding="utf-8")
        charts = set()
        with open_page(Path("output.html").absolute().as_uri(), within="iframe") as tab:
            for view in views:
                tab.show(view)
                charts.update(tab.drawn())
            assert tab.errors == []
        return charts
