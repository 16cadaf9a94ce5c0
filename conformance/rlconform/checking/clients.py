"""Workers for the user's own code. As a script does, each has no network and can change no file."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlconform.engine.client import BackendClient
from rlconform.engine.session import Session, open_session
from rlconform.scripts.capture import sandboxed
from rlconform.scripts.launches import Launch
from rlconform.testing.options import Options


class SandboxedClient(BackendClient):
    """Its `folder` lies in `private`, which is all that it can write to. `path` is added to Python's."""

    def __init__(self, options: Options, folder: Path, private: Path, path: str = "") -> None:
        super().__init__(options, folder)
        self.private, self.path = private, path

    def command(self) -> list[str]:
        writable = [self.private, Path("/dev/shm")]  # Python's locks between processes live there.
        return super().command() if self.options.no_sandbox else sandboxed(super().command(), self.private, writable)

    def environment(self) -> dict[str, str]:
        environment = super().environment() | {"HF_HUB_OFFLINE": "1"}
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "THP_MEM_ALLOC_ENABLE": "1"}  # Logits are large, and short-lived.
        path = os.pathsep.join(filter(None, (self.path, environment.get("PYTHONPATH"))))
        return environment | {"PYTHONPATH": path} if path else environment


class RehearsalClient(SandboxedClient):
    def __init__(self, options: Options, private: Path) -> None:
        super().__init__(replace(options, device="cpu"), private / "rehearsal", private)

    def greeting(self) -> dict[str, Any]:
        return super().greeting() | {"probes": False}


@contextmanager
def project_session(stock: Session, launch: Launch, private: Path, mirror: str) -> Iterator[Session]:
    """One whose cases go through the launch's own module, on the same verl as those of `stock`."""
    root = next((root for root in launch.roots if (root / launch.path).is_file()), launch.folder)
    as_a_module = launch.path == f"{launch.module.replace('.', '/')}.py"
    options = replace(
        stock.client.options,
        source=str(root).removeprefix(mirror),
        entrypoint=launch.module if as_a_module else launch.path,
    )
    verl = str(Path(stock.client.describe()["path"]).parent) if stock.client.options.source else ""
    client = functools.partial(SandboxedClient, private=private, path=verl)
    with open_session(options, inside=private, client=client) as session:
        yield session
