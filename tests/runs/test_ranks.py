"""Real gloo ranks, of which one hangs, is killed, raises or runs out of data."""

import signal
import sys
from pathlib import Path

import pytest

from deepseed_callbacks import load_run
from deepseed_callbacks.alerts.hung_ranks import find_hung_ranks
from deepseed_callbacks.core.heartbeat import ThreadState

STALLS = """
    import threading
    from deepseed_callbacks.alerts.stall import Stall
    from deepseed_callbacks.pipeline.ranks import stacks

    def shorten_the_limit():
        until(Path("stuck").exists, 180)
        Stall.MIN_S, stacks._ANSWER_WAIT_S = 2.0, float(Path("stuck").read_text() or 120)

    def read_from_a_dead_disk():
        Path("hanging").touch()
        time.sleep(600)

    threading.Thread(target=shorten_the_limit, daemon=True).start()
    monitor = watch(model, optimizer, log_dir="run")
    steps(monitor, 8)
    if rank == 2:
        read_from_a_dead_disk()
    steps(monitor, 1)
"""


def kinds(found, kind):
    return [each for each in found["findings"] if each["kind"] == kind]


@pytest.mark.parametrize("is_suspended", [False, True])
def test_the_rank_that_hangs_is_named_with_its_own_stack(processes, status, is_suspended):
    with processes.ranks(4, STALLS) as ranks:
        ranks[0].wait_until(lambda: Path("hanging").exists() and status()["step"] == 8)
        if is_suspended:
            ranks[2].send(signal.SIGSTOP)
        Path("limit").write_text("6" if is_suspended else "")
        Path("limit").rename("stuck")
        ranks[0].wait_until(lambda: kinds(status(), "stall"))
    (stall,) = kinds(status(), "stall")
    assert (stall["rank"], stall["step"]) == (2, 9) and "ranks 0, 1, 3 are only waiting" in stall["message"]
    if is_suspended:
        assert "rank 2 does not answer" in stall["message"]
    else:
        assert "rank 2 is in the data phase, in read_from_a_dead_disk" in stall["message"]
        assert "Rank 2's stack" in stall["hint"] and "backward" not in stall["hint"]


KILLED = """
    monitor = watch(model, optimizer, log_dir="run")
    steps(monitor, 8)
    until(Path("go on").exists, 180)
    if rank == int(Path("go on").read_text()):
        signal.raise_signal(signal.SIGKILL)
    if Path("peers hang").exists():  # as under NCCL, until the launcher kills them
        time.sleep(600)
    steps(monitor, 1)
"""


def kill_rank(ranks, status, victim):
    ranks[0].wait_until(lambda: status()["step"] == 8)
    Path("victim").write_text(str(victim))
    Path("victim").rename("go on")


