"""A worker process: lines in, lines out, and no descendant left behind."""

import json
import os
import queue
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlconform.protocol.host import fork_address
from rlconform.supervisor import supervised

LOG_TAIL_BYTES = 200_000


class WorkerLost(Exception):
    """The process ended, or did not answer in time."""


class Fork:
    """Of a fork server's process. It stands in for a `Popen`."""

    def __init__(self, server: Path, log: int, environment: Mapping[str, str], folder: Path) -> None:
        (their_input, our_input), (our_output, their_output) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(our_input, "wb"), os.fdopen(our_output, "rb")
        self._connection = socket.socket(socket.AF_UNIX)
        self._status: int | None = None
        variables = {name: value for name, value in environment.items() if Path(value).is_relative_to(folder)}
        with suppress(OSError), fork_address(server) as address:  # If the server is gone, so is this.
            self._connection.connect(address)
            message = json.dumps([str(folder), variables]).encode()
            socket.send_fds(self._connection, [message], [their_input, their_output, log])
        os.close(their_input)
        os.close(their_output)

    def wait(self, timeout: float | None = None) -> int:
        if self._status is None:
            if not select.select([self._connection], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired("fork", timeout or 0)
            self._status = -signal.SIGKILL
            with suppress(OSError, ValueError), self._connection:
                self._status = int(self._connection.recv(16))
        return self._status

    def poll(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self._status

    def terminate(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)


class WorkerProcess:
    def __init__(self, origin: Sequence[str] | Path, environment: Mapping[str, str], folder: Path) -> None:
        """`origin` is a command, or the folder of a fork server."""
        folder.mkdir(parents=True, exist_ok=True)
        self._log, self._log_read = folder / "output.log", 0
        self._log.write_bytes(b"")
        with self._log.open("ab") as log:
            self._process: Fork | subprocess.Popen[bytes]
            if isinstance(origin, Path):
                self._process = Fork(origin, log.fileno(), environment, folder)
            else:  # In a session of its own it has no terminal to prompt on.
                pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
                self._process = subprocess.Popen(
                    supervised(origin), **pipes, cwd=folder, env=environment, start_new_session=True
                )
        self._inbox: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        for pump in (self._read, self._write):
            threading.Thread(target=pump, daemon=True).start()

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                with suppress(ValueError):  # A wrapper script or a site hook may print before the worker starts.
                    if isinstance(message := json.loads(line), dict):
                        self._inbox.put(message)
        self._inbox.put(None)

    def _write(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as stream:
            for line in iter(self._outbox.get, None):
                stream.write(line)
                stream.flush()

    def send(self, message: dict[str, Any]) -> None:
        self._outbox.put(json.dumps(message).encode() + b"\n")

    def receive(self, number: int, timeout: float) -> dict[str, Any]:
        """The answer to request `number`."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            try:
                message = self._inbox.get(timeout=0.2)
            except queue.Empty:
                if self._process.poll() is None:  # A child that inherited the pipe can keep it open after a crash.
                    continue
                message = None
            if message is None:
                raise WorkerLost(f"the worker {self._ending()}")
            if message.get("id") == number:
                return message
        raise WorkerLost(f"the worker gave no answer within {timeout:g} s (--timeout)")

    def _ending(self) -> str:
        try:
            status = self._process.wait(2)
        except subprocess.TimeoutExpired:
            return "closed its output"
        return f"exited with status {status}" if status >= 0 else f"was killed ({signal.strsignal(-status)})"

    def output(self) -> str:
        """What it has printed since the last call."""
        with self._log.open("rb") as log:
            end = log.seek(0, os.SEEK_END)
            start = log.seek(max(self._log_read, end - LOG_TAIL_BYTES))
            self._log_read = end
            return log.read(max(end - start, 0)).decode(errors="replace")

    def stop(self) -> None:
        self._process.terminate()
        self._outbox.put(None)
        self._process.wait()
