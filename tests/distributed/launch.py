"""Two real gloo ranks on loopback. Starting them is slow, so one launch runs many cases.

A module of cases has ``CASES``, a dict of functions that every rank calls in turn, and whose results come back as JSON.
A case that calls `pytest.skip` on every rank skips the tests that ask for its results.
"""

import importlib
import json
import os
import socket
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest

from deepseed_callbacks import load_run

WORLD_SIZE = 2


class Results:
    def __init__(self, folder, exit_codes):
        self.folder, self.exit_codes = folder, exit_codes

    def output(self, rank):
        return (self.folder / f"output-{rank}.txt").read_text()

    def of(self, case, rank=0):
        if (skipped := self.folder / f"{case}-{rank}.skipped").exists():
            pytest.skip(skipped.read_text())
        path = self.folder / f"{case}-{rank}.json"
        assert path.exists(), f"exit codes {self.exit_codes}\n{self.output(0)[-3000:]}\n{self.output(1)[-1500:]}"
        return json.loads(path.read_text())

    def run(self, case):
        self.of(case)
        return load_run(self.folder / case)


def launch(module, folder, timeout=900):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(listener.getsockname()[1]),
            "WORLD_SIZE": str(WORLD_SIZE),
            "LOCAL_WORLD_SIZE": str(WORLD_SIZE),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "OMP_NUM_THREADS": "1",
            "DS_ACCELERATOR": "cpu",
            "PYTHONFAULTHANDLER": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.getenv("PYTHONPATH")])),
        }
        ranks = []
        for rank in range(WORLD_SIZE):
            with (folder / f"output-{rank}.txt").open("w") as output:
                ranks.append(
                    subprocess.Popen(
                        [sys.executable, "-m", __name__, module, str(listener.fileno())],
                        env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                        cwd=folder,
                        stdout=output,
                        stderr=subprocess.STDOUT,
                        pass_fds=[] if rank else [listener.fileno()],
                    )
                )
    try:
        return Results(folder, [process.wait(timeout) for process in ranks])
    finally:
        for process in ranks:
            process.kill()


def _be_a_rank(module, listener):
    import torch
    import torch.distributed as dist

    from tests.distributed.older_torch import adapt_to_cpu_ranks

    adapt_to_cpu_ranks()
    rank, port, patience = int(os.environ["RANK"]), int(os.environ["MASTER_PORT"]), timedelta(seconds=180)
    # The libuv server of torch 2.6 cannot take over a listening socket.
    serving = {} if rank else {"master_listen_fd": listener, "use_libuv": torch.__version__ >= "2.7"}
    store = dist.TCPStore("127.0.0.1", port, WORLD_SIZE, is_master=rank == 0, timeout=patience, **serving)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD_SIZE, timeout=patience)
    for name, case in importlib.import_module(module).CASES.items():
        if os.environ.get("ONLY_CASES", "") in name:
            print(f"--- {name}", flush=True)
            try:
                Path(f"{name}-{rank}.json").write_text(json.dumps(case(name)))
            except pytest.skip.Exception as skip:
                Path(f"{name}-{rank}.skipped").write_text(skip.msg)
            dist.barrier()


if __name__ == "__main__":
    try:
        _be_a_rank(sys.argv[1], int(sys.argv[2]))
    finally:
        failed = sys.exc_info()[0] is not None
        print(traceback.format_exc() if failed else "done", flush=True)
        os._exit(failed)  # tearing down dozens of engines and process groups takes long, and proves nothing
