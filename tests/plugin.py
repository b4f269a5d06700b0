"""A pytest plugin with two rules about which tests may be skipped.

Under ``CI=true`` a skip is a failure, so that a missing browser cannot hide a broken dashboard. Tests marked ``gpu``
are exempt.

``--quick`` leaves out every test that needs a browser, a server, a download or a second process. Such a test needs no
marker: the standard library's calls that start a process or use the network are patched to skip the test that makes
them. CI accepts these skips.
"""

import multiprocessing.process
import os
import site
import socket
import subprocess
import sys
import sysconfig
import threading
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest

_LEFT_OUT = "left out by --quick: "
_PROCESS, _NETWORK = "a second process", "a server or a download"
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_GUARDED_CALLS = [
    (subprocess.Popen, "__init__", _PROCESS),
    (multiprocessing.process.BaseProcess, "start", _PROCESS),
    *((os, name, _PROCESS) for name in ("fork", "forkpty", "system", "posix_spawn", "posix_spawnp")),
    (socket.socket, "listen", _NETWORK),
    (socket.socket, "connect", _NETWORK),
    (socket.socket, "connect_ex", _NETWORK),
    (socket, "getaddrinfo", _NETWORK),
]


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="leave out tests that need a browser, server, download or second process"
    )


def pytest_configure(config):
    if config.getoption("quick"):
        config.pluginmanager.register(QuickMode())
        skip_on_a_thread = "ignore:(?s).*left out by --quick:pytest.PytestUnhandledThreadExceptionWarning"
        config.addinivalue_line("filterwarnings", skip_on_a_thread)
    if os.environ.get("CI", "").lower() in ("true", "1"):
        config.pluginmanager.register(SkipsFail())


def leave_out_if_quick(need):
    """Under ``--quick``, skip the running test, which needs ``need``. For helpers that know so before they start."""
    if QuickMode.active is not None:
        QuickMode.active.leave_out(need)


class SkipsFail:
    """Turns the report of a skipped test, module or folder into a failure."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # the outermost wrapper, so that it sees the final outcome
    def pytest_runtest_makereport(self, item):
        report = yield
        if not item.get_closest_marker("gpu"):
            self._fail_if_skipped(report)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self):
        report = yield
        self._fail_if_skipped(report)
        return report

    @staticmethod
    def _fail_if_skipped(report):
        if _is_skip(report) and not _is_left_out(report):
            report.outcome, report.longrepr = "failed", f"Under CI=true a skip is a failure: {_skip_reason(report)}"


class QuickMode:
    """Skips a test at the moment when the test, or a fixture of it, would start a process or use the network.

    Libraries run short commands such as `uname` or `fc-list` to learn about the machine, mostly once, in whichever test
    happens to come first. These commands may run, and the summary lists them.
    """

    active = None  # the instance, while tests are collected or run

    def __init__(self):
        self._reason = None  # why the running test is left out
        self._stopped_a_thread = False  # whether the skip was raised off the main thread, where pytest cannot see it
        self._commands = set()  # what libraries ran since the last report
        self._all_commands = set()  # the same from every report, including those of xdist's workers

    def leave_out(self, need):
        self._reason = f"{_LEFT_OUT}needs {need}"
        self._stopped_a_thread = threading.current_thread() is not threading.main_thread()
        pytest.skip(self._reason, allow_module_level=True)

    def _guard(self, call, need):
        def guarded(*args, **kwargs):
            if need != _PROCESS or not _is_library_query(sys._getframe(1)):
                self.leave_out(need)
            if args and isinstance(args[0], subprocess.Popen):
                self._commands.add(_program_name(args[1] if len(args) > 1 else kwargs["args"]))
            elif sys._getframe(1).f_globals["__name__"] != "subprocess":  # Popen may itself call `os.posix_spawn`
                self._commands.add(call.__qualname__)
            return call(*args, **kwargs)

        return guarded

    def _guard_sleep(self, sleep):
        """End a test that is polling for the work of another thread, once that thread has been stopped by a guard."""

        def guarded(seconds):
            if self._stopped_a_thread and threading.current_thread() is threading.main_thread():
                self._stopped_a_thread = False  # only once, so that the test's clean-up may sleep
                pytest.skip(self._reason)
            sleep(seconds)

        return guarded

    @contextmanager
    def _guarding(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(QuickMode, "active", self)
            patch.setattr(time, "sleep", self._guard_sleep(time.sleep))
            for owner, name, need in _GUARDED_CALLS:
                patch.setattr(owner, name, self._guard(getattr(owner, name), need))
            yield

    def _skip_if_left_out(self, report):
        """Report the skip even if it was raised on another thread, or the code under test caught it."""
        reason, self._reason, self._stopped_a_thread = self._reason, None, False
        if reason is None and _is_left_out(report):
            reason = _skip_reason(report)  # from a fixture that an earlier test has already set up
        if reason is not None:
            # Every report names this file as its location, so that the summary has one line for each reason.
            report.outcome, report.longrepr = "skipped", (__file__, 1, reason)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self):
        with self._guarding():
            return self._skip_if_left_out((yield))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        with self._guarding():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        report = self._skip_if_left_out((yield))
        report.library_commands, self._commands = sorted(self._commands), set()
        return report

    def pytest_runtest_logreport(self, report):
        self._all_commands.update(getattr(report, "library_commands", ()))

    def pytest_terminal_summary(self, terminalreporter):
        if self._all_commands:
            terminalreporter.line(f"Commands that libraries ran under --quick: {', '.join(sorted(self._all_commands))}")


def _is_skip(report):
    return report.skipped and not hasattr(report, "wasxfail")  # pytest counts an expected failure as skipped


def _skip_reason(report):
    _path, _line, reason = report.longrepr
    return reason.removeprefix("Skipped: ")


def _is_left_out(report):
    return _is_skip(report) and _skip_reason(report).startswith(_LEFT_OUT)


def _is_library_query(frame):
    """Whether ``frame`` starts a command for an installed library that waits for the result, or is being imported."""
    waits = False
    while frame.f_globals.get("__name__") in ("subprocess", __name__):
        waits |= frame.f_code.co_name in ("run", "call")  # `check_output` and `check_call` go through these two
        frame = frame.f_back
    if not frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        return False
    return waits or any(caller.f_code.co_name == "_find_and_load" for caller, _ in traceback.walk_stack(frame))


def _program_name(command):
    first_word = command if isinstance(command, str | bytes | os.PathLike) else command[0]
    return Path(os.fsdecode(first_word).split()[0]).name
