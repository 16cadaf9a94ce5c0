"""A worker that has imported the stack, and gives a fork of itself to whoever connects."""

import importlib
import json
import os
import select
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from rlconform.adapting.adapter import Adapter
from rlconform.protocol.host import fork_address
from rlconform.supervisor import supervise

OUR_THREADS = ("MainThread", "actors", "servers", "asyncio_")  # A fork starts its own.


class ForkServer:
    def __init__(self, packages: Collection[str]) -> None:
        """`packages` are the stack's. They register things as they are imported, so that each fork imports its own."""
        self._packages, self._is_a_fork = packages, False
        self._imports = Path("imports.txt").open("ab+", buffering=0)  # noqa: SIM115
        self._tried = set[str]()
        with fork_address(Path.cwd()) as address:
            self._listener = socket.create_server(address, family=socket.AF_UNIX)

    @classmethod
    def unless_unsafe(cls, adapter: Adapter | None) -> "ForkServer | None":
        """A fork has no thread but one. tqdm's only redraws its bars."""
        threads = [each for each in threading.enumerate() if not type(each).__module__.startswith("tqdm")]
        has_a_group = "torch.distributed" in sys.modules and sys.modules["torch.distributed"].is_initialized()
        if has_a_group or not all(each.name.startswith(OUR_THREADS) for each in threads):
            return None
        return cls(adapter.packages if adapter else ()) if not adapter or adapter.is_stateless else None

    def serve(self) -> bool:
        """Returns only in a fork: True as that begins, with the streams that it was sent."""
        if self._is_a_fork:
            return False
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            with self._listener.accept()[0] as connection:
                self._import_what_forks_have()
                if not os.fork():
                    self._begin(connection)
                    return True

    def _begin(self, connection: socket.socket) -> None:
        self._listener.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        message, streams, *_ = socket.recv_fds(connection, 1 << 16, 3)
        if (status := supervise(lambda: not select.select([connection], [], [], 0)[0])) is not None:
            with suppress(OSError):
                connection.send(str(status).encode())
            os._exit(0)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        folder, variables = json.loads(message)
        os.chdir(folder)
        os.environ.update(variables)
        tempfile.tempdir, self._is_a_fork = None, True
        if loader := sys.modules.get("transformers.dynamic_module_utils"):  # Two forks would write the same files.
            vars(loader)["HF_MODULES_CACHE"] = variables["HF_MODULES_CACHE"]

    def tell_of(self, files: Mapping[str, str]) -> None:
        """By name, the modules that a fork has imported. Later forks need not import a library's again."""
        names = (n for n in files if "-packages/" in files[n] and n.partition(".")[0] not in self._packages)
        self._imports.write("".join(f"{name}\n" for name in names).encode())

    def _import_what_forks_have(self) -> None:
        for name in os.pread(self._imports.fileno(), 1 << 24, 0).decode().split():
            if name not in self._tried:
                self._tried.add(name)
                with suppress(Exception):
                    importlib.import_module(name)
