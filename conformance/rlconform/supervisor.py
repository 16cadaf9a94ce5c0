"""`supervisor.py PARENT LINGER COMMAND...` runs a command that cannot outlive the process PARENT.

When the command ends, on SIGTERM, or when PARENT is gone, it kills every descendant, also one that has left its session
or never lets go of the GIL. What a command has left in the background gets LINGER seconds. It ends as the command did.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER, PR_SET_DUMPABLE = 1, 36, 4
STOPPING = {signal.SIGTERM, signal.SIGHUP}


def supervised(command: Sequence[str | Path], linger: float = 0) -> list[str]:
    """End it with `terminate`: `kill` would leave it no time for the descendants."""
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(linger), *map(str, command)]


def run_supervised(command: Sequence[str | Path], environment: Mapping[str, str]) -> "subprocess.CompletedProcess[str]":
    pipe = subprocess.PIPE
    with subprocess.Popen(supervised(command), env=environment, stdout=pipe, stderr=pipe) as process:
        try:
            output, errors = map(os.fsdecode, process.communicate())
        finally:
            process.terminate()
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def supervise(is_wanted: Callable[[], bool], linger: float = 0) -> int | None:
    """Fork, and return None in the child. Here, return its status once it and all its descendants have ended."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, signal.SIGINT, *STOPPING})
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    if child := os.fork():
        status = _wait(child, is_wanted, linger)
        _kill_descendants()
        return status
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    return None


def _become(command: list[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
    os._exit(127)


def _wait(child: int, is_wanted: Callable[[], bool], linger: float) -> int:
    """The command's status, which is negative for a signal."""
    status, deadline = -signal.SIGTERM, float("inf")
    with suppress(ChildProcessError):  # No descendant is left.
        while is_wanted() and time.monotonic() < deadline:
            ended, how = os.waitpid(-1, os.WNOHANG)
            if ended == child:
                status, deadline = os.waitstatus_to_exitcode(how), time.monotonic() + linger
            received = None if ended else signal.sigtimedwait({signal.SIGCHLD, *STOPPING}, 0.1)
            if received and received.si_signo in STOPPING:
                break
    return status


def _kill_descendants() -> None:
    """The children of each one that is killed become this process's."""
    with suppress(ChildProcessError):
        while True:
            for file in Path("/proc").glob("[0-9]*"):
                with suppress(OSError, IndexError):
                    if int((file / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                        os.kill(int(file.name), signal.SIGKILL)
            if not os.waitpid(-1, os.WNOHANG)[0]:
                signal.sigtimedwait({signal.SIGCHLD}, 0.1)


def main(parent: int, linger: float, command: list[str]) -> None:
    if (status := supervise(lambda: os.getppid() == parent, linger)) is None:
        _become(command)
    if status < 0:
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0)
        with suppress(OSError):  # SIGKILL has no other handler.
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
