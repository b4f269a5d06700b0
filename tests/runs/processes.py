"""Real training processes that start quickly: each is forked from one that has already imported torch.

A job runs its source as a main program does, so it ends through Python's own exit handling, or by a real signal.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support import ROOT, until

LOOP = """
import os, signal, sys, time, torch
from pathlib import Path
from deepseed_callbacks import watch
from tests.support import mlp, train_step, until
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def steps(monitor, count):
    for _ in range(count):
        train_step(model, optimizer, monitor, torch.ones(2, 8))
"""
RANK = """
import torch.distributed as dist
from datetime import timedelta
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
store = dist.TCPStore("127.0.0.1", int(os.environ["PORT"]), timeout=timedelta(seconds=180))
dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=180))
bare, model = model, torch.nn.parallel.DistributedDataParallel(model)
"""


class Process:
    def __init__(self, files):
        self._files = files
        self.pid = int(files.with_suffix(".pid").read_text())

    @property
    def output(self):
        return self._files.with_suffix(".out").read_text()

    @property
    def has_ended(self):
        return self._files.with_suffix(".status").exists()

    def wait(self):
        """The return code, as `subprocess` gives it."""
        until(lambda: self.has_ended, 180)
        return int(self._files.with_suffix(".status").read_text())

    def wait_until(self, condition):
        until(lambda: self.has_ended or condition(), 180)
        assert condition(), self.output

    def send(self, number):
        if not self.has_ended:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self, number=signal.SIGKILL):
        self.send(number)
        return self.wait()


class Processes:
    """Starts jobs in the current folder."""

    def __init__(self, folder):
        self._folder, self._started, self._count = folder, [], 0
        env = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        self._parent = subprocess.Popen([sys.executable, "-m", __name__], stdin=subprocess.PIPE, text=True, env=env)

    def start(self, source, prelude=LOOP, **env):
        self._count += 1
        files = self._folder / str(self._count)
        job = {"source": prelude + textwrap.dedent(source), "cwd": os.getcwd(), "env": env, "files": str(files)}
        print(json.dumps(job), file=self._parent.stdin, flush=True)
        until(files.with_suffix(".pid").exists, 240)
        self._started.append(Process(files))
        return self._started[-1]

    @contextmanager
    def ranks(self, size, source):
        """Gloo ranks under DDP. The store is in this process, as it is in `torchrun`'s."""
        import torch
        from torch.distributed import TCPStore

        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        # The libuv server of torch 2.6 cannot take over a listening socket.
        serving = {"master_listen_fd": listener.detach(), "use_libuv": torch.__version__ >= "2.7"}
        store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, **serving)
        env = {"WORLD_SIZE": str(size), "PORT": str(store.port)}
        yield [self.start(source, LOOP + RANK, RANK=str(rank), **env) for rank in range(size)]
        self.kill_all()

    def kill_all(self):
        while self._started:
            self._started.pop().kill()

    def close(self):
        self._parent.stdin.close()
        self._parent.wait(60)


def _write(path, value):
    path.with_suffix(".new").write_text(str(value))
    path.with_suffix(".new").rename(path)


def _next_job():
    """Returns only in a forked job. A process in between waits for the job, and writes down its return code."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for job in map(json.loads, sys.stdin):
        if os.fork():
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        files = Path(job["files"])
        output = os.open(files.with_suffix(".out"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        if pid := os.fork():
            _write(files.with_suffix(".pid"), pid)
            _write(files.with_suffix(".status"), os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(job["cwd"])
        os.environ.update(job["env"])
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in background jobs
        return job["source"]
    os._exit(0)


if __name__ == "__main__":
    import gc

    import torch._dynamo  # noqa: F401 - an optimizer imports it
    from transformers import Trainer  # noqa: F401

    from deepseed_callbacks import DeepSeedCallback  # noqa: F401

    gc.freeze()  # so that a job's exit does not walk through all that was imported
    exec(compile(_next_job(), "job.py", "exec"), {"__name__": "__main__"})