@pytest.mark.parametrize("victim", [2, 0])
def test_the_rank_that_is_killed_is_named_and_not_those_that_lost_it(processes, status, victim):
    with processes.ranks(4, KILLED) as ranks:
        kill_rank(ranks, status, victim)
        assert [rank.wait() for rank in ranks] == [-9 if rank == victim else 1 for rank in range(4)]
    found, others = status(), ", ".join(str(rank) for rank in range(4) if rank != victim)
    (crash,) = kinds(found, "crash")
    assert found["state"] == "failed" and found["error"].startswith(f"Rank {victim}") and "killed" in found["error"]
    assert crash["rank"] == victim and f"Ranks {others} failed only because a peer was gone" in crash["hint"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's process file descriptors")
def test_a_killed_rank_is_named_although_no_other_rank_notices(processes, status):
    Path("peers hang").touch()
    as_in_condas_python = """
    import os
    vars(os).pop("pidfd_open", None)"""
    with processes.ranks(3, as_in_condas_python + KILLED) as ranks:
        kill_rank(ranks, status, 2)
        ranks[0].wait_until(lambda: kinds(status(), "crash"))
    assert status()["error"] == "Rank 2: The process was killed, or crashed outside Python"


def test_a_ranks_own_error_is_the_cause_also_where_its_failure_file_is_out_of_reach(processes, status):
    source = """
        monitor = watch(model, optimizer, log_dir="run")
        steps(monitor, 3)
        if rank == 1:
            raise ValueError("a bad batch")
        steps(monitor, 1)
    """
    with processes.ranks(2, source) as ranks:
        assert [rank.wait() for rank in ranks] == [1, 1]
    Path("run/rank-1-failure.jsonl").unlink()  # as on another machine, in an export, or on a server
    (crash,) = kinds(status(), "crash")
    assert (status()["error"], crash["rank"], crash["step"]) == ("Rank 1: ValueError: a bad batch", 1, 3)
    assert "Rank 0 failed only because a peer was gone" in crash["hint"]


def test_steps_after_rank_0_runs_out_of_data_are_kept(processes, status):
    source = """
        losses = []
        with watch(model, optimizer, log_dir="run", total_steps=20) as monitor, model.join():
            for step in range(20 if rank else 10):
                losses.append(train_step(model, optimizer, monitor, torch.ones(2, 8) * (1 + rank)).item())
        Path(f"losses-{rank}").write_text(" ".join(map(str, losses)))
    """
    with processes.ranks(2, source) as ranks:
        assert [rank.wait() for rank in ranks] == [0, 0]
        assert "rank 0 stopped after step 10 while other ranks went on" in ranks[0].output
    run, expected = load_run("run"), [float(loss) for loss in Path("losses-1").read_text().split()]
    assert run.ranks("train/loss")[1].tolist() == pytest.approx(expected)
    assert run.scalars.loc[11:, "train/loss"].tolist() == pytest.approx(expected[10:])
    assert (status()["step"], status()["ended_by"], status()["fraction"]) == (20, "completed", 1)


def test_a_run_on_rank_0_alone_does_not_put_the_next_ones_out_of_step(processes):
    source = """
        if rank == 0:
            with watch(bare, optimizer, log_dir="alone") as monitor:
                with model.no_sync():
                    steps(monitor, 2)
        for name in ("second", "third"):
            with watch(model, optimizer, log_dir=name) as monitor:
                steps(monitor, 3)
                until(lambda: Path(name, "deepseed-0001.jsonl").exists() and monitor.log_dir.name == name)
    """
    with processes.ranks(2, source) as ranks:
        assert [rank.wait() for rank in ranks] == [0, 0], ranks[1].output
    for name in ("second", "third"):
        assert load_run(name).ranks("train/loss").notna().sum().to_dict() == {0: 3, 1: 3}
        assert load_run(name).scalars["train/loss"].count() == 3


def state(step, phase, file, line=1):
    return ThreadState(step, phase, 60.0, [(file, line, "function", "")])


BACKWARD, BARRIER = "site-packages/torch/autograd/graph.py", "site-packages/torch/distributed/distributed_c10d.py"


@pytest.mark.parametrize(
    ("usual", "odd", "expected"),
    [
        (state(8, "backward", BACKWARD), state(8, "backward", "my_kernel.py"), [2]),
        (state(9, "data", "train.py", 30), state(8, "data", "train.py", 10), [2]),
        (state(8, "other", "train.py", 30), state(8, "forward", "model.py"), [2]),
        (state(8, "data", BARRIER, 1), state(8, "data", BARRIER, 2), [2]),
        (state(8, "backward", BACKWARD), state(8, "backward", BACKWARD), []),
    ],
    ids=["in backward", "a GPU's host is a step ahead", "a GPU's host waits in item()", "other collective", "none"],
)
def test_the_hung_rank_is_found_wherever_the_others_wait(usual, odd, expected):
    assert find_hung_ranks({0: usual, 1: usual, 2: odd, 3: usual}) == expected
