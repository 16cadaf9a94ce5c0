"""A generated job has settings that nobody has read, a fork's own among them. It is kept from the user's things."""

import os
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from rlconform import sandbox
from rlconform.standins.actors import RAY, connect_within_the_host


def confine() -> None:
    """For the rest of this process's life. Where the system has Landlock, it writes only to scratch folders."""
    os.environ.update(HOME=tempfile.mkdtemp(dir=Path.cwd()), HF_HUB_OFFLINE="1")
    RAY.install(socket.socket, connect=connect_within_the_host)
    with suppress(OSError):
        datasets = sys.modules.get("datasets")  # It keeps the folder that it was imported with.
        shared = [Path(datasets.config.HF_DATASETS_CACHE).parent] if datasets else []
        sandbox.restrict_writes([*map(str, [Path.cwd().parent, *shared]), "/dev", "/proc"], ["/tmp"])
